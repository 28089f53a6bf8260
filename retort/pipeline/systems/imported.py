"""The system for `retort import`, which scores a file of replies from another tool instead of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from datamodules.audit.audited import limited
from datamodules.example_files import ExampleFile
from datamodules.examples import Examples, cut_splits
from datamodules.queries import Query
from evaluation.scores.reply_files import refuse_artifacts
from lightning_modules.inference.reranker import Candidate
from retort.config.targets import read_corpus
from retort.run.system import System


@dataclass
class ImportedOptions:
    file: Path
    # If true, subword marks, special tokens and a literal \n in the replies are scored as ordinary text.
    keep_marks: bool = False
    # A hash of the replies. If it is set, a comparison treats different files with the same name as different
    # systems. If it is null, they count as different seeds of one system.
    hash: str | None = None


class Imported(System):
    """A system that reads its replies from a file, which has one reply for each test example."""

    splits = ()

    def __init__(self, options: ImportedOptions) -> None:
        self.options = options

    def check(self) -> None:
        """Refuse a file that does not match the test examples, before the slow leak audit runs."""
        if not self.run.has_corpus:  # the corpus is stored only after the audit
            data = self.run.config.data
            self._read(cut_splits(limited(read_corpus(self.run.values), data.limit).splits, data)["test"])

    def load(self) -> None:
        self.replies = self._read(self.run.examples["test"])

    def candidates(self, queries: Sequence[Query], n: int) -> list[list[Candidate]]:
        return [[Candidate(self.replies[query.number])] for query in queries]

    def _read(self, test: Examples) -> list[str]:
        replies = ExampleFile(self.options.file).replies(test, self.options.keep_marks)
        if not self.options.keep_marks:
            refuse_artifacts(self.options.file, replies)
        return replies
