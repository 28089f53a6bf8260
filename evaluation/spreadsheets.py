"""CSV output that keeps a spreadsheet from reading text as a formula, a number or a date."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from retort_core.terminal import visible

# The start of a formula, or a whole cell that would become a number, a date or a time.
_NOT_TEXT = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]|[\s$€£(]*\d[\d\s.,:/%)eE+\-]*$")


def text_cell(text: str) -> str:
    """Escape control characters, and add the apostrophe that marks a cell as text where it is needed."""
    prefix = "'" if _NOT_TEXT.match(text) else ""
    return prefix + visible(text, keeping="\n\t")


def csv_text(rows: Iterable[Sequence[str | float | None]]) -> str:
    """Format rows as CSV. Strings are quoted, numbers are not, and None becomes an empty cell."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([text_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return output.getvalue()
