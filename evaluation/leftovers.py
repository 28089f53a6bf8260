"""What a tokenizer or decoder left in a file of replies. It would be scored as words."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

log = logging.getLogger(__name__)

_SUBWORD = r"@@(?= |$)|▁|(?<= )##(?=\w)|(?<!\S)Ġ(?=[a-z]{2})"
_SPECIAL = (
    r"(?i)</?s>|<(?:unk|pad|[sbe]os|end|start|extra_id_\d+)>|\[(?:unk|pad|cls|sep)\]|<\|\w+\|>"
    r"|(?<!\w)_+(?:unk|eou|eot|end|start)_*(?!\w)"
)
_COLUMN = r"^(?:[A-Z]-\d+|-?\d+(?:\.\d+)?(?:e-?\d+)?)(?=\t.| \|\|\| )"
_LEFTOVERS = {
    _SUBWORD: "a subword mark. Join the pieces first",
    _SPECIAL: "a special token. Remove it, or decode without such tokens",
    _COLUMN: "a decoder's id or score. Keep the text's column alone",
}


def warn_of_leftovers(path: Path, lines: Sequence[str]) -> None:
    for pattern, advice in _LEFTOVERS.items():
        search = re.compile(pattern).search
        if found := [(number, match[0]) for number, line in enumerate(lines, 1) if (match := search(line))]:
            (number, text), others = found[0], len(found) - 1
            where = f"line {number}" + (f" and {others:,} more" if others else "")
            log.warning("%s, %s: %s is scored as text, but looks like %s.", path, where, text, advice)
