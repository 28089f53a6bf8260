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
from datamodules.tokens.encoding import EncodedSplit, all_texts, text_bounds
from datamodules.tokens.tokenizer import DialogueTokenizer, clipped

_LEAST = Limits()
_LEAST_CAUSAL_SOURCE = 512
_MAX_UTTERANCE_TOKENS = 4096
# The source limit grows past this only to hold two utterances. Otherwise one very long chat would make every
# source as long as the model allows.
_AMPLE_SOURCE = 1024
_LIMIT_MULTIPLE = 32  # limits round up to a multiple of this, which leaves room for the other splits
_FUTURE_TAGS = 2  # the start token and the language tag around a future
# An outlier does not affect the limits. A text is an outlier if it has more than _ORDINARY_CHARACTERS, and is
# _OUTLIER_FACTOR times as long as the _NEARLY_ALL quantile.
_ORDINARY_CHARACTERS, _OUTLIER_FACTOR, _NEARLY_ALL = 4096, 4, 0.99
# Only this many of the longest texts and contexts are tokenised, which saves a pass over the corpus.
_MEASURED_TEXTS, _MEASURED_CONTEXTS = 500, 30


class MaxLengths(NamedTuple):
    """The greatest lengths in the training split, in tokens."""

    text: int = 0  # any utterance, persona or document
    response: int = 0
    source: int = 0
    frame: int = SOURCE_CONTROL_TOKENS  # the tokens that a source adds to a single utterance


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
    before the data is read, and this guarantee keeps the check valid afterwards.
    """
    shared = (positions or 4 * _MAX_UTTERANCE_TOKENS) - (0 if causal else _FUTURE_TAGS)
    source, future, frame = (
        settings.source_tokens,
        settings.future_tokens,
        max(longest.frame, SOURCE_CONTROL_TOKENS),
    )
    beside = shared - (source or shared // 2)
    utterance = settings.utterance_tokens or max(
        2,
        min(
            max(_LEAST.utterance, min(_rounded_up(longest.text), beside)),
            (source or shared // 2) - frame,
            future or _MAX_UTTERANCE_TOKENS,
        ),
    )
    future = future or max(utterance, min(_LEAST.future, shared // 2))
    if source is None:
        wanted = min(_rounded_up(longest.source), max(_AMPLE_SOURCE, 2 * utterance + frame))
        least = _LEAST_CAUSAL_SOURCE if causal else _LEAST.source
        room = shared - (max(shared // 2, utterance) if causal else future)
        source = max(utterance + frame, min(max(least, wanted), room))
    reply = max(_LEAST.reply, min(_rounded_up(longest.response), utterance))
    return Limits(utterance, source, future, max(1, min(reply, shared - source if causal else shared)))


def _rounded_up(tokens: int) -> int:
    return -(-tokens // _LIMIT_MULTIPLE) * _LIMIT_MULTIPLE


def _longest(tokenizer: DialogueTokenizer, train: Examples, settings: DataSettings) -> MaxLengths:
    bounds = text_bounds(train.dialogues)
    openings = bounds[train.dialogue]
    responses = openings + train.turn
    sizes = {
        language: np.fromiter(map(len, all_texts(train.dialogues, language)), np.int64)
        for language in settings.languages
    }

    def most_tokens(language: str, numbers: np.ndarray) -> int:
        characters = sizes[language][numbers]
        usual = np.quantile(characters, _NEARLY_ALL, method="lower")
        numbers = numbers[characters <= max(_ORDINARY_CHARACTERS, _OUTLIER_FACTOR * usual)]
        numbers = numbers[_indices_of_largest(sizes[language][numbers], _MEASURED_TEXTS)]
        texts = [
            clipped(
                train.dialogues[dialogue].text(language, number - bounds[dialogue]), _MAX_UTTERANCE_TOKENS
            )
            for number, dialogue in zip(numbers, np.searchsorted(bounds, numbers, "right") - 1, strict=True)
        ]
        return min(1 + max(map(len, tokenizer.encode(texts))), _MAX_UTTERANCE_TOKENS)

    by_task = train.rows_by_task()
    response = max(most_tokens(task.response, responses[rows]) for task, rows in by_task.items())
    text = max(response, *(most_tokens(language, np.arange(bounds[-1])) for language in sizes))
    utterance, source, frame = settings.utterance_tokens or max(2, text), 0, 0
    ample = replace(
        settings,
        utterance_tokens=utterance,
        source_tokens=2 * (utterance + _AMPLE_SOURCE + _MAX_UTTERANCE_TOKENS),
        future_tokens=utterance,
    )
    for task, rows in by_task.items():
        before = np.append(0, sizes[task.context].cumsum())
        chosen = rows[
            _indices_of_largest(before[responses[rows]] - before[openings[rows]], _MEASURED_CONTEXTS)
        ]
        queries = [
            replace(query, context=query.context[-_AMPLE_SOURCE:]) for query in queries_of(train, chosen)
        ]
        split = encode_split(examples_of(queries, task), tokenizer, ample)
        # Turns are kept or dropped by their estimated length, which may exceed their true length under a chat
        # template. The limit must cover both lengths.
        source = max(source, int(EncodedSplit.lengths(split)[:, 0].max()), int(split.lengths()[:, 0].max()))
        frame = split.source_frame + split.turn_frame
    return MaxLengths(text, response, source, frame)


def _indices_of_largest(values: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(values, kind="stable")[-count:]
