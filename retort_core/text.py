"""Word tokens that depend neither on a model's tokenizer nor on spacing."""

import re
import unicodedata

_HAN = "\u3400-\u9fff"
_WORD = rf"[{_HAN}]|[^\W_{_HAN}]+"
_WORDS = re.compile(_WORD)
_WORDS_AND_MARKS = re.compile(rf"{_WORD}|\S")


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("’", "'").lower()


def word_tokens(text: str) -> list[str]:
    """Each Han character, each run of other letters and digits, and each other visible character."""
    return _WORDS_AND_MARKS.findall(_fold(text))


def letter_tokens(text: str) -> list[str]:
    """`word_tokens` without punctuation and symbols."""
    return _WORDS.findall(_fold(text))


def spelling(text: str) -> str:
    """The same for texts that differ only in spacing and letter case."""
    return " ".join(word_tokens(text))
