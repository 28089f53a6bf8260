"""New dialogues for a trained run's datastore: reading them, and the leaks that they bring."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from datamodules.audit.audited import HELD_OUT, AuditedCorpus
from datamodules.audit.overlap import find_overlaps
from datamodules.audit.paraphrases import PARAPHRASE_COSINE, find_paraphrases
from datamodules.audit.terms import read_in
from datamodules.corpora.custom import CustomOptions, read_file
from datamodules.corpora.sources import Source
from datamodules.dialogue import Dialogue
from retort_core.errors import UserError


def read_additions(files: Mapping[str, Path], options: CustomOptions) -> list[Dialogue]:
    """From a file for each language. Several must hold the same dialogues, turn for turn."""
    read = [read_file(Source(path), replace(options, language=name)) for name, path in files.items()]
    names = " and ".join(map(str, files.values()))
    if len({len(dialogues) for dialogues in read}) > 1:
        counts = " and ".join(f"{len(dialogues):,}" for dialogues in read)
        raise UserError(f"{names} must hold the same dialogues, but hold {counts}.")
    additions = []
    for number, versions in enumerate(zip(*read, strict=True), start=1):
        if len({len(version) for version in versions}) > 1:
            counts = " and ".join(str(len(version)) for version in versions)
            raise UserError(f"Dialogue {number} of {names} has {counts} utterances.")
        utterances = {name: text for version in versions for name, text in version.utterances.items()}
        additions.append(replace(versions[0], utterances=utterances, added=True))
    return additions


def with_additions(corpus: AuditedCorpus, additions: Sequence[Dialogue], threshold: float) -> AuditedCorpus:
    """The additions join the training split, and a held-out dialogue that nearly copies one is leaked."""
    train, leaked = [*corpus.splits["train"], *additions], dict(corpus.leaked)
    paraphrases = dict(corpus.paraphrases)
    for language in additions[0].utterances:
        known = read_in(language, train)
        first_added = len(known) - len(additions)
        for split in HELD_OUT:
            held_out = read_in(language, corpus.splits[split])
            before, after = (find_overlaps(own, held_out, threshold) for own in (known[:first_added], known))
            copies = {
                number
                for number, (old, new) in enumerate(zip(before, after, strict=True))
                if new.leaked and (not old.leaked or new.closest in range(first_added, len(known)))
            }
            leaked[split] = sorted(copies.union(leaked[split]))
            reworded = {
                number
                for number, own in enumerate(find_paraphrases(known, held_out))
                if own.cosine >= PARAPHRASE_COSINE and own.closest in range(first_added, len(known))
            }
            paraphrases[split] = sorted(reworded.union(paraphrases[split]).difference(leaked[split]))
    newly_leaked = len(leaked["test"]) - len(corpus.leaked["test"])
    note = (
        f"Dialogues added to the datastore after training: {len(additions):,}. "
        f"Test dialogues that are leaked because of them: {newly_leaked:,}."
    )
    return AuditedCorpus(
        corpus.splits | {"train": train}, leaked, [*corpus.notes, note], paraphrases, corpus.references
    )
