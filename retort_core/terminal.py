"""The console for notices and progress bars, and text that is safe to print."""

import re

from rich.console import Console

# There is only one, so that notices and bars do not write over each other.
notices = Console(stderr=True, markup=False, highlight=False, emoji=False)

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_SPELT_OUT = re.compile(r"\\(x[0-9a-f]{2}|u20[0-9a-f]{2})")


def visible(text: str, keeping: str = "") -> str:
    """With control characters spelt out, but for those of `keeping`, so that no terminal obeys them."""
    return _CONTROLS.sub(
        lambda own: own[0] if own[0] in keeping else own[0].encode("unicode_escape").decode(), text
    )


def before_visible(text: str) -> str:
    """What `visible` was given, unless that spelt out a character itself."""
    return _SPELT_OUT.sub(lambda own: chr(int(own[1][1:], 16)), text)
