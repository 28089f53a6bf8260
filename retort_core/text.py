"""Word tokenisation for any script, independent of spacing and of any model's tokenizer."""

import re
import unicodedata

import regex

HAN = r"\p{Han}"
KANA = r"\p{Hiragana}\p{Katakana}ー"
SOUTHEAST_ASIAN = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"

_UNSPACED = rf"[[{HAN}{KANA}{SOUTHEAST_ASIAN}]&&[\p{{L}}\p{{N}}]]"
_LETTER = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}]"
# U+200C and U+200D are the zero-width non-joiner and joiner, which occur inside words.
_WORD = rf"{_UNSPACED}\p{{M}}*|{_LETTER}[{_LETTER}\p{{M}}\u200c\u200d]*"
_EMOJI = r"(?=[\p{Extended_Pictographic}\p{Regional_Indicator}])\X"
_WORDS = regex.compile(f"{_WORD}|{_EMOJI}", regex.V1)
_WORDS_AND_SYMBOLS = regex.compile(rf"{_WORD}|{_EMOJI}|[^\s\x1c-\x1f]", regex.V1)
# Equivalents for ASCII text, which are several times as fast.
_ASCII_WORDS_AND_SYMBOLS = re.compile(r"[a-z0-9]+|\S")
_ASCII_SYMBOLS_AS_SPACES = bytes(code if chr(code).isalnum() else ord(" ") for code in range(256))
CONTRACTED_ENDINGS = ("s", "t", "m", "d", "ll", "re", "ve", "clock", "am")
NEEDLESS_SPACES = (*(f" {mark}" for mark in ".,!?;:%)"), "( ", "$ ")
SPACED_APOSTROPHE = re.compile(rf"(?i)(?<=\w) ?['’] ?(?=(?:{'|'.join(CONTRACTED_ENDINGS)})\b)")
UNKNOWN_WORD = "<unk>"
UNKNOWN_WORD_SPELLINGS = re.compile(r"<unk>|<\|unk\|>|\[unk\]|(?<!\w)_+unk_*(?!\w)", re.ASCII | re.IGNORECASE)
NEEDLESS_SPACE = re.compile(r" (?=[.,!?;:%)])|(?<=[($]) ")

_LANGUAGE_OF_SCRIPT = {
    "zh": HAN,
    "ja": KANA,
    "th": r"\p{Thai}",
    "lo": r"\p{Lao}",
    "km": r"\p{Khmer}",
    "my": r"\p{Myanmar}",
}
UNSPACED_LANGUAGES = tuple(_LANGUAGE_OF_SCRIPT)


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("’", "'").lower()


def word_tokens(text: str) -> list[str]:
    """Split text into lower-cased words, and a token for each other visible character.

    A word is a run of letters, digits and combining marks. In a script that is written without spaces, each
    letter is a token, with its combining marks. An unknown-word token, such as `_UNK` or `[UNK]`, becomes
    the single token `UNKNOWN_WORD`.
    """
    text = _fold(text)
    find_tokens = (_ASCII_WORDS_AND_SYMBOLS if text.isascii() else _WORDS_AND_SYMBOLS).findall
    if "unk" not in text:  # a shortcut, much quicker than searching with UNKNOWN_WORD_SPELLINGS
        return find_tokens(text)
    first, *rest = map(find_tokens, UNKNOWN_WORD_SPELLINGS.split(text))
    return first + [token for tokens in rest for token in (UNKNOWN_WORD, *tokens)]


def letter_tokens(text: str) -> list[str]:
    """Return the word tokens without punctuation, and without symbols other than emoji."""
    text = _fold(text)
    return (
        text.encode().translate(_ASCII_SYMBOLS_AS_SPACES).decode().split()
        if text.isascii()
        else _WORDS.findall(text)
    )


def spelling(text: str) -> str:
    """Normalise a text, so that texts that differ only in spacing and letter case are equal."""
    return " ".join(word_tokens(text))


def closed_up(text: str) -> str:
    """Detokenise text such as "I ’ m fine , thanks .", without changing its `word_tokens`."""
    return NEEDLESS_SPACE.sub("", SPACED_APOSTROPHE.sub("'", text))


def unspaced_language(text: str) -> str | None:
    """Return the text's language code if most of its words are in scripts without spaces, or else None."""
    if text.isascii():
        return None
    words = [word for word in letter_tokens(text) if word[0].isalpha()]
    initials = "".join(word[0] for word in words)
    counts = {
        name: len(regex.findall(f"[{script}]", initials)) for name, script in _LANGUAGE_OF_SCRIPT.items()
    }
    if 2 * sum(counts.values()) <= len(words):
        return None
    counts["ja"] *= 10  # favour kana, because the Han characters in Japanese text count as Chinese
    return max(counts, key=counts.__getitem__)
