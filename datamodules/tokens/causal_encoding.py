"""Examples for a causal model, which reads the past and writes the response in one sequence."""

import numpy as np
import torch

from datamodules.batch import Direction, Packed, Padded
from datamodules.examples import Examples
from datamodules.settings import DataSettings
from datamodules.tokens.encoding import EncodedSplit, Readings
from datamodules.tokens.tokenizer import DialogueTokenizer

_ROLES = ("assistant", "user")  # by the distance from the response


def encode_split(examples: Examples, tokenizer: DialogueTokenizer, settings: DataSettings) -> EncodedSplit:
    """In the form that the tokenizer's model reads."""
    return (CausalSplit if tokenizer.layout.joints else EncodedSplit)(examples, tokenizer, settings)


class CausalSplit(EncodedSplit):
    """The source is the prompt up to its last token. That token, the labels and the tag are the prefix."""

    def __init__(self, examples: Examples, tokenizer: DialogueTokenizer, settings: DataSettings) -> None:
        self.joints = {key: np.array(ids, np.int32) for key, ids in (tokenizer.layout.joints or {}).items()}
        super().__init__(examples, tokenizer, settings)

    def _frames(self) -> tuple[int, int]:
        def longest(before: str) -> int:
            return max(len(ids) for key, ids in self.joints.items() if key.startswith(before))

        controls, _ = super()._frames()
        return controls + longest("start") + longest("system"), max(map(longest, _ROLES)) - 1

    def _shared(self, rows: np.ndarray, first: np.ndarray) -> np.ndarray:
        """A number for each example. Those with one number have sequences that the longest of them holds."""
        joints = self.layout.joints or {}
        if self.labelled or self.layout.language_tags:
            return np.arange(len(rows))
        pairs = [
            ("user>assistant", "assistant>user"),
            *((f"{own}>user", f"{own}>assistant") for own in ("start", "system")),
        ]
        has_roles = any(joints[one] != joints[other] for one, other in pairs)
        translates = np.array([task.context != task.response for task in self.examples.tasks])[
            self.examples.task[rows]
        ]
        keys = [self.examples.task[rows], first[rows], self.response[rows] % 2 * has_roles, translates * rows]
        return np.unique(np.stack(keys, axis=1), axis=0, return_inverse=True)[1].reshape(-1)

    def readings(self, rows: np.ndarray, *, training: bool = False) -> Readings:
        numbers = self._shared(rows, self.ratio_first if training else self.first)
        examples, starts = rows[np.argsort(numbers, kind="stable")], np.cumsum([0, *np.bincount(numbers)])
        sources, responses = self.lengths(training=training)[examples, :2].T
        lengths = [
            np.maximum.reduceat(sources + responses, starts[:-1]),
            np.add.reduceat(responses, starts[:-1]),
        ]
        return Readings(np.stack(lengths, axis=1), examples, starts)

    def _forward(self, rows: np.ndarray, first: np.ndarray, heads: list[np.ndarray]) -> Direction:
        sources, turns, prefixes, targets = [], [], [], []
        for row, labels in zip(rows, heads, strict=True):
            (prompt, numbers), language = self._prompt(row, first[row]), self.examples.task_of(row).response
            sources.append(prompt[:-1])
            turns.append(numbers[:-1])
            prefixes.append(np.concatenate([prompt[-1:], labels, self._tag(language)]))
            targets.append(self.text[language].span(self.response[row], self.response[row] + 1))
        source, target = Padded.of(sources, self.layout.pad), Padded.of(targets, self.layout.pad)
        source.turns = Padded.of(turns, -1).ids
        nearest = source.turns == torch.tensor([max(own, default=0) for own in turns])[:, None]
        prefix = torch.from_numpy(np.stack(prefixes).astype(np.int64))
        direction = Direction(source, nearest, prefix, target, 1 / int(target.mask.sum()))
        sequences = [
            np.concatenate([*own, ids[:-1]]) for *own, ids in zip(sources, prefixes, targets, strict=True)
        ]
        direction.packed = self._packed(sequences, targets, self._shared(rows, first))
        return direction

    def _prompt(self, row: int, first: int) -> tuple[np.ndarray, np.ndarray]:
        """Its ids, and the number of each one's utterance or -1."""
        past, cut = self.text[self.examples.task_of(row).context], self.response[row]
        said = [("system", self._persona(row))] if self.pinned[row] else []
        for turn in range(first, cut):
            is_persona = self.has_persona[row] and turn == self.opening[row]
            said.append(("system" if is_persona else _ROLES[(cut - turn) % 2], past.span(turn, turn + 1)))
        parts, before = [], "start"
        for role, tokens in said:
            parts += [self.joints[f"{before}>{role}"], tokens[:-1]]
            before = role
        parts.append(self.joints[f"{before}>assistant"])
        numbers = [place // 2 if place % 2 else -1 for place in range(len(parts))]
        return np.concatenate(parts), np.repeat(numbers, list(map(len, parts)))

    def _packed(self, sequences: list[np.ndarray], targets: list[np.ndarray], numbers: np.ndarray) -> Packed:
        longest = {numbers[row]: sequences[row] for row in np.argsort(list(map(len, sequences)))}
        ids = Padded.of([longest[number] for number in range(len(longest))], self.layout.pad).ids
        ends = numbers * ids.shape[1] + list(map(len, sequences))
        places = [np.arange(end - len(target), end) for end, target in zip(ends, targets, strict=True)]
        return Packed(ids, torch.from_numpy(np.concatenate(places)))
