"""What a tokenizer or decoder left in a file of replies. It would be scored as words."""

import re
from collections.abc import Sequence
from pathlib import Path

from retort_core.errors import UserError

_SUBWORD = r"(?<=[^\s@])@@(?= |$)|▁|(?<= )##(?=\w)|(?<!\S)Ġ(?=[a-z]{2})"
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


def refuse_leftovers(path: Path, texts: Sequence[str], unit: str = "reply") -> None:
    """`unit` is what the message counts the texts as."""
    for pattern, advice in _LEFTOVERS.items():
        search = re.compile(pattern).search
        if found := [(number, match[0]) for number, text in enumerate(texts, 1) if (match := search(text))]:
            (number, mark), others = found[0], len(found) - 1
            where = f"{unit} {number}" + (f" and {others:,} more" if others else "")
            raise UserError(
                f"{path}, {where}: {mark} would be scored as text, but looks like {advice}. "
                "--keep-marks scores it as it is."
            )
