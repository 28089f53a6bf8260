"""How scores and users' text are shown, in every format."""

import re
from collections.abc import Mapping

from rich.text import Text

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def score_text(score: float | None) -> str:
    """Two decimals in five characters; nothing for an absent score."""
    if score is None:
        return ""
    return f"{score:.1f}" if abs(score) >= 99.995 else f"{score:.2f}"


def p_value_text(p_value: float | None) -> str:
    return "" if p_value is None else f"{p_value:.3f}"


def visible(text: str) -> str:
    """The text on one line, with control characters spelt out so that a terminal does not obey them."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def plain(text: str, style: str = "") -> Text:
    """Text in which rich reads no markup and no emoji codes."""
    return Text(visible(text), style=style)


def subset_title(subset: str, sizes: Mapping[str, int]) -> str:
    """Where a subset is missing, the title of `all` says so."""
    size = f"{sizes[subset]:,} examples"
    if subset == "all" and "leaked" not in sizes:
        return f"all = clean: {size}, none leaked"
    if subset == "all" and "clean" not in sizes:
        return f"all = leaked: {size}, none clean"
    return f"{subset}: {size}"


def spaced_positions(length: int, count: int) -> list[int]:
    """At most `count` evenly spaced positions in a list."""
    count = min(count, length)
    return [(2 * index + 1) * length // (2 * count) for index in range(count)]
