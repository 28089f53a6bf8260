"""Changes to a true reply: those that spoil it, and those that must not count against it."""

from collections.abc import Callable
from random import Random

from retort_core.text import word_tokens

Words = list[str]

_FEWEST_WORDS = 4
_SENTENCE_ENDS = frozenset(".!?。")
_STOPS = (".", "。")


def _span(words: Words, chance: Random, longest: int) -> slice:
    """Of at least two words, and never of the last, which is mostly a stop."""
    start = chance.randrange(len(words) - 2)
    return slice(start, min(len(words) - 1, start + chance.randint(2, longest)))


def _shuffled(words: Words, _: Words, chance: Random) -> Words:
    span = _span(words, chance, 8)
    return [*words[: span.start], *chance.sample(words[span], len(words[span])), *words[span.stop :]]


def _stuttering(words: Words, _: Words, chance: Random) -> Words:
    span = _span(words, chance, 5)
    return [*words[: span.start], *words[span] * chance.randint(2, 3), *words[span.stop :]]


def _looping(words: Words, _: Words, chance: Random) -> Words:
    return _first_sentence(words) * chance.choice((2, 2, 3))


def _gappy(words: Words, _: Words, chance: Random) -> Words:
    kept = sorted(chance.sample(range(len(words) - 1), (len(words) + 1) // 2))
    return [*(words[place] for place in kept), words[-1]]


def _misworded(words: Words, other: Words, chance: Random) -> Words:
    places = chance.sample(range(len(words) - 1), 1 + len(words) // 6)
    return [chance.choice(other) if place in places else word for place, word in enumerate(words)]


def _derailed(words: Words, other: Words, chance: Random) -> Words:
    """It goes on as the other reply does, from a shared word if there is one, as a weak model's sample."""
    joints = [(i, j) for i in range(1, len(words) - 2) for j in range(len(other) - 2) if words[i] == other[j]]
    i, j = chance.choice(
        [own for own in joints if words[own[0]].isalnum()] or [(len(words) // 2, len(other) // 2)]
    )
    return [*words[:i], *other[j:]]


_FAULTS: tuple[Callable[[Words, Words, Random], Words], ...] = (
    *(_shuffled, _stuttering, _looping, _gappy, _misworded),
    *[_derailed] * 3,
)


def _first_sentence(words: Words) -> Words:
    ends = (place for place, word in enumerate(words) if word in _SENTENCE_ENDS and place > 0)
    return words[: next(ends, len(words)) + 1]


def garbled(text: str, other: str, chance: Random) -> str | None:
    """As a weak model writes, partly in the `other` reply's words. None if the text is too short."""
    words = word_tokens(text)
    if len(words) < _FEWEST_WORDS:
        return None
    return " ".join(chance.choice(_FAULTS)(words, word_tokens(other) or words, chance))


def shortened(text: str) -> str:
    return " ".join(_first_sentence(word_tokens(text)))


def casual(text: str) -> str:
    """As people type in a chat: with no commas, and no full stop at the end."""
    words = [word for word in word_tokens(text) if word != ","]
    return " ".join(words[:-1] if len(words) > 1 and words[-1] in _STOPS else words) or text
