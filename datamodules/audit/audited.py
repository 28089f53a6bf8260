"""A corpus as one run uses it: limited, audited for overlap, and stored with the run."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

from datamodules.audit.overlap import Overlap, deduplicate, find_overlaps
from datamodules.dialogue import SPLITS, Corpus, Dialogue
from datamodules.settings import DataSettings
from retort_core.errors import UserError
from retort_core.files import atomic_path

HELD_OUT = ("valid", "test")


def limited(corpus: Corpus, limit: int | None) -> Corpus:
    if limit is None or all(len(dialogues) <= limit for dialogues in corpus.splits.values()):
        return corpus
    splits = {split: dialogues[:limit] for split, dialogues in corpus.splits.items()}
    return Corpus(splits, [*corpus.notes, f"Only the first {limit:,} dialogues of each split were used."])


def held_out_overlaps(corpus: Corpus, threshold: float) -> dict[str, list[Overlap]]:
    valid, test = (corpus.splits[split] for split in HELD_OUT)
    overlaps = find_overlaps(corpus.splits["train"], [*valid, *test], threshold)
    return {"valid": overlaps[: len(valid)], "test": overlaps[len(valid) :]}


@dataclass(frozen=True)
class AuditedCorpus:
    splits: dict[str, list[Dialogue]]
    leaked: dict[str, list[int]]  # numbers of dialogues, per split
    notes: list[str]

    @classmethod
    def audit(cls, corpus: Corpus, settings: DataSettings) -> "AuditedCorpus":
        corpus = limited(corpus, settings.limit)
        return cls.judged(corpus, held_out_overlaps(corpus, settings.leak_threshold), settings)

    @classmethod
    def judged(
        cls, corpus: Corpus, overlaps: dict[str, list[Overlap]], settings: DataSettings
    ) -> "AuditedCorpus":
        """Leaks are those found before `data.dedupe`, so runs with and without it share a clean subset."""
        splits, notes = dict(corpus.splits), list(corpus.notes)
        leaked = {
            split: [number for number, overlap in enumerate(overlaps.get(split, ())) if overlap.leaked]
            for split in SPLITS
        }
        if settings.dedupe:
            kept = deduplicate(splits["train"], [*splits["valid"], *splits["test"]], settings.leak_threshold)
            notes.append(
                f"data.dedupe removed {len(splits['train']) - len(kept):,} training dialogues. "
                "The clean and leaked subsets are those found before the removal."
            )
            splits["train"] = kept
        return cls(splits, leaked, notes)

    @cached_property
    def hashes(self) -> dict[str, str]:
        """Of each split's text and labels, however its files were saved."""
        hashes = {}
        for split, dialogues in self.splits.items():
            digest = hashlib.sha256()
            for line in _lines(dialogues):
                digest.update(line)
            hashes[split] = digest.hexdigest()
        return hashes

    def save(self, path: Path) -> None:
        sizes = {split: len(dialogues) for split, dialogues in self.splits.items()}
        header = {"dialogues": sizes, "leaked": self.leaked, "notes": self.notes}
        with atomic_path(path) as temporary, gzip.open(temporary, "wb", compresslevel=1) as stream:
            stream.write(json.dumps(header).encode() + b"\n")
            for dialogues in self.splits.values():
                stream.writelines(_lines(dialogues))

    @classmethod
    def load(cls, path: Path) -> "AuditedCorpus":
        try:
            with gzip.open(path) as stream:
                header = json.loads(stream.readline())
                splits = {
                    split: [_dialogue(stream.readline()) for _ in range(size)]
                    for split, size in header["dialogues"].items()
                }
                stream.read()  # gzip compares its checksum at the end
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise UserError(f"{path} is missing or damaged: {error}.") from error
        return cls(splits, header["leaked"], header["notes"])


def _lines(dialogues: Sequence[Dialogue]) -> Iterator[bytes]:
    names = [field.name for field in fields(Dialogue)]
    for dialogue in dialogues:
        known = {name: value for name in names if (value := getattr(dialogue, name)) is not None}
        yield json.dumps(known, ensure_ascii=False, sort_keys=True).encode() + b"\n"


def _dialogue(line: bytes) -> Dialogue:
    values = json.loads(line)
    utterances = {language: tuple(text) for language, text in values.pop("utterances").items()}
    for name, value in values.items():
        if isinstance(value, list):
            values[name] = tuple(value)
    return Dialogue(utterances, **values)
