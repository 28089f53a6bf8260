"""What a judge sees of a text."""

import regex

from retort_core.text import HAN, KANA, SOUTHEAST_ASIAN, spelling

_UNSPACED = rf"[{HAN}{KANA}{SOUTHEAST_ASIAN}]"
_NEEDLESS_SPACE = regex.compile(rf"(?<={_UNSPACED}\p{{M}}*) | (?={_UNSPACED}|[.,!?;:]|n't\b)")


def evened(text: str) -> str:
    """One spelling for all habits of spacing and case, which must not tell a system from the references."""
    return _NEEDLESS_SPACE.sub("", spelling(text).replace(" ' ", "'"))
