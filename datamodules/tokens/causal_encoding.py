"""Encoding of examples for a causal model, which reads the past and the response as one sequence.

The past is the context before the response, and a row is an example's index. Grounding is text that the model
reads before the utterances, such as a persona or a document. The array named `first` holds each example's
oldest utterance that fits in the prompt. `EncodedSplit` describes the other arrays.
"""

from abc import ABC, abstractmethod
from collections import deque
from typing import NamedTuple

import numpy as np
import torch

from datamodules.batch import Batch, Direction, Padded, SharedPrefixInput
from datamodules.batching import holders
from datamodules.examples import Examples, chat_roles
from datamodules.settings import DataSettings, Views
from datamodules.tokens.chat_template import Message, Prompt
from datamodules.tokens.encoding import BatchingUnits, EncodedSplit
from datamodules.tokens.tokenizer import DialogueTokenizer, clipped
from retort_core.errors import UserError

_ROLES = ("assistant", "user")  # the response is the assistant's, and earlier turns alternate
_PROMPTS_PER_CALL = 256
_SHRINK_FACTOR = 0.9  # the texts of an overlong prompt shrink by this factor until the prompt fits
# To save memory, a prompt is stored as a prefix of a longer prompt from the same dialogue. Each speaker's
# prompts give the roles differently, so the search must look back one prompt per speaker, up to this limit.
_PROMPTS_SEARCHED = 8


def encode_split(examples: Examples, tokenizer: DialogueTokenizer, settings: DataSettings) -> EncodedSplit:
    """Encode examples for an encoder-decoder, or for a causal model with or without a chat template."""
    layout = tokenizer.layout
    kind = TemplateSplit if layout.chat_template else SeparatedSplit if layout.separators else EncodedSplit
    return kind(examples, tokenizer, settings)


class CausalSplit(EncodedSplit, ABC):
    """A split for a causal model.

    Batches keep an encoder-decoder's fields. The source is the prompt without its last token. The decoder's
    prefix has three parts: the prompt's last token, any topic, act and emotion tokens, and the language tag.
    """

    @abstractmethod
    def _prompt(self, row: int, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the prompt's token ids, and each token's utterance number (-1 outside the utterances)."""

    @abstractmethod
    def _sharing_keys(self, rows: np.ndarray, first: np.ndarray) -> list[np.ndarray]:
        """Return keys that are equal for examples that can share a sequence.

        Among such examples, the longest prompt contains the other examples' prompts and responses.
        """

    def _sequence_numbers(self, rows: np.ndarray, first: np.ndarray) -> np.ndarray:
        """Return, for each example, the number of the sequence that contains it."""
        if self.labelled or self.layout.language_tags or self.views.rejected:
            return np.arange(len(rows))
        keys = np.stack(self._sharing_keys(rows, first), axis=1)
        return np.unique(keys, axis=0, return_inverse=True)[1].reshape(-1)

    def sequences(self, rows: np.ndarray, *, training: bool = False) -> BatchingUnits:
        numbers = self._sequence_numbers(rows, self.ratio_first if training else self.first)
        examples, starts = rows[np.argsort(numbers, kind="stable")], np.cumsum([0, *np.bincount(numbers)])
        sources, responses = self.lengths(training=training)[examples, :2].T
        lengths = [
            np.maximum.reduceat(sources + responses, starts[:-1]),
            np.add.reduceat(responses, starts[:-1]),
        ]
        return BatchingUnits(np.stack(lengths, axis=1), examples, starts)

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
        numbers = self._sequence_numbers(rows, first)
        direction.packed = SharedPrefixInput.of(sequences, list(map(len, targets)), numbers, self.layout.pad)
        return direction

    def _add_rejected(self, batch: Batch) -> None:
        super()._add_rejected(batch)
        chosen, rejected = batch.forward, batch.rejected
        assert rejected is not None
        parts = zip(rejected.source.rows(), rejected.prefix.tolist(), rejected.target.rows(), strict=True)
        sequences = [np.array(source + prefix + target[:-1]) for source, prefix, target in parts]
        rejected.packed = SharedPrefixInput.of(
            sequences, rejected.target.lengths.tolist(), np.arange(len(sequences)), self.layout.pad
        )
        batch.pair_width = int((chosen.target.lengths.numpy() - 1 + list(map(len, sequences))).max())

    def source_groups(self, rows: np.ndarray) -> np.ndarray:
        return holders([self._prompt(row, self.first)[0][:-1] for row in rows])


class SeparatedSplit(CausalSplit):
    """A split for a causal model without a chat template. The layout's separators join the utterances."""

    def __init__(self, examples: Examples, tokenizer: DialogueTokenizer, settings: DataSettings) -> None:
        separators = tokenizer.layout.separators or {}
        self.separators = {key: np.array(ids, np.int32) for key, ids in separators.items()}
        super().__init__(examples, tokenizer, settings)

    def _token_overheads(self) -> tuple[int, int]:
        def longest(before: str) -> int:
            return max(len(ids) for key, ids in self.separators.items() if key.startswith(before))

        controls, _ = super()._token_overheads()
        return controls + longest("start") + longest("system"), max(map(longest, _ROLES)) - 1

    def _sharing_keys(self, rows: np.ndarray, first: np.ndarray) -> list[np.ndarray]:
        separators, tasks = self.layout.separators or {}, self.examples.task[rows]
        pairs = [
            ("user>assistant", "assistant>user"),
            *((f"{before}>user", f"{before}>assistant") for before in ("start", "system")),
        ]
        has_roles = any(separators[first_key] != separators[second_key] for first_key, second_key in pairs)
        is_cross_lingual = np.array([task.context != task.response for task in self.examples.tasks])[tasks]
        # If the separators mark roles, only responses by the same speaker can share a sequence.
        # A cross-lingual example cannot share a sequence, so its row number makes its keys unique.
        speaker_parity = self.response[rows] % 2 * has_roles
        return [tasks, first[rows], speaker_parity, is_cross_lingual * rows, self.pinned[rows]]

    def _prompt(self, row: int, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        past, response = self.text[self.examples.task_of(row).context], self.response[row]
        turns = [("system", self._grounding(row))] if self.pinned[row] else []
        for turn in range(first[row], response):
            is_grounding = self.grounded[row] and turn == self.opening[row]
            turns.append(
                ("system" if is_grounding else _ROLES[(response - turn) % 2], past.span(turn, turn + 1))
            )
        parts, previous_role = [], "start"
        for role, tokens in turns:
            parts += [self.separators[f"{previous_role}>{role}"], tokens[:-1]]
            previous_role = role
        parts.append(self.separators[f"{previous_role}>assistant"])
        numbers = [place // 2 if place % 2 else -1 for place in range(len(parts))]
        return np.concatenate(parts), np.repeat(numbers, list(map(len, parts)))


class _Prompts(NamedTuple):
    """Prompts in shared storage. Each example's prompt is a prefix of a stored prompt."""

    stored: list[tuple[np.ndarray, np.ndarray]]  # token ids, and each token's message number or -1
    numbers: np.ndarray  # each example's index in `stored`
    lengths: np.ndarray


class TemplateSplit(CausalSplit):
    """A split for a causal model with a chat template.

    Two examples share a sequence if one's prompt starts with the other's prompt and response.
    """

    def __init__(self, examples: Examples, tokenizer: DialogueTokenizer, settings: DataSettings) -> None:
        self.template = tokenizer.template
        super().__init__(examples, tokenizer, settings)
        self._contents: dict[tuple[str, int, int], str] = {}
        self._prompts = self._ratio_prompts = self._encode_prompts(self.first)

    def _token_overheads(self) -> tuple[int, int]:
        self._control_tokens, _ = super()._token_overheads()
        fixed, per_message = self.template.frames()
        return self._control_tokens + fixed, per_message - 1  # an utterance's length already includes an EOS

    def viewed(self, views: Views) -> EncodedSplit:
        split = super().viewed(views)
        assert isinstance(split, TemplateSplit)
        split._ratio_prompts = (
            self._prompts if views.length_ratio is None else self._encode_prompts(split.ratio_first)
        )
        return split

    def lengths(self, *, training: bool = False) -> np.ndarray:
        lengths = super().lengths(training=training)
        lengths[:, 0] = (self._ratio_prompts if training else self._prompts).lengths + self._control_tokens
        return lengths

    def _prompts_from(self, first: np.ndarray) -> _Prompts:
        return self._prompts if first is self.first else self._ratio_prompts

    def _sharing_keys(self, rows: np.ndarray, first: np.ndarray) -> list[np.ndarray]:
        return [self._prompts_from(first).numbers[rows]]

    def _prompt(self, row: int, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        prompts = self._prompts_from(first)
        ids, turns = prompts.stored[prompts.numbers[row]]
        return ids[: prompts.lengths[row]], turns[: prompts.lengths[row]].astype(np.int64)

    def _encode_prompts(self, first: np.ndarray) -> _Prompts:
        """Encode the prompts from last to first, so that each can reuse a longer prompt that contains it."""
        count = len(self.examples)
        prompts = _Prompts([], np.zeros(count, np.int64), np.zeros(count, np.int32))
        recent, group = deque[int](maxlen=_PROMPTS_SEARCHED), None
        for end in range(count, 0, -_PROMPTS_PER_CALL):
            rows = range(end - 1, max(end - _PROMPTS_PER_CALL, 0) - 1, -1)
            self._contents.clear()
            chats = [self._messages(row, first[row]) for row in rows]
            for row, prompt in zip(rows, self.template.prompts(chats), strict=True):
                fitting = self._shortened_to_fit(prompt, row, first)
                ids = np.array(fitting.encoding.ids, np.int32)
                input_ids = np.append(
                    ids, self._target(self.examples.task_of(row).response, self.response[row])[:-1]
                )
                if group != (group := (self.examples.task[row], self.opening[row])):
                    recent.clear()
                containing = (
                    index
                    for index in recent
                    if np.array_equal(prompts.stored[index][0][: len(input_ids)], input_ids)
                )
                if (number := next(containing, None)) is None:
                    number = len(prompts.stored)
                    prompts.stored.append((ids, self.template.turns(fitting)))
                    recent.appendleft(number)
                prompts.numbers[row], prompts.lengths[row] = number, len(ids)
        return prompts

    def _shortened_to_fit(self, prompt: Prompt, row: int, first: np.ndarray) -> Prompt:
        """Shorten the prompt until it fits, since the template's overhead was only estimated.

        Old turns are dropped first, by advancing `first`. After that, the remaining texts are truncated.
        """
        fraction = 1.0
        while len(prompt.encoding) + self._control_tokens > self.limits.source:
            if first[row] < self.response[row] - 1:
                first[row] += 1
            elif (fraction := fraction * _SHRINK_FACTOR) * self.limits.utterance < 1:
                raise UserError(
                    f"data.source_tokens={self.limits.source} is too small for this model's prompt. Raise it."
                )
            (prompt,) = self.template.prompts([self._messages(row, first[row], fraction)])
        return prompt

    def _messages(self, row: int, first: int, fraction: float = 1.0) -> list[Message]:
        """Return the example's messages, each truncated to this `fraction` of its tokens."""
        dialogue, language = self.examples.dialogue_of(row), self.examples.task_of(row).context
        opening, turn, starts = (
            int(self.opening[row]),
            int(self.examples.turn[row]),
            self.text[language].starts,
        )
        places = range(first - opening, turn)
        turns = [
            (role, place, starts[opening + place + 1] - starts[opening + place])
            for role, place in zip(chat_roles(dialogue, turn, places.start), places, strict=True)
        ]
        if self.pinned[row]:
            turns.insert(0, ("system", 0, self.pinned[row]))
        messages = []
        for role, place, length in turns:
            key = (language, opening + place, max(1, int(length * fraction)))
            if key not in self._contents:
                self._contents[key] = self._content(dialogue.text(language, place), *key)
            messages.append(Message(role, self._contents[key]))
        return messages

    def _content(self, text: str, language: str, number: int, length: int) -> str:
        """Truncate the text to `length` tokens, one of which is reserved for the end of the turn."""
        text, encoded = self.tokenizer.prepared(clipped(text, self.limits.utterance)), self.text[language]
        is_whole = number not in encoded.displaced and length == len(encoded.span(number, number + 1))
        return text if is_whole else self.tokenizer.start_of(text, length - 1)
