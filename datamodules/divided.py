"""An audited corpus, cut into examples. Nothing here needs a tokenizer or torch."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from datamodules.audit.audited import AuditedCorpus
from datamodules.dialogue import LABELS
from datamodules.examples import Examples, cut_splits
from datamodules.labels import TrainingLabels, without_labels
from datamodules.settings import DataSettings

FEWEST_EXAMPLES = 10  # per task, of a subset that chooses a checkpoint or a setting


class DividedCorpus:
    def __init__(self, corpus: AuditedCorpus, settings: DataSettings) -> None:
        self.corpus, self.settings = corpus, settings
        self.examples = cut_splits(corpus.splits, settings)

    def in_subset(self, split: str, subset: str) -> np.ndarray:
        """A flag for each example."""
        return self.corpus.in_subset(split, subset)[self.examples[split].dialogue]

    @cached_property
    def training_labels(self) -> TrainingLabels:
        return TrainingLabels.of(self.examples["train"], self.settings)

    def told_labels(self, split: str) -> list[str]:
        """The kinds of a response's true labels that the model is told."""
        if not self.settings.labels or (split == "test" and not self.settings.test_labels):
            return []
        return [kind for kind in LABELS if kind not in self.training_labels.always_unknown]

    def model_input(self, split: str) -> Examples:
        """The examples with the labels that the model is told, and with stand-ins where it needs them."""
        examples, hidden = self.examples[split], LABELS.keys() - self.told_labels(split)
        if not self.settings.labels:
            return examples
        told = (without_labels(dialogue, hidden) for dialogue in examples.dialogues)
        filled = self.training_labels.filled
        return replace(
            examples, dialogues=[filled(one) if one.added or split != "train" else one for one in told]
        )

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
                "messages": examples.messages(row),
                "group": examples.dialogue_of(row).group,
            }
            for row in (range(len(examples)) if rows is None else rows)
        )

    def can_choose_on(self, subset: str) -> bool:
        """Whether each task has enough such validation examples. A wider subset would reward copying."""
        flags, by_task = self.in_subset("valid", subset), self.examples["valid"].rows_by_task().values()
        return all(flags[rows].sum() >= min(FEWEST_EXAMPLES, len(rows)) for rows in by_task)

    def sample(self, split: str, per_task: int | None, subset: str = "all") -> np.ndarray:
        """At most `per_task` examples of each task's subset: the same in every run."""
        random, allowed = np.random.default_rng(0), self.in_subset(split, subset)
        by_task = [rows[allowed[rows]] for rows in self.examples[split].rows_by_task().values()]
        return np.sort(np.concatenate([random.permutation(rows)[:per_task] for rows in by_task]))

    def training_text(self) -> dict[str, set[str]]:
        """By language, the responses, ancestors' included, or the last contexts of one that has none."""
        train = self.examples["train"]
        text = train.responses_by_language()
        for task, rows in train.rows_by_task().items():
            if task.context not in text:
                text[task.context] = {last for row in rows for last in train.utterances(row)[-1:]}
        for dialogue in self.corpus.earlier or ():
            for language in text.keys() & dialogue.utterances.keys():
                text[language].update(dialogue.utterances[language][1:])
        return text
