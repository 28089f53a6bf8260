"""A split's utterances as token ids, and the sequences that examples make of them."""

import copy
from collections.abc import Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch

from datamodules.batch import Batch, Direction, Padded, WholeDialogue
from datamodules.dialogue import Dialogue
from datamodules.examples import Examples
from datamodules.settings import DataSettings, Views
from datamodules.tokens.tokenizer import DialogueTokenizer
from retort_core.errors import UserError

# More would outlive the young generations, and make the garbage collector walk the whole corpus.
_UTTERANCES_PER_CALL = 2_000


class Utterances(NamedTuple):
    """One language's utterances end to end, each cut to length and closed by EOS."""

    tokens: np.ndarray
    starts: np.ndarray  # one more than there are utterances

    @classmethod
    def encode(
        cls, dialogues: Sequence[Dialogue], language: str, tokenizer: DialogueTokenizer, limit: int
    ) -> "Utterances":
        # A dialogue that was added in other languages only keeps its place.
        texts = chain.from_iterable(
            one.texts(language) if language in one.utterances else ("",) * (one.grounded + len(one))
            for one in dialogues
        )
        tokens, lengths = [np.empty(0, np.int32)], [np.zeros(1, np.int64)]
        while chunk := list(islice(texts, _UTTERANCES_PER_CALL)):
            distinct = list(dict.fromkeys(chunk))
            encoded = dict(zip(distinct, tokenizer.encode(distinct), strict=True))
            for ids in encoded.values():
                ids[limit - 1 :] = [tokenizer.layout.eos]
            closed = [encoded[text] for text in chunk]
            tokens.append(np.fromiter(chain.from_iterable(closed), np.int32))
            lengths.append(np.fromiter(map(len, closed), np.int64))
        return cls(np.concatenate(tokens), np.concatenate(lengths).cumsum())

    def span(self, first: int, end: int) -> np.ndarray:
        return self.tokens[self.starts[first] : self.starts[end]]


class Readings(NamedTuple):
    """What batches are made of: sequences that the model reads, each for one or more examples."""

    lengths: np.ndarray  # (readings, sequences); the second column counts the response tokens
    examples: np.ndarray
    starts: np.ndarray | None = (
        None  # of each reading's part of `examples`, and its end; None if each has one
    )

    def rows(self, chosen: np.ndarray) -> np.ndarray:
        if self.starts is None:
            return self.examples[chosen]
        return np.concatenate([self.examples[self.starts[one] : self.starts[one + 1]] for one in chosen])


class EncodedSplit:
    """Examples as ranges of utterances: the past is [first, response), the future [response, end).

    A persona that the past has lost is pinned in front of it.
    """

    def __init__(self, examples: Examples, tokenizer: DialogueTokenizer, settings: DataSettings) -> None:
        self.examples, self.layout, self.views = examples, tokenizer.layout, Views()
        self.labelled = settings.labels and bool(self.layout.labels)
        self.text = {
            language: Utterances.encode(examples.dialogues, language, tokenizer, settings.utterance_tokens)
            for language in settings.languages
        }
        bounds = np.cumsum([0, *(one.grounded + len(one) for one in examples.dialogues)], dtype=np.int32)
        self.opening, self.end = bounds[examples.dialogue], bounds[examples.dialogue + 1]
        self.response = self.opening + examples.turn
        self.has_persona = np.array([one.grounded for one in examples.dialogues], bool)[examples.dialogue]
        self.future_frame = len(self.layout.source_start) + bool(self.layout.language_tags)
        self.source_frame, self.turn_frame = self._frames()
        room = settings.source_tokens - self.source_frame
        if (spare := room - self.turn_frame - settings.utterance_tokens) < 0:
            raise UserError(
                f"data.source_tokens must be at least {settings.source_tokens - spare}, to hold this model's "
                f"prompt and one utterance of data.utterance_tokens={settings.utterance_tokens}."
            )
        self.first, self.pinned = self.opening.copy(), np.zeros(len(examples), np.int32)
        for task, rows in examples.rows_by_task().items():
            past, future = self.text[task.context].starts, self.text[task.response].starts
            cut, opening = self.response[rows], self.opening[rows]
            pins = self.has_persona[rows] & (cut > opening + 1)
            self.pinned[rows] = pins * np.minimum(past[opening + 1] - past[opening], spare)
            past = past + self.turn_frame * np.arange(len(past))
            oldest = np.searchsorted(past, past[cut] - (room - self.pinned[rows]))
            farthest = np.searchsorted(future, future[cut] + settings.future_tokens, side="right") - 1
            self.first[rows] = cut - 1 if settings.turns == "reversed" else np.maximum(opening + pins, oldest)
            self.end[rows] = np.minimum(self.end[rows], farthest)
        self.ratio_first, self.ratio_end = self.first, self.end

    def _frames(self) -> tuple[int, int]:
        """The most tokens that a source adds to its utterances: in all, and for each."""
        return self.future_frame + self.labelled * len(self.layout.labels), 0

    def _persona(self, row: int) -> np.ndarray:
        """The pinned tokens, which end as any utterance does."""
        tokens = self.text[self.examples.task_of(row).context].span(self.opening[row], self.opening[row] + 1)
        return np.append(tokens[: self.pinned[row] - 1], tokens[-1]) if self.pinned[row] else tokens[:0]

    def readings(self, rows: np.ndarray, *, training: bool = False) -> Readings:
        return Readings(self.lengths(training=training)[rows], rows)

    def viewed(self, views: Views) -> "EncodedSplit":
        """The same tokens, with `views` in its training batches."""
        split = copy.copy(self)
        split.views = views
        split.ratio_first, split.ratio_end = self._within_ratio(views.length_ratio)
        return split

    def _within_ratio(self, ratio: float | None) -> tuple[np.ndarray, np.ndarray]:
        if ratio is None:
            return self.first, self.end
        past, future = self.response - self.first, self.end - self.response
        kept_past = np.clip(np.floor(future * ratio + 0.5), 1, past).astype(np.int64)
        kept_future = np.clip(np.floor(past / ratio + 0.5), 1, future).astype(np.int64)
        return self.response - kept_past, self.response + kept_future

    def _tokens_between(self, first: np.ndarray, end: np.ndarray, *, of_past: bool) -> np.ndarray:
        counts = np.zeros(len(first), np.int32)
        for task, rows in self.examples.rows_by_task().items():
            starts = self.text[task.context if of_past else task.response].starts
            counts[rows] = starts[end[rows]] - starts[first[rows]]
        return counts

    def lengths(self, *, training: bool = False) -> np.ndarray:
        """(examples, sequences): source and response, then the lengths that the training views add."""
        first = self.ratio_first if training else self.first
        frames = (self.source_frame + self.turn_frame * (self.response - first) + self.pinned).astype(
            np.int32
        )
        columns = [
            self._tokens_between(first, self.response, of_past=True) + frames,
            self._tokens_between(self.response, self.response + 1, of_past=False),
        ]
        if training and self.views.backward:
            columns += [
                self._tokens_between(self.response, self.ratio_end, of_past=False) + self.future_frame,
                self._tokens_between(self.response - 1, self.response, of_past=True),
            ]
        if training and self.views.future:
            after = self._tokens_between(self.response + 1, self.ratio_end, of_past=False)
            columns.append(after + self.future_frame)
        return np.stack(columns, axis=1)

    def batch(self, rows: np.ndarray) -> Batch:
        """Past and response alone, with every label that the corpus gives."""
        heads = [self._head(row, np.zeros(len(self.layout.labels), bool)) for row in rows]
        return Batch(rows, self._language(rows), self._forward(rows, self.first, heads))

    def training_batch(self, rows: np.ndarray, hidden_labels: np.ndarray) -> Batch:
        """Every view that the method asked for. `hidden_labels` is (rows, label kinds)."""
        heads = [self._head(row, hidden) for row, hidden in zip(rows, hidden_labels, strict=True)]
        return Batch(
            rows,
            self._language(rows),
            self._forward(rows, self.ratio_first, heads),
            self._backward(rows) if self.views.backward else None,
            self._dialogue(rows, heads) if self.views.dialogue else None,
            future=self._future(rows) if self.views.future else None,
        )

    def _language(self, rows: np.ndarray) -> str | None:
        languages = {self.examples.task_of(row).response for row in rows}
        return languages.pop() if len(languages) == 1 else None

    def _head(self, row: int, hidden: np.ndarray) -> np.ndarray:
        """What comes before the past: the family's start token and the response's labels."""
        head = list(self.layout.source_start)
        if self.labelled:
            for (kind, label), hide in zip(self.examples.labels(row).items(), hidden, strict=True):
                head.append(self.layout.labels[kind][0 if hide or label is None else label + 1])
        return np.array(head, np.int32)

    def _forward(self, rows: np.ndarray, first: np.ndarray, heads: list[np.ndarray]) -> Direction:
        parts, targets, languages = [], [], []
        for row, head in zip(rows, heads, strict=True):
            task, cut = self.examples.task_of(row), self.response[row]
            past = self.text[task.context]
            parts.append([head, self._earlier(row, first), past.span(cut - 1, cut)])
            targets.append(self.text[task.response].span(cut, cut + 1))
            languages.append(task.response)
        return self._direction(parts, targets, languages)

    def _earlier(self, row: int, first: np.ndarray) -> np.ndarray:
        """The past but for its last utterance."""
        tokens = self.text[self.examples.task_of(row).context].span(first[row], self.response[row] - 1)
        return np.concatenate([self._persona(row), tokens]) if self.pinned[row] else tokens

    def _tag(self, language: str) -> np.ndarray:
        tags = self.layout.language_tags
        return np.array([tags[language]] if language in tags else [], np.int32)

    def _backward(self, rows: np.ndarray) -> Direction:
        head = np.array(self.layout.source_start, np.int32)
        parts, targets, languages = [], [], []
        for row in rows:
            task, cut = self.examples.task_of(row), self.response[row]
            future = self.text[task.response]
            turns = reversed(range(cut, self.ratio_end[row]))
            parts.append([head, *(future.span(turn, turn + 1) for turn in turns)])
            targets.append(self.text[task.context].span(cut - 1, cut))
            languages.append(task.context)
        return self._direction(parts, targets, languages)

    def _future(self, rows: np.ndarray) -> Padded:
        head = np.array(self.layout.source_start, np.int32)
        languages = [self.examples.task_of(row).response for row in rows]
        parts = [
            [head, self.text[language].span(self.response[row] + 1, self.ratio_end[row])]
            for row, language in zip(rows, languages, strict=True)
        ]
        return self._tagged(parts, languages)

    def _direction(
        self, parts: list[list[np.ndarray]], targets: list[np.ndarray], languages: list[str]
    ) -> Direction:
        source = self._tagged(parts, languages)
        prefix = torch.tensor([self.layout.decoder_prefixes[language] for language in languages])
        target = Padded.of(targets, self.layout.pad)
        return Direction(source, _part_mask(parts, -1, source), prefix, target, 1 / int(target.mask.sum()))

    def _dialogue(self, rows: np.ndarray, heads: list[np.ndarray]) -> WholeDialogue:
        parts, languages = [], []
        for row, head in zip(rows, heads, strict=True):
            task, cut = self.examples.task_of(row), self.response[row]
            past, future = self.text[task.context], self.text[task.response]
            before = [self._earlier(row, self.ratio_first), past.span(cut - 1, cut)]
            after = [future.span(cut, cut + 1), future.span(cut + 1, self.ratio_end[row])]
            parts.append([head, *before, *after])
            languages.append(task.response)
        source = self._tagged(parts, languages)
        return WholeDialogue(source, _part_mask(parts, 3, source), _part_mask(parts, 2, source))

    def _tagged(self, parts: list[list[np.ndarray]], languages: list[str]) -> Padded:
        tags = {language: self._tag(language) for language in set(languages)}
        sequences = [np.concatenate([*row, tags[own]]) for row, own in zip(parts, languages, strict=True)]
        source = Padded.of(sequences, self.layout.pad)
        ends = source.ids.numpy() == self.layout.eos
        turns = ends.cumsum(axis=1) - ends
        turns[turns == ends.sum(axis=1, keepdims=True)] = -1
        turns[:, : len(parts[0][0])] = -1
        source.turns = torch.from_numpy(turns)
        return source


def _part_mask(parts: list[list[np.ndarray]], which: int, joined: Padded) -> torch.Tensor:
    """True where each row's part number `which` lies in the joined sequence."""
    start = torch.tensor([sum(map(len, row[:which])) for row in parts])[:, None]
    length = torch.tensor([len(row[which]) for row in parts])[:, None]
    positions = torch.arange(joined.ids.shape[1])
    return (positions >= start) & (positions < start + length)
