"""An audited corpus, cut into examples. Nothing here needs a tokenizer or torch."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from datamodules.audit.audited import AuditedCorpus
from datamodules.examples import cut_splits
from datamodules.settings import HELD_OUT_SUBSETS, DataSettings

log = logging.getLogger(__name__)

FEWEST_EXAMPLES = 50  # of a subset that tunes or validates


class DividedCorpus:
    def __init__(self, corpus: AuditedCorpus, settings: DataSettings) -> None:
        self.corpus, self.settings = corpus, settings
        self.examples = cut_splits(corpus.splits, settings)

    def in_subset(self, split: str, subset: str) -> np.ndarray:
        """A flag for each example."""
        return self.corpus.in_subset(split, subset)[self.examples[split].dialogue]

    def described(self, split: str, rows: Iterable[int] | None = None) -> Iterator[dict[str, Any]]:
        """The examples, or those in `rows`, with the keys of a prediction but for the reply."""
        examples, leaked, novel = (
            self.examples[split],
            self.in_subset(split, "leaked"),
            self.in_subset(split, "novel"),
        )
        others = self.corpus.references if split == "test" else {}
        return (
            {
                "id": examples.id(row),
                "task": str(examples.task_of(row)),
                "context": list(examples.past(row)),
                "reference": examples.response(row),
                "leaked": bool(leaked[row]),
                "novel": bool(novel[row]),
                "other_references": others.get(str(examples.task_of(row)), {}).get(examples.id(row), []),
            }
            for row in (range(len(examples)) if rows is None else rows)
        )

    def usable_subset(self, subset: str, key: str) -> str:
        """The validation subset that the setting `key` asks for, or a wider one if that is too small."""
        by_task = self.examples["valid"].rows_by_task().values()
        for usable in reversed(HELD_OUT_SUBSETS[: HELD_OUT_SUBSETS.index(subset) + 1]):
            flags = self.in_subset("valid", usable)
            if flags.all() or min(flags[rows].sum() for rows in by_task) >= FEWEST_EXAMPLES:
                break
        if usable != subset:
            log.warning(
                "%s=%s would leave %d validation examples, so %s are used, %s copies of training "
                "dialogues included.",
                key,
                subset,
                min(self.in_subset("valid", subset)[rows].sum() for rows in by_task),
                *(("all", "near") if usable == "all" else ("the clean ones", "reworded")),
            )
        return usable

    def sample(self, split: str, per_task: int | None, subset: str = "all") -> np.ndarray:
        """At most `per_task` examples of each task's subset: the same in every run."""
        random, allowed = np.random.default_rng(0), self.in_subset(split, subset)
        by_task = [rows[allowed[rows]] for rows in self.examples[split].rows_by_task().values()]
        return np.sort(np.concatenate([random.permutation(rows)[:per_task] for rows in by_task]))

    def training_text(self) -> dict[str, set[str]]:
        """By language, the responses, or the last contexts of a language that has none."""
        train = self.examples["train"]
        text = train.responses_by_language()
        for task, rows in train.rows_by_task().items():
            if task.context not in text:
                text[task.context] = {train.past(row)[-1] for row in rows}
        return text
