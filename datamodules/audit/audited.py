"""The corpus that a run uses and stores: cut to `data.limit`, with its leaked and novel dialogues marked.

A validation or test (held-out) dialogue is leaked if it is a near copy of training data, and is clean
otherwise. A clean dialogue is novel if it is not a paraphrase of a training dialogue either. An ancestor run
is an earlier run that this model's weights came from, so its training data can leak too.
"""

import gzip
import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamodules.audit.copies import copies_of
from datamodules.audit.overlap import Overlap, deduplicate, find_overlaps
from datamodules.audit.pairs import (
    ending_in_rejected,
    extra_training_dialogues,
    on_new_prompts,
    with_prompts_of,
)
from datamodules.audit.paraphrases import (
    PARAPHRASE_COSINE,
    TrainingSimilarity,
    find_paraphrases,
    without_paraphrases,
)
from datamodules.audit.storage import stored_dialogue, stored_lines
from datamodules.audit.terms import audit_language, only_in_language
from datamodules.dialogue import PAIR_SPLITS, SPLITS, Corpus, Dialogue, References
from datamodules.settings import DataSettings
from retort_core.errors import UserError
from retort_core.files import atomic_path, text_hash

HELD_OUT = ("valid", "test")
AUDIT_REVISION = 3  # raise this when the audit would flag different dialogues, to invalidate stored flags
# A corpus with this note has no novel dialogues, and runs that start from its model inherit the note. Do not
# reword it: Retort looks for this exact text in stored runs.
LOST_DATA_NOTE = "An ancestor run was trained on other data, which is gone, so no dialogue is called novel."


def limited(corpus: Corpus, limit: int | None) -> Corpus:
    """Keep only the first `limit` dialogues of each split. `data.preferences` stays whole."""
    names = [split for split in corpus.splits if split not in PAIR_SPLITS.values()]
    if limit is None or all(len(corpus.splits[split]) <= limit for split in names):
        return corpus
    splits = corpus.splits | {split: corpus.splits[split][:limit] for split in names}
    note = f"Only the first {limit:,} dialogues of each split were used (data.limit)."
    return replace(corpus, splits=splits, notes=[*corpus.notes, note])


class Finding(NamedTuple):
    """The audit's result for one held-out dialogue: its similarity to the training split."""

    overlap: Overlap  # shared 4-grams, which identify copies
    similarity: TrainingSimilarity  # TF-IDF cosine, which identifies paraphrases

    @property
    def is_paraphrase(self) -> bool:
        return not self.overlap.leaked and self.similarity.cosine >= PARAPHRASE_COSINE


def held_out_findings(corpus: Corpus, threshold: float) -> dict[str, list[Finding]]:
    train, (valid, test) = corpus.splits["train"], (corpus.splits[split] for split in HELD_OUT)
    held_out = [*valid, *test]
    findings = list(
        map(Finding, find_overlaps(train, held_out, threshold), find_paraphrases(train, held_out))
    )
    return {"valid": findings[: len(valid)], "test": findings[len(valid) :]}


@dataclass(frozen=True)
class AuditedCorpus:
    """A corpus with the audit's flags, which say whether each held-out dialogue is leaked or novel."""

    splits: dict[str, list[Dialogue]]
    leaked: dict[str, list[int]]  # the indices of the leaked dialogues, per split
    notes: list[str]  # caveats about the data, for the report
    # The indices of the clean dialogues that are not novel, per split. With LOST_DATA_NOTE, all clean ones.
    paraphrases: dict[str, list[int]] = field(default_factory=lambda: {split: [] for split in SPLITS})
    references: References = field(default_factory=dict)
    # Ancestor runs' training dialogues, except those that are in `splits["train"]` too. None means unknown.
    earlier: list[Dialogue] | None = None
    audit_revision: int = AUDIT_REVISION  # the version of the audit that set the flags
    inherits_train: bool = False  # whether an ancestor run trained on some of the training split too

    @classmethod
    def audit(cls, corpus: Corpus, settings: DataSettings) -> "AuditedCorpus":
        corpus = limited(corpus, settings.limit)
        return cls.from_findings(corpus, held_out_findings(corpus, settings.leak_threshold), settings)

    @classmethod
    def from_findings(
        cls, corpus: Corpus, findings: dict[str, list[Finding]], settings: DataSettings
    ) -> "AuditedCorpus":
        """Build the corpus from the audit's findings, and apply `data.dedupe`.

        Dialogues are flagged before deduplication, so runs with and without it have the same leaked, clean
        and novel subsets.
        """
        splits, notes = dict(corpus.splits), list(corpus.notes)
        numbered = {split: list(enumerate(findings.get(split, ()))) for split in SPLITS}
        leaked = {
            split: [number for number, finding in numbered[split] if finding.overlap.leaked]
            for split in SPLITS
        }
        paraphrases = {
            split: [number for number, finding in numbered[split] if finding.is_paraphrase]
            for split in SPLITS
        }
        related = {split: in_training_groups(splits, split) for split in HELD_OUT}
        if count := sum(map(len, related.values())):
            notes.append(
                f"{count:,} validation or test dialogues share a conversation id or other group with a "
                "training dialogue, so they count as leaked. If the ids match only because each split "
                "numbers its conversations separately, set data.group_column=none."
            )
        audited = cls(splits, leaked, notes, paraphrases, corpus.references)
        for split, numbers in related.items():
            audited = audited._flagged(split, numbers)
        audited = audited.with_leaks_from_pairs(settings.leak_threshold)._with_valid_pairs_audited(settings)
        if settings.dedupe:
            audited = audited._without_leaking_training(settings)
        if corpus.lost_hash is not None:
            is_same = corpus.lost_hash == audited.hashes["train"]
            audited = (
                replace(audited, inherits_train=True)
                if is_same
                else replace(audited, notes=[*audited.notes, LOST_DATA_NOTE])
            )
        return audited.with_earlier(corpus.earlier, settings.leak_threshold).without_unknown_novelty()

    def _flagged(self, split: str, copies: Iterable[int], paraphrases: Iterable[int] = ()) -> "AuditedCorpus":
        """Return the corpus with these dialogues of the split also marked as leaked, or as paraphrases."""
        leaked = {*self.leaked[split], *copies}
        return replace(
            self,
            leaked=self.leaked | {split: sorted(leaked)},
            paraphrases=self.paraphrases | {split: sorted({*self.paraphrases[split], *paraphrases} - leaked)},
        )

    def with_leaks_from_pairs(self, threshold: float, splits: Sequence[str] = HELD_OUT) -> "AuditedCorpus":
        """Also flag the held-out dialogues that overlap rejected replies or the pairs of `data.preferences`.

        Rejected replies count even if the method ignores them, so that all methods get the same subsets.
        """
        train, attached = self.splits["train"], self.splits.get(PAIR_SPLITS["train"], [])
        if not (extra := extra_training_dialogues(self.splits)):
            return self
        # A prompt that was cut from a training dialogue has already been audited as part of that dialogue.
        # Alone, it would give false paraphrases, since short texts reach high cosines by chance. So pairs
        # with such prompts are only searched for near copies.
        new_text = extra_training_dialogues(
            self.splits | {PAIR_SPLITS["train"]: on_new_prompts(attached, train)}
        )
        audited = self.with_copies_of(new_text, threshold, splits)
        copies = (
            self.with_copies_of(extra, threshold, splits).leaked
            if len(extra) > len(new_text)
            else audited.leaked
        )
        for split in splits:
            same_prompts = with_prompts_of([*train, *attached], self.splits[split])
            audited = audited._flagged(split, [*copies[split], *same_prompts])
        return audited

    def _with_valid_pairs_audited(self, settings: DataSettings) -> "AuditedCorpus":
        """Flag the validation pairs of `data.preferences` that overlap its training pairs.

        An ancestor's training data does not count here. Pairs are often made from an ancestor's training
        contexts, and what they must test is whether the preferences carry over to other prompts.
        """
        train_name, valid_name = PAIR_SPLITS.values()
        if valid_name not in self.splits:
            return self
        pairs = Corpus({"train": self.splits[train_name], "valid": self.splits[valid_name], "test": []})
        audited = self.audit(pairs, replace(settings, limit=None, dedupe=False))
        return replace(
            self,
            leaked=self.leaked | {train_name: [], valid_name: audited.leaked["valid"]},
            paraphrases=self.paraphrases | {train_name: [], valid_name: audited.paraphrases["valid"]},
        )

    def _without_leaking_training(self, settings: DataSettings) -> "AuditedCorpus":
        """Apply `data.dedupe` to the training split, and to the training pairs of `data.preferences`."""
        held_out = [*self.splits["valid"], *self.splits["test"]]
        names = [name for name in ("train", PAIR_SPLITS["train"]) if name in self.splits]
        kept = {name: deduplicated(self.splits[name], held_out, settings) for name in names}
        removed = sum(len(self.splits[name]) - len(kept[name]) for name in names)
        note = (
            f"data.dedupe removed {removed:,} training dialogues. The leaked, clean and novel subsets "
            "were determined before the removal."
        )
        return replace(self, splits=self.splits | kept, notes=[*self.notes, note])

    def without_unknown_novelty(self) -> "AuditedCorpus":
        """Mark every dialogue as not novel if the model was trained on data that is now missing."""
        if LOST_DATA_NOTE not in self.notes:
            return self
        clean = {split: np.flatnonzero(self.in_subset(split, "clean")).tolist() for split in HELD_OUT}
        return replace(self, paraphrases=self.paraphrases | clean)

    def reaudited(self, settings: DataSettings) -> "AuditedCorpus":
        """Audit the corpus again. With `data.dedupe`, keep the old flags too, since their causes are gone."""
        train = [dialogue for dialogue in self.splits["train"] if not dialogue.added]
        additions = [dialogue for dialogue in self.splits["train"] if dialogue.added]
        # A test split from another corpus is audited in a language that the training split has too.
        languages = {
            split: audit_language(list(train[0].utterances.keys() & self.splits[split][0].utterances))
            for split in HELD_OUT
        }
        leaked, paraphrases = dict(self.leaked), dict(self.paraphrases)
        for language in set(languages.values()):
            audited_splits = [split for split in HELD_OUT if languages[split] == language]
            splits = {split: self.splits[split] if split in audited_splits else [] for split in HELD_OUT}
            splits["train"] = train
            corpus = Corpus(
                {split: only_in_language(language, dialogues) for split, dialogues in splits.items()}
            )
            fresh = replace(self.audit(corpus, replace(settings, limit=None, dedupe=False)), splits=splits)
            for other_training in (self.earlier or [], additions):
                fresh = fresh.with_copies_of(other_training, settings.leak_threshold, audited_splits)
            for split in audited_splits:
                copies, paraphrased = {*fresh.leaked[split]}, {*fresh.paraphrases[split]}
                # A shared group id is a leak only if both splits come from one corpus. Their origin is not
                # stored, so keep only the group matches that the first audit flagged.
                copies.update(in_training_groups(self.splits, split).intersection(self.leaked[split]))
                if settings.dedupe:
                    copies.update(self.leaked[split])
                    paraphrased.update(self.paraphrases[split])
                leaked[split], paraphrases[split] = sorted(copies), sorted(paraphrased - copies)
        audited = replace(self, leaked=leaked, paraphrases=paraphrases, audit_revision=AUDIT_REVISION)
        return audited.with_leaks_from_pairs(settings.leak_threshold).without_unknown_novelty()

    def with_earlier(self, seen: Sequence[Dialogue], threshold: float) -> "AuditedCorpus":
        """Flag copies and paraphrases of `seen`, the ancestor runs' training dialogues, and set `earlier`."""
        earlier = {_text_key(dialogue): Dialogue(dialogue.utterances) for dialogue in seen}
        distinct = len(earlier)
        for dialogue in [*self.splits["train"], *extra_training_dialogues(self.splits)] if earlier else ():
            if not dialogue.added:
                earlier.pop(_text_key(dialogue), None)
        kept = list(earlier.values())
        inherits_train = self.inherits_train or len(kept) < distinct
        return replace(self.with_copies_of(kept, threshold), earlier=kept, inherits_train=inherits_train)

    def with_copies_of(
        self, others: Sequence[Dialogue], threshold: float, splits: Sequence[str] = HELD_OUT
    ) -> "AuditedCorpus":
        """Also mark the dialogues in `splits` that copy or paraphrase a dialogue in `others`."""
        if not others:
            return self
        places = [(split, number) for split in splits for number in range(len(self.splits[split]))]
        held_out = [self.splits[split][number] for split, number in places]
        matches = copies_of(others, self.splits["train"], held_out, threshold)
        audited = self
        for split in splits:
            copies, paraphrased = (
                {places[index][1] for index in hits if places[index][0] == split} for hits in matches
            )
            audited = audited._flagged(split, copies, paraphrased)
        return audited

    def with_valid_as_test(self) -> "AuditedCorpus":
        """Return the corpus with the validation split and its flags in place of the test split."""
        return replace(
            self,
            splits=self.splits | {"test": self.splits["valid"]},
            leaked=self.leaked | {"test": self.leaked["valid"]},
            paraphrases=self.paraphrases | {"test": self.paraphrases["valid"]},
            references={},  # the extra references belong to the test examples
        )

    def in_subset(self, split: str, subset: str) -> np.ndarray:
        """Return whether each dialogue of the split is in the subset."""
        numbers = np.arange(len(self.splits[split]))
        if subset == "all":
            return numbers >= 0
        leaked = np.isin(numbers, self.leaked[split])
        if subset == "novel":
            return ~leaked & ~np.isin(numbers, self.paraphrases[split])
        return leaked if subset == "leaked" else ~leaked

    @cached_property
    def hashes(self) -> dict[str, str]:
        """The hash of each split's text and labels, and of any dialogues in `earlier`.

        The format of the corpus files does not affect the hashes. Roles, groups and rejected replies are left
        out, so that runs with the same contexts and responses can be compared.
        """
        hashes = {}
        for split, dialogues in (self.splits | ({"earlier": self.earlier} if self.earlier else {})).items():
            digest = hashlib.sha256()
            for line in stored_lines(dialogues, left_out=("roles", "group", "rejected")):
                digest.update(line)
            hashes[split] = digest.hexdigest()
        return hashes

    @cached_property
    def rejected_hashes(self) -> dict[str, str]:
        """The hash of each split's rejected replies. Splits without any are left out."""
        return {
            split: text_hash(json.dumps([dialogue.rejected for dialogue in dialogues], sort_keys=True))
            for split, dialogues in self.splits.items()
            if any(dialogue.rejected is not None for dialogue in dialogues)
        }

    def save(self, path: Path) -> None:
        sizes = {split: len(dialogues) for split, dialogues in self.splits.items()}
        header: dict[str, Any] = {"dialogues": sizes, "leaked": self.leaked, "notes": self.notes}
        header |= {"paraphrases": self.paraphrases, "references": self.references}
        header |= {"audit_revision": self.audit_revision, "inherits_train": self.inherits_train}
        header |= {} if self.earlier is None else {"earlier": len(self.earlier)}
        with (
            atomic_path(path) as temporary,
            temporary.open("wb") as file,
            # With no name or time in the gzip header, equal corpora give equal files.
            gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=file, mtime=0) as stream,
        ):
            stream.write(json.dumps(header).encode() + b"\n")
            for dialogues in (*self.splits.values(), self.earlier or []):
                stream.writelines(stored_lines(dialogues))

    @classmethod
    def load(cls, path: Path) -> "AuditedCorpus":
        try:
            with gzip.open(path) as stream:
                header = json.loads(stream.readline())
                splits = {
                    split: [stored_dialogue(stream.readline()) for _ in range(size)]
                    for split, size in header["dialogues"].items()
                }
                earlier = [stored_dialogue(stream.readline()) for _ in range(header.get("earlier", 0))]
                stream.read()  # gzip compares its checksum at the end
        except (OSError, EOFError, ValueError, RecursionError, zlib.error) as error:
            raise UserError(f"{path} is missing or damaged: {error}.") from error
        return cls(
            splits,
            header["leaked"],
            header["notes"],
            header.get("paraphrases") or {split: [] for split in splits},
            header.get("references", {}),
            earlier if "earlier" in header else None,
            header.get("audit_revision", 0),
            header.get("inherits_train", False),
        )


def in_training_groups(splits: Mapping[str, Sequence[Dialogue]], split: str) -> set[int]:
    """Return the numbers of the split's dialogues whose group also has a training dialogue.

    A group is a set of related dialogues, such as the branches of one reply tree.
    """
    groups = {dialogue.group for dialogue in splits["train"]} - {None}
    return {number for number, dialogue in enumerate(splits[split]) if dialogue.group in groups}


def deduplicated(train: list[Dialogue], held_out: list[Dialogue], settings: DataSettings) -> list[Dialogue]:
    """Return the training dialogues, in order, except those that make a held-out dialogue leaked.

    With `data.dedupe=novel`, those that a held-out dialogue paraphrases are removed too.
    """
    groups = {dialogue.group for dialogue in held_out} - {None}
    same_prompts = with_prompts_of(held_out, train)
    train = [
        dialogue
        for number, dialogue in enumerate(train)
        if dialogue.group not in groups and number not in same_prompts
    ]
    train = _without_overlap(train, held_out, settings)
    if not any(dialogue.rejected for dialogue in train):
        return train
    # Preference pairs are checked with either reply, and in each language, since a pair may mix two.
    for language in train[0].utterances:
        for with_rejected in (False, True):
            versions = map(ending_in_rejected, train) if with_rejected else train
            texts = [Dialogue({language: version.utterances.get(language, ())}) for version in versions]
            kept = set(map(id, _without_overlap(texts, only_in_language(language, held_out), settings)))
            train = [dialogue for dialogue, text in zip(train, texts, strict=True) if id(text) in kept]
    return train


def _without_overlap(
    train: list[Dialogue], held_out: list[Dialogue], settings: DataSettings
) -> list[Dialogue]:
    while True:  # removing copies can uncover paraphrases, and the reverse
        train = deduplicate(train, held_out, settings.leak_threshold)
        kept = without_paraphrases(train, held_out) if settings.dedupe == "novel" else train
        if len(kept) == len(train):
            return train
        train = kept


def _text_key(dialogue: Dialogue) -> tuple[tuple[str, tuple[str, ...]], ...]:
    return tuple((language, tuple(text)) for language, text in sorted(dialogue.utterances.items()))
