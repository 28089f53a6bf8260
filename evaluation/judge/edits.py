"""Edits to a corpus's replies, which make training data for the judge model that scores coherence.

`garbled` corrupts a reply into a negative example. `shortened` and `informal` change only its style, so it
stays a positive example. Each corruption receives the reply's `words`, and the words of a randomly chosen
`other` reply, from which it may borrow.
"""

from collections.abc import Callable
from random import Random

from retort_core.text import word_tokens

Words = list[str]

_MIN_WORDS = 4
_SENTENCE_ENDS = frozenset(".!?。")
_STOPS = (".", "。")


def _span(words: Words, rng: Random, longest: int) -> slice:
    """Pick a span of at least two words. It excludes the last token, which is usually punctuation."""
    start = rng.randrange(len(words) - 2)
    return slice(start, min(len(words) - 1, start + rng.randint(2, longest)))


def _shuffled(words: Words, _: Words, rng: Random) -> Words:
    span = _span(words, rng, 8)
    return [*words[: span.start], *rng.sample(words[span], len(words[span])), *words[span.stop :]]


def _stuttering(words: Words, _: Words, rng: Random) -> Words:
    span = _span(words, rng, 5)
    return [*words[: span.start], *words[span] * rng.randint(2, 3), *words[span.stop :]]


def _looping(words: Words, _: Words, rng: Random) -> Words:
    return _first_sentence(words) * rng.choice((2, 2, 3))


def _with_dropped_words(words: Words, _: Words, rng: Random) -> Words:
    kept = sorted(rng.sample(range(len(words) - 1), (len(words) + 1) // 2))
    return [*(words[index] for index in kept), words[-1]]


def _with_replaced_words(words: Words, other: Words, rng: Random) -> Words:
    indices = rng.sample(range(len(words) - 1), 1 + len(words) // 6)
    return [rng.choice(other) if index in indices else word for index, word in enumerate(words)]


def _derailed(words: Words, other: Words, rng: Random) -> Words:
    """Start with `words` and finish with the end of `other`, like a weak model that drifts off topic.

    The two parts are joined at a word that both replies contain, if there is one.
    """
    cuts = [(i, j) for i in range(1, len(words) - 2) for j in range(len(other) - 2) if words[i] == other[j]]
    word_cuts = [(i, j) for i, j in cuts if words[i].isalnum()]
    i, j = rng.choice(word_cuts or [(len(words) // 2, len(other) // 2)])
    return [*words[:i], *other[j:]]


_CORRUPTIONS: tuple[Callable[[Words, Words, Random], Words], ...] = (
    *(_shuffled, _stuttering, _looping, _with_dropped_words, _with_replaced_words),
    *[_derailed] * 3,
)


def _first_sentence(words: Words) -> Words:
    ends = (index for index, word in enumerate(words) if word in _SENTENCE_ENDS and index > 0)
    return words[: next(ends, len(words)) + 1]


def garbled(text: str, other: str, rng: Random) -> str | None:
    """Corrupt a text as a weak model might, or return None if the text is too short.

    `other` is a randomly chosen reply, from which some corruptions take words.
    """
    words = word_tokens(text)
    if len(words) < _MIN_WORDS:
        return None
    return " ".join(rng.choice(_CORRUPTIONS)(words, word_tokens(other) or words, rng))


def shortened(text: str) -> str:
    """Return the text's first sentence."""
    return " ".join(_first_sentence(word_tokens(text)))


def informal(text: str) -> str:
    """Remove the commas and the final full stop, as people do in a chat."""
    words = [word for word in word_tokens(text) if word != ","]
    return " ".join(words[:-1] if len(words) > 1 and words[-1] in _STOPS else words) or text
