"""Tokenizer artifacts in replies. Unknown-word tokens are real output, and the others are refused."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from retort_core.errors import UserError
from retort_core.text import UNKNOWN_WORD_SPELLINGS

_SUBWORD = r"(?<=[^\s@])@@(?= |$)|▁|(?<= )##(?=\w)|(?<!\S)Ġ(?=[a-z]{2})"
_SPECIAL = (
    r"(?i)</?s>|<(?:pad|[sbe]os|end|start|extra_id_\d+)>|\[(?:pad|cls|sep)\]|<\|(?!unk\|)\w+\|>"
    r"|(?<!\w)_+(?:eou|eot|end|start)_*(?!\w)"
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


def count_with_unknown_words(replies: Iterable[str]) -> int:
    """Count the replies that contain an unknown-word token."""
    return sum(bool(UNKNOWN_WORD_SPELLINGS.search(reply)) for reply in replies)


def unknown_words_note(counts: str) -> str:
    """Explain how unknown-word tokens were scored. `counts` is text such as "3 of 200"."""
    return (
        f"Replies that contain an unknown-word token, such as <unk>: {counts}. "
        "Each such token counts as one word that matches nothing."
    )
