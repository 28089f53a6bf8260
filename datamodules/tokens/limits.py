"""Length limits that are derived from the training split and the model's maximum length.

The source is the model's input. The future is the response and the utterances after it, which some training
methods read too.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.examples import Examples
from datamodules.queries import examples_of, queries_of
from datamodules.settings import SOURCE_CONTROL_TOKENS, DataSettings, Limits
from datamodules.tokens.causal_encoding import encode_split
from datamodules.tokens.encoding import EncodedSplit
from datamodules.tokens.tokenizer import DialogueTokenizer, clipped
from datamodules.tokens.utterances import all_texts, text_bounds

_MINIMUMS = Limits()
_MIN_CAUSAL_SOURCE = 512
_MAX_UTTERANCE_TOKENS = 4096
# The source limit exceeds this many tokens only if two utterances need more. Without this cap, one very long
# chat would raise the limit to the model's maximum length.
_SOURCE_CAP = 1024
_LIMIT_MULTIPLE = 32  # limits round up to a multiple of this, as slack for longer held-out texts
_FUTURE_TAGS = 2  # the start token and the language tag around a future
# Outliers do not affect the limits. A text is an outlier if its length in characters exceeds both
# _OUTLIER_CHARACTERS and _OUTLIER_FACTOR times the _OUTLIER_QUANTILE of all lengths.
_OUTLIER_CHARACTERS, _OUTLIER_FACTOR, _OUTLIER_QUANTILE = 4096, 4, 0.99
# Only this many of the longest texts and contexts are tokenised, which saves a pass over the corpus.
_MEASURED_TEXTS, _MEASURED_CONTEXTS = 500, 30


class MaxLengths(NamedTuple):
    """The greatest lengths in the training split, in tokens."""

    text: int = 0  # any utterance, persona or document
    response: int = 0
    source: int = 0
    overhead: int = SOURCE_CONTROL_TOKENS  # the extra tokens, such as labels, in a one-utterance source


def fit_limits(tokenizer: DialogueTokenizer, train: Examples, settings: DataSettings) -> DialogueTokenizer:
    """Return the tokenizer with length limits that truncate the training split as little as possible."""
    layout, longest = tokenizer.layout, _longest(tokenizer, train, settings)
    return tokenizer.with_layout(limits=limits_for(settings, layout.positions, layout.causal, longest))


def limits_for(
    settings: DataSettings,
    positions: int | None,
    causal: bool,
    longest: MaxLengths = MaxLengths(),  # noqa: B008 (a tuple)
) -> Limits:
    """Return limits under which a source and one utterance (the reply or the future) fit in `positions`.

    `positions` is the model's maximum length. A training method checks its lengths against that maximum
    before the data is read, so the limits must still fit once `longest` has been measured.
    """
    budget = (positions or 4 * _MAX_UTTERANCE_TOKENS) - (0 if causal else _FUTURE_TAGS)
    source, future, overhead = (
        settings.source_tokens,
        settings.future_tokens,
        max(longest.overhead, SOURCE_CONTROL_TOKENS),
    )
    left_by_source = budget - (source or budget // 2)
    utterance = settings.utterance_tokens or max(
        2,
        min(
            max(_MINIMUMS.utterance, min(_rounded_up(longest.text), left_by_source)),
            (source or budget // 2) - overhead,
            future or _MAX_UTTERANCE_TOKENS,
        ),
    )
    future = future or max(utterance, min(_MINIMUMS.future, budget // 2))
    if source is None:
        wanted = min(_rounded_up(longest.source), max(_SOURCE_CAP, 2 * utterance + overhead))
        least = _MIN_CAUSAL_SOURCE if causal else _MINIMUMS.source
        room = budget - (max(budget // 2, utterance) if causal else future)
        source = max(utterance + overhead, min(max(least, wanted), room))
    reply = max(_MINIMUMS.reply, min(_rounded_up(longest.response), utterance))
    return Limits(utterance, source, future, max(1, min(reply, budget - source if causal else budget)))


def _rounded_up(tokens: int) -> int:
    return -(-tokens // _LIMIT_MULTIPLE) * _LIMIT_MULTIPLE


def _longest(tokenizer: DialogueTokenizer, train: Examples, settings: DataSettings) -> MaxLengths:
    bounds = text_bounds(train.dialogues)
    dialogue_starts = bounds[train.dialogue]
    responses = dialogue_starts + train.turn
    sizes = {
        language: np.fromiter(map(len, all_texts(train.dialogues, language)), np.int64)
        for language in settings.languages
    }

    def max_tokens(language: str, numbers: np.ndarray) -> int:
        characters = sizes[language][numbers]
        quantile = np.quantile(characters, _OUTLIER_QUANTILE, method="lower")
        numbers = numbers[characters <= max(_OUTLIER_CHARACTERS, _OUTLIER_FACTOR * quantile)]
        numbers = numbers[_indices_of_largest(sizes[language][numbers], _MEASURED_TEXTS)]
        texts = [
            clipped(
                train.dialogues[dialogue].text(language, number - bounds[dialogue]), _MAX_UTTERANCE_TOKENS
            )
            for number, dialogue in zip(numbers, np.searchsorted(bounds, numbers, "right") - 1, strict=True)
        ]
        return min(1 + max(map(len, tokenizer.encode(texts))), _MAX_UTTERANCE_TOKENS)

    by_task = train.rows_by_task()
    response = max(max_tokens(task.response, responses[rows]) for task, rows in by_task.items())
    text = max(response, *(max_tokens(language, np.arange(bounds[-1])) for language in sizes))
    utterance, source, overhead = settings.utterance_tokens or max(2, text), 0, 0
    loose_settings = replace(
        settings,
        utterance_tokens=utterance,
        source_tokens=2 * (utterance + _SOURCE_CAP + _MAX_UTTERANCE_TOKENS),
        future_tokens=utterance,
    )
    for task, rows in by_task.items():
        offsets = np.append(0, sizes[task.context].cumsum())
        chosen = rows[
            _indices_of_largest(offsets[responses[rows]] - offsets[dialogue_starts[rows]], _MEASURED_CONTEXTS)
        ]
        queries = [
            replace(query, context=query.context[-_SOURCE_CAP:]) for query in queries_of(train, chosen)
        ]
        split = encode_split(examples_of(queries, task), tokenizer, loose_settings)
        # Turns are kept or dropped by their estimated length, which may exceed their true length under a chat
        # template. The limit must cover both lengths.
        source = max(source, int(EncodedSplit.lengths(split)[:, 0].max()), int(split.lengths()[:, 0].max()))
        overhead = split.source_overhead + split.turn_overhead
    return MaxLengths(text, response, source, overhead)


def _indices_of_largest(values: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(values, kind="stable")[-count:]
