"""Examples for a causal model, which reads the past and writes the response in one sequence."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from datamodules.batch import Direction, Packed, Padded
from datamodules.batching import holders
from datamodules.tokens.encoding import EncodedSplit, Sequences


class CausalSplit(EncodedSplit, ABC):
    """The source is the prompt up to its last token. That token, the labels and the tag are the prefix."""

    @abstractmethod
    def _prompt(self, row: int, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Its ids, and the number of each one's utterance or -1."""

    @abstractmethod
    def _sharing_keys(self, rows: np.ndarray, first: np.ndarray) -> list[np.ndarray]:
        """Where all are equal, the longest example's prompt holds the others' prompts and responses."""

    def _shared(self, rows: np.ndarray, first: np.ndarray) -> np.ndarray:
        """For each example, the number of the sequence that serves it."""
        if self.labelled or self.layout.language_tags:
            return np.arange(len(rows))
        keys = np.stack(self._sharing_keys(rows, first), axis=1)
        return np.unique(keys, axis=0, return_inverse=True)[1].reshape(-1)

    def sequences(self, rows: np.ndarray, *, training: bool = False) -> Sequences:
        numbers = self._shared(rows, self.ratio_first if training else self.first)
        examples, starts = rows[np.argsort(numbers, kind="stable")], np.cumsum([0, *np.bincount(numbers)])
        sources, responses = self.lengths(training=training)[examples, :2].T
        lengths = [
            np.maximum.reduceat(sources + responses, starts[:-1]),
            np.add.reduceat(responses, starts[:-1]),
        ]
        return Sequences(np.stack(lengths, axis=1), examples, starts)

    def _forward(self, rows: np.ndarray, first: np.ndarray, heads: list[np.ndarray]) -> Direction:
        sources, turns, prefixes, targets = [], [], [], []
        for row, labels in zip(rows, heads, strict=True):
            (prompt, numbers), language = self._prompt(row, first), self.examples.task_of(row).response
            sources.append(prompt[:-1])
            turns.append(numbers[:-1])
            prefixes.append(np.concatenate([prompt[-1:], labels, self._tag(language)]))
            targets.append(self._target(language, self.response[row]))
        source, target = Padded.of(sources, self.layout.pad), Padded.of(targets, self.layout.pad)
        source.turns = Padded.of(turns, -1).ids
        nearest = source.turns == torch.tensor([numbers.max(initial=0) for numbers in turns])[:, None]
        prefix = torch.from_numpy(np.stack(prefixes).astype(np.int64))
        direction = Direction(source, nearest, prefix, target, 1 / int(target.mask.sum()))
        sequences = [
            np.concatenate([*before, ids[:-1]])
            for *before, ids in zip(sources, prefixes, targets, strict=True)
        ]
        numbers = self._shared(rows, first)
        direction.packed = Packed.of(sequences, list(map(len, targets)), numbers, self.layout.pad)
        return direction

    def source_groups(self, rows: np.ndarray) -> np.ndarray:
        return holders([self._prompt(row, self.first)[0][:-1] for row in rows])
