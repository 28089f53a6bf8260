"""Dialogues that `retort add` adds to a trained run's datastore, and the leaks that they cause.

A validation or test dialogue is leaked if it is a near copy of training data. Added dialogues count as
training data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from datamodules.audit.audited import AuditedCorpus
from datamodules.corpora.custom import CustomOptions, read_file
from datamodules.corpora.sources import Source
from datamodules.dialogue import Dialogue
from retort_core.errors import UserError


def read_additions(files: Mapping[str, Path], options: CustomOptions) -> list[Dialogue]:
    """Read `files`, a path for each language. The files must have the same dialogues, turn for turn."""
    by_file = [
        read_file(Source(path), replace(options, language=language)) for language, path in files.items()
    ]
    paths = " and ".join(map(str, files.values()))
    if len({len(dialogues) for dialogues in by_file}) > 1:
        counts = " and ".join(f"{len(dialogues):,}" for dialogues in by_file)
        raise UserError(f"{paths} must have the same dialogues, but their numbers of dialogues are {counts}.")
    additions = []
    for number, versions in enumerate(zip(*by_file, strict=True), start=1):
        if len({len(version) for version in versions}) > 1:
            counts = " and ".join(str(len(version)) for version in versions)
            raise UserError(
                f"Dialogue {number} of {paths} has {counts} utterances. It needs the same number in each "
                "file."
            )
        utterances = {language: text for version in versions for language, text in version.utterances.items()}
        groundings = {language: version.grounding for language, version in zip(files, versions, strict=True)}
        grounding: Any = versions[0].grounding if len(set(groundings.values())) == 1 else groundings
        if len({version.grounded for version in versions}) > 1:
            raise UserError(
                f"Dialogue {number} of {paths} has a persona or grounding in only some of the files. Give "
                "it one in every file, or in none."
            )
        additions.append(
            replace(versions[0], utterances=utterances, grounding=grounding, added=True, rejected=None)
        )
    return additions


def with_additions(corpus: AuditedCorpus, additions: Sequence[Dialogue], threshold: float) -> AuditedCorpus:
    """Add dialogues to the training split, and mark the held-out dialogues that copy or paraphrase them."""
    marked = corpus.with_copies_of(additions, threshold)
    newly_leaked = len(marked.leaked["test"]) - len(corpus.leaked["test"])
    note = (
        f"Dialogues added to the datastore after training: {len(additions):,}. "
        f"Test dialogues that are leaked because of them: {newly_leaked:,}."
    )
    splits = corpus.splits | {"train": [*corpus.splits["train"], *additions]}
    return replace(marked, splits=splits, notes=[*corpus.notes, note])
