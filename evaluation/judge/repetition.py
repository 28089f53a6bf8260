"""How much of a reply has been said already. A fluent model says far more of it again than people do."""

from collections.abc import Sequence
from itertools import pairwise

from evaluation.judge.spelling import evened
from retort_core.text import word_tokens


def _words(text: str) -> list[str]:
    return [word for word in word_tokens(evened(text)) if word.isalnum()]


def repetition(context: Sequence[str], reply: str) -> float:
    """The share of the reply's words that end a pair of words from the context, or from earlier in itself."""
    said = {pair for text in context for pair in pairwise(_words(text))}
    pairs = list(pairwise(_words(reply)))
    return (len(pairs) - len(set(pairs) - said)) / (len(pairs) + 1)
