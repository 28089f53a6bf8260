"""The console for status messages and progress bars, and escaping of text so that it is safe to print."""

import re

from rich.console import Console

# Status messages and progress bars share this console, so that they do not overwrite each other.
notices = Console(stderr=True, markup=False, highlight=False, emoji=False)

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_ESCAPES = re.compile(r"\\(x[0-9a-f]{2}|u20[0-9a-f]{2})")


def visible(text: str, keeping: str = "") -> str:
    """Escape control characters, except those in `keeping`, so that a terminal does not act on them."""
    return _CONTROLS.sub(
        lambda match: match[0] if match[0] in keeping else match[0].encode("unicode_escape").decode(), text
    )


def unescape_controls(text: str) -> str:
    """Undo `visible`. Escapes that were already in the original text are decoded too."""
    return _ESCAPES.sub(lambda match: chr(int(match[1][1:], 16)), text)
