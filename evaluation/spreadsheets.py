"""CSV whose text cells a spreadsheet neither computes nor converts."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from retort_core.terminal import visible

# The start of a formula, or a whole cell that would become a number, a date or a time.
_NOT_TEXT = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]|[\s$€£(]*\d[\d\s.,:/%)eE+\-]*$")


def text_cell(text: str) -> str:
    return "'" * bool(_NOT_TEXT.match(text)) + visible(text, keeping="\n\t")


def csv_text(rows: Iterable[Sequence[str | float | None]]) -> str:
    """Strings are quoted and kept as text, numbers stay numbers and None is an empty cell."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([text_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return output.getvalue()
