"""Text normalisation for the coherence judge, and a measure of how much a reply repeats."""

from collections.abc import Sequence
from itertools import pairwise

import regex

from retort_core.text import HAN, KANA, SOUTHEAST_ASIAN, spelling, word_tokens

_UNSPACED = rf"[{HAN}{KANA}{SOUTHEAST_ASIAN}]"
_NEEDLESS_SPACE = regex.compile(rf"(?<={_UNSPACED}\p{{M}}*) | (?={_UNSPACED}|[.,!?;:]|n't\b)")


def normalised_text(text: str) -> str:
    """Normalise spacing and case, so that they do not show a judge whether a person or a model replied."""
    return _NEEDLESS_SPACE.sub("", spelling(text).replace(" ' ", "'"))


def _words(text: str) -> list[str]:
    return [word for word in word_tokens(normalised_text(text)) if word.isalnum()]


def repetition(context: Sequence[str], reply: str) -> float:
    """Return the number of repeated bigrams in the reply, as a share of the reply's words.

    A bigram is repeated if it occurs in the context or earlier in the reply. The judge penalises this share,
    because even a fluent model repeats far more than people do.
    """
    context_bigrams = {pair for text in context for pair in pairwise(_words(text))}
    pairs = list(pairwise(_words(reply)))
    return (len(pairs) - len(set(pairs) - context_bigrams)) / (len(pairs) + 1)
