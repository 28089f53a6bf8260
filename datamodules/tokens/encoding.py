"""The sequences of token ids that are built from a split's utterances for each example.

An example is a dialogue that is cut before a response, and a row is an example's index. The past is the
context before the response. The future is the response and the utterances after it. Grounding is text that
the model reads before the utterances, such as a persona or a document. Views are the extra inputs that some
training methods need, such as the future. A pair is an example that has a rejected reply beside its response.
"""

import copy
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from datamodules.batch import Batch, Direction, Padded, WholeDialogue
from datamodules.dialogue import Dialogue
from datamodules.examples import Examples
from datamodules.settings import DataSettings, Views
from datamodules.tokens.tokenizer import DialogueTokenizer
from datamodules.tokens.utterances import Utterances, text_bounds
from retort_core.errors import UserError


class RejectedReplies(NamedTuple):
    """A split's rejected replies, and counts of the examples that cannot be used as pairs."""

    targets: dict[int, np.ndarray]  # each usable pair's rejected reply, by row
    missing: int  # examples without a rejected reply
    empty: int  # pairs in which a reply has no tokens
    equal: int  # pairs whose two replies have the same tokens after truncation

    @property
    def left_out(self) -> str:
        """A sentence that counts the examples that cannot be used as pairs."""
        counts = {
            "without a rejected reply": self.missing,
            "with an empty reply": self.empty,
            "whose replies are equal, or equal once truncated to data.utterance_tokens": self.equal,
        }
        parts = [f"{count:,} {reason}" for reason, count in counts.items() if count]
        return f"Left out: {'; '.join(parts)}."

    @property
    def rows(self) -> np.ndarray:
        return np.array(sorted(self.targets), np.int64)

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of tokens in each row's rejected reply, or 0 if the row is not a usable pair."""
        return np.array([len(self.targets.get(row, ())) for row in rows.tolist()], np.int32)


class BatchingUnits(NamedTuple):
    """The sequences that are batched. Each holds one example, or several that share a causal prefix."""

    lengths: np.ndarray  # a row of token counts per sequence; the second column counts the response tokens
    examples: np.ndarray  # the examples' rows, ordered by sequence
    # Each sequence's offset in `examples`, and then the total. None if each sequence has one example.
    starts: np.ndarray | None = None

    def rows(self, chosen: np.ndarray) -> np.ndarray:
        """Return the rows of the examples in the `chosen` sequences."""
        if self.starts is None:
            return self.examples[chosen]
        return np.concatenate(
            [self.examples[self.starts[index] : self.starts[index + 1]] for index in chosen]
        )


class EncodedSplit:
    """Examples as ranges of utterances: the past is [first, response), and the future is [response, end).

    `first`, `response` and `end` are arrays with an index into `all_texts` for each example. The grounding is
    pinned: it stays in front of the past even when the past is truncated.

    Attributes:
        opening: The index of the first text of each example's dialogue.
        pinned: The number of grounding tokens that each example keeps in front of its past.
        ratio_first: `first` for training, after the past is trimmed to `Views.length_ratio`.
        ratio_end: `end` for training, after the future is trimmed to `Views.length_ratio`.
        source_frame: The most extra tokens per source, such as labels and a language tag.
        turn_frame: The most extra tokens per utterance of a source, such as a role marker.
        future_frame: The number of extra tokens when the future is used as a source.
    """

    def __init__(self, examples: Examples, tokenizer: DialogueTokenizer, settings: DataSettings) -> None:
        self.examples, self.views = examples, Views()
        self.tokenizer, self.layout = tokenizer, tokenizer.layout
        self.settings, self.limits = settings, settings.limits(self.layout.limits)
        self.labelled, limits = settings.labels and bool(self.layout.labels), self.limits
        self.text = {
            language: Utterances.encode(examples.dialogues, language, tokenizer, limits.utterance)
            for language in sorted({language for task in examples.tasks for language in task})
        }
        bounds = text_bounds(examples.dialogues)
        self.opening, self.end = bounds[examples.dialogue], bounds[examples.dialogue + 1]
        self.response = self.opening + examples.turn
        self.grounded = np.array([dialogue.grounded for dialogue in examples.dialogues], bool)[
            examples.dialogue
        ]
        self.future_overhead = len(self.layout.source_start) + bool(self.layout.language_tags)
        self.source_overhead, self.turn_overhead = self._token_overheads()
        room = limits.source - self.source_overhead
        if (spare := room - self.turn_overhead - limits.utterance) < 0:
            raise UserError(
                f"data.source_tokens must be at least {limits.source - spare}, to hold this model's "
                f"prompt and one utterance of data.utterance_tokens={limits.utterance}."
            )
        self.first, self.pinned = self.opening.copy(), np.zeros(len(examples), np.int32)
        for task, rows in examples.rows_by_task().items():
            past, future = self.text[task.context].starts, self.text[task.response].starts
            cut, opening = self.response[rows], self.opening[rows]
            is_pinned = self.grounded[rows] & (cut > opening + 1)
            # The grounding may use the spare tokens, plus the unused part of the last utterance's limit.
            unused = 0 if self.layout.legacy_truncation else limits.utterance - (past[cut] - past[cut - 1])
            self.pinned[rows] = is_pinned * np.minimum(past[opening + 1] - past[opening], spare + unused)
            past = past + self.turn_overhead * np.arange(len(past))
            oldest = np.searchsorted(past, past[cut] - (room - self.pinned[rows]))
            farthest = np.searchsorted(future, future[cut] + limits.future, side="right") - 1
            self.first[rows] = (
                cut - 1 if settings.turns == "reversed" else np.maximum(opening + is_pinned, oldest)
            )
            self.end[rows] = np.minimum(self.end[rows], farthest)
        self.ratio_first, self.ratio_end = self.first, self.end

    def lost_turns(self) -> np.ndarray:
        """Return whether each example's oldest turns were dropped to fit the limit on source tokens."""
        return (self.first > self.opening + self.grounded) & (self.settings.turns != "reversed")

    def cut_responses(self) -> np.ndarray:
        """Return whether each example's response is longer than the limit on utterance tokens."""
        is_truncated = np.zeros(len(self.examples), bool)
        for task, rows in self.examples.rows_by_task().items():
            is_truncated[rows] = np.isin(self.response[rows], list(self.text[task.response].displaced))
        return is_truncated

    def _target(self, language: str, number: int) -> np.ndarray:
        return self.text[language].target(number, self.layout.legacy_truncation)

    @cached_property
    def rejected(self) -> RejectedReplies:
        """The rejected replies. They are encoded and truncated in the same way as the responses."""
        targets, empty, equal = dict[int, np.ndarray](), 0, 0
        for task, rows in self.examples.rows_by_task().items():
            language = task.response
            texts = {row: text for row in rows.tolist() if (text := self.examples.rejected(row)) is not None}
            as_dialogue = Dialogue({language: tuple(texts.values())})
            encoded = Utterances.encode([as_dialogue], language, self.tokenizer, self.limits.utterance)
            for number, row in enumerate(texts):
                chosen = self._target(language, self.response[row])
                rejected = encoded.target(number, self.layout.legacy_truncation)
                if min(len(chosen), len(rejected)) == 1:  # only EOS
                    empty += 1
                elif np.array_equal(chosen, rejected):
                    equal += 1
                else:
                    targets[row] = rejected
        return RejectedReplies(targets, len(self.examples) - len(targets) - empty - equal, empty, equal)

    def _token_overheads(self) -> tuple[int, int]:
        """Return the most extra tokens per source (`source_overhead`) and per turn (`turn_overhead`)."""
        return self.future_overhead + self.labelled * len(self.layout.labels), 0

    def _grounding(self, row: int) -> np.ndarray:
        """Return the grounding's pinned tokens, which end with EOS like any utterance."""
        tokens = self.text[self.examples.task_of(row).context].span(self.opening[row], self.opening[row] + 1)
        return np.append(tokens[: self.pinned[row] - 1], tokens[-1]) if self.pinned[row] else tokens[:0]

    def usable_rows(self) -> np.ndarray:
        """Return the rows that a training batch may hold: only the pairs with `Views.rejected`, else all."""
        return self.rejected.rows if self.views.rejected else np.arange(len(self.examples))

    def sequences(self, rows: np.ndarray, *, training: bool = False) -> BatchingUnits:
        return BatchingUnits(self.lengths(training=training)[rows], rows)

    def source_groups(self, rows: np.ndarray) -> np.ndarray | None:
        """Return a group number for each row. A group's sources are all prefixes of its longest source.

        Return None if the model cannot reuse its computation on a shared prefix.
        """
        return None

    def viewed(self, views: Views) -> "EncodedSplit":
        """Return a shallow copy of this split whose training batches include `views`."""
        split = copy.copy(self)
        split.views = views
        if views.rejected:
            split.rejected = self.rejected  # so that all copies share one encoding
        split.ratio_first, split.ratio_end = self._within_ratio(views.length_ratio)
        return split

    def _within_ratio(self, ratio: float | None) -> tuple[np.ndarray, np.ndarray]:
        """Return `first` and `end`, trimmed to about `ratio` past utterances per future utterance."""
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
        """Return each example's token counts. The columns are the source, the response and any views.

        With `Views.rejected`, the response's column counts both replies.
        """
        first = self.ratio_first if training else self.first
        frames = (self.source_overhead + self.turn_overhead * (self.response - first) + self.pinned).astype(
            np.int32
        )
        columns = [
            self._tokens_between(first, self.response, of_past=True) + frames,
            self._tokens_between(self.response, self.response + 1, of_past=False),
        ]
        if training and self.views.rejected:
            columns[1] += self.rejected.lengths(np.arange(len(self.examples)))
        if training and self.views.backward:
            columns += [
                self._tokens_between(self.response, self.ratio_end, of_past=False) + self.future_overhead,
                self._tokens_between(self.response - 1, self.response, of_past=True),
            ]
        if training and self.views.future:
            after = self._tokens_between(self.response + 1, self.ratio_end, of_past=False)
            columns.append(after + self.future_overhead)
        return np.stack(columns, axis=1)

    def batch(self, rows: np.ndarray) -> Batch:
        """Return a batch of only the past and the response, with no labels hidden."""
        heads = [self._head(row, np.zeros(len(self.layout.labels), bool)) for row in rows]
        return Batch(rows, self._language(rows), self._forward(rows, self.first, heads))

    def training_batch(self, rows: np.ndarray, hidden_labels: np.ndarray) -> Batch:
        """Return a batch with every view that the method needs. `hidden_labels` is (rows, label kinds)."""
        heads = [self._head(row, hidden) for row, hidden in zip(rows, hidden_labels, strict=True)]
        batch = Batch(
            rows,
            self._language(rows),
            self._forward(rows, self.ratio_first, heads),
            self._backward(rows) if self.views.backward else None,
            self._whole_dialogue(rows, heads) if self.views.dialogue else None,
            future=self._future(rows) if self.views.future else None,
        )
        if self.views.rejected:
            self._add_rejected(batch)
        return batch

    def _add_rejected(self, batch: Batch) -> None:
        target = Padded.of([self.rejected.targets[row] for row in batch.rows], self.layout.pad)
        batch.rejected = replace(batch.forward, target=target, token_weight=1 / target.count)
        batch.pair_weight = 1 / len(batch.rows)

    def _language(self, rows: np.ndarray) -> str | None:
        languages = {self.examples.task_of(row).response for row in rows}
        return languages.pop() if len(languages) == 1 else None

    def _head(self, row: int, hidden: np.ndarray) -> np.ndarray:
        """Return the tokens before the past: the model family's start token and the response's labels."""
        head = list(self.layout.source_start)
        if self.labelled:
            for (kind, label), hide in zip(self.examples.labels(row).items(), hidden, strict=True):
                head.append(self.layout.labels[kind][0 if hide or label is None else label + 1])
        return np.array(head, np.int32)

    def _forward(self, rows: np.ndarray, first: np.ndarray, heads: list[np.ndarray]) -> Direction:
        parts, targets, languages = [], [], []
        for row, head in zip(rows, heads, strict=True):
            task, response = self.examples.task_of(row), self.response[row]
            past = self.text[task.context]
            parts.append([head, self._past_without_last(row, first), past.span(response - 1, response)])
            targets.append(self._target(task.response, response))
            languages.append(task.response)
        return self._direction(parts, targets, languages)

    def _past_without_last(self, row: int, first: np.ndarray) -> np.ndarray:
        """Return the tokens of the past without its last utterance."""
        tokens = self.text[self.examples.task_of(row).context].span(first[row], self.response[row] - 1)
        return np.concatenate([self._grounding(row), tokens]) if self.pinned[row] else tokens

    def _tag(self, language: str) -> np.ndarray:
        tags = self.layout.language_tags
        return np.array([tags[language]] if language in tags else [], np.int32)

    def _backward(self, rows: np.ndarray) -> Direction:
        head = np.array(self.layout.source_start, np.int32)
        parts, targets, languages = [], [], []
        for row in rows:
            task, response = self.examples.task_of(row), self.response[row]
            future = self.text[task.response]
            turns = reversed(range(response, self.ratio_end[row]))
            parts.append([head, *(future.span(turn, turn + 1) for turn in turns)])
            targets.append(self._target(task.context, response - 1))
            languages.append(task.context)
        return self._direction(parts, targets, languages)

    def _future(self, rows: np.ndarray) -> Padded:
        head = np.array(self.layout.source_start, np.int32)
        languages = [self.examples.task_of(row).response for row in rows]
        parts = [
            [head, self.text[language].span(self.response[row] + 1, self.ratio_end[row])]
            for row, language in zip(rows, languages, strict=True)
        ]
        return self._joined_source(parts, languages)

    def _direction(
        self, parts: list[list[np.ndarray]], targets: list[np.ndarray], languages: list[str]
    ) -> Direction:
        source = self._joined_source(parts, languages)
        prefix = torch.tensor([self.layout.decoder_prefixes[language] for language in languages])
        target = Padded.of(targets, self.layout.pad)
        return Direction(source, _part_mask(parts, -1, source), prefix, target, 1 / int(target.mask.sum()))

    def _whole_dialogue(self, rows: np.ndarray, heads: list[np.ndarray]) -> WholeDialogue:
        parts, languages = [], []
        for row, head in zip(rows, heads, strict=True):
            task, response = self.examples.task_of(row), self.response[row]
            past, future = self.text[task.context], self.text[task.response]
            before = [self._past_without_last(row, self.ratio_first), past.span(response - 1, response)]
            after = [future.span(response, response + 1), future.span(response + 1, self.ratio_end[row])]
            parts.append([head, *before, *after])
            languages.append(task.response)
        source = self._joined_source(parts, languages)
        # In each row, part 3 is the response, and part 2 is the utterance before it.
        return WholeDialogue(source, _part_mask(parts, 3, source), _part_mask(parts, 2, source))

    def _joined_source(self, parts: list[list[np.ndarray]], languages: list[str]) -> Padded:
        """Join each row's parts, append the language tag, and record each token's utterance in `turns`."""
        tags = {language: self._tag(language) for language in set(languages)}
        sequences = [np.concatenate([*row, tags[name]]) for row, name in zip(parts, languages, strict=True)]
        source = Padded.of(sequences, self.layout.pad)
        ends = source.ids.numpy() == self.layout.eos
        turns = ends.cumsum(axis=1) - ends
        turns[turns == ends.sum(axis=1, keepdims=True)] = -1
        turns[:, : len(parts[0][0])] = -1
        source.turns = torch.from_numpy(turns)
        return source


def _part_mask(parts: list[list[np.ndarray]], which: int, joined: Padded) -> torch.Tensor:
    """Return a mask of the positions that each row's part number `which` has in the joined sequence."""
    start = torch.tensor([sum(map(len, row[:which])) for row in parts])[:, None]
    length = torch.tensor([len(row[which]) for row in parts])[:, None]
    positions = torch.arange(joined.ids.shape[1])
    return (positions >= start) & (positions < start + length)
