"""Reader for CSV and TSV files, as spreadsheets and scripts save them."""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from retort_core.errors import UserError, suggestion
from retort_core.lines import MAX_UNPACKED_BYTES, read_lines

HEADER_SEARCH_LINES = 50
# The delimiters to try. No file contains the first, so it reads each line as a single cell. That suits a
# one-column table whose text has commas.
_DELIMITERS = "\x1f,;\t"
_PLAIN_NAME = re.compile(r"([\w/#-]+([ .:][\w/#-]+){0,3})?")
_CODE_FENCE = "```"  # may surround a table that was copied from a web page
_QUOTED = re.compile('"((?:[^"]|"")*+)"')
_QUOTED_CELLS = re.compile(f"{_QUOTED.pattern}(?:[,;]{_QUOTED.pattern})+")

csv.field_size_limit(MAX_UNPACKED_BYTES - 1)  # a cell may be as long as a JSON string


class Row(NamedTuple):
    line: int  # where the row starts in its file, counted from 1
    cells: dict[str, str]  # without surrounding white space
    section: int = 0  # the number of repeated headers above this row, as in concatenated files


@dataclass(frozen=True)
class Header:
    start: int  # the index of the header's line, from 0
    delimiter: str
    names: tuple[str, ...]  # as the file spells them

    @property
    def has_plain_names(self) -> bool:
        """Whether the cells look like column names, and not like sentences."""
        return all(len(name) <= 30 and _PLAIN_NAME.fullmatch(name) for name in self.names)

    def column(self, wanted: str) -> str | None:
        """Return the file's spelling of the column `wanted`, or None if the header lacks it."""
        return next((name for name in self.names if fold_name(name) == fold_name(wanted)), None)

    def refuse_duplicate_columns(self, columns: Collection[str], name: str) -> None:
        """Raise UserError if any of `columns` occurs twice in the header. `name` is the file's name."""
        folded = list(map(fold_name, self.names))
        if duplicate := next((column for column in columns if folded.count(fold_name(column)) > 1), None):
            raise UserError(f"{name}, line {self.start + 1}: more than one column is named {duplicate}.")


def read_table(path: Path, columns: Sequence[str]) -> list[Row]:
    """Return the non-empty rows below the first line that has all of `columns`, keyed by those names."""
    lines, name = read_lines(path), str(path)
    header = find_header(lines, columns, lambda candidate: all(map(candidate.column, columns)))
    if header is None:
        raise UserError(f"{name} has no header. It needs the columns {' and '.join(columns)}.")
    spelling = {column: header.column(column) or "" for column in columns}
    if missing := [column for column in columns if not spelling[column]]:
        names = list(filter(None, header.names))
        raise UserError(
            f"{name} needs a header with the columns {' and '.join(columns)}. "
            f"Line {header.start + 1} has: {', '.join(names)[:200]}.{suggestion(missing[0], names)}"
        )
    header.refuse_duplicate_columns(columns, name)
    rows = rows_below(header, lines, name, has_remarks=True)
    return [Row(line, {column: cells[spelling[column]] for column in columns}) for line, cells, _ in rows]


def cells_of(line: str) -> list[str]:
    """Split a line into its tab-separated or quoted cells. Any other line is one cell."""
    if "\t" in line:
        return list(map(unquoted, line.split("\t")))
    if _QUOTED_CELLS.fullmatch(line):
        return [unquoted(cell[0]) for cell in _QUOTED.finditer(line)]
    return [line]


@lru_cache(maxsize=1024)
def fold_name(column: str) -> str:
    """Normalise a name, so that `Dialogue ID`, `dialogue-id` and `dialogue_id` are equal."""
    return re.sub(r"[\s_-]+", "", column).casefold()


def find_header(
    lines: Sequence[str], wanted: Collection[str], fits: Callable[[Header], bool]
) -> Header | None:
    """Return the first header that `fits` accepts, or else the one with the most `wanted` names.

    The header may follow title lines.
    """
    folded = {fold_name(column) for column in wanted}
    best, best_rank = None, (0, False, 0)
    for start in range(min(len(lines), HEADER_SEARCH_LINES)):
        candidates = [
            Header(start, delimiter, _first_record(lines, start, delimiter)) for delimiter in _DELIMITERS
        ]
        for header in sorted(candidates, key=lambda candidate: -len(candidate.names)):
            if fits(header):
                return header
            named = [fold_name(name) for name in header.names if name]
            rank = (len(folded.intersection(named)), header.has_plain_names, min(2, len(named)))
            if named and rank > best_rank:
                best, best_rank = header, rank
    return best


def rows_below(
    header: Header,
    lines: Sequence[str],
    name: str,
    quotes: bool | None = None,
    hint: str = "",
    has_remarks: bool = False,
) -> Iterator[Row]:
    """Yield the non-empty rows, with a cell for each named column.

    Args:
        header: The result of `find_header`.
        lines: All of the file's lines.
        name: The file's name, for error messages.
        quotes: If True, CSV quoting applies. If False, a double quote is ordinary text. If None, a likely
            quoting mistake raises UserError.
        hint: Added to the message about a likely quoting mistake.
        has_remarks: Whether unnamed columns may hold notes. If not, text there counts as a quoting mistake.
    """
    width, folded = len(header.names), list(map(fold_name, header.names))
    # An unnamed first column is a row index, so its content is not a quoting mistake.
    first_named = next(position for position, column in enumerate(header.names) if column)
    unnamed = [at for at in range(first_named, width) if not (header.names[at] or has_remarks)]
    header_is_spaced = f"{header.delimiter} " in lines[header.start]
    advice = f"Put double quotes around text that holds {header.delimiter!r}"
    # Normalising every row to find repeated headers would be slow, so the first letter is compared first.
    section, initial = -1, header.names[0][:1].casefold()
    for line, cells in _records(lines, name, header, quotes):
        if not any(cells) or cells == [_CODE_FENCE]:
            continue
        if cells[0][:1].casefold() == initial and list(map(fold_name, cells)) == folded:
            section += 1
            continue
        if any(cells[width:]):
            raise UserError(
                f"{name}, line {line}: this row has {len(cells)} cells, but the header has {width}. {advice}."
            )
        cells += [""] * (width - len(cells))
        if quotes is None and unnamed and any(cells[position] for position in unnamed):
            fault = f"there is text in a column with no name. {advice}, or name the column.{hint}"
            raise UserError(f"{name}, line {line}: {fault}")
        for position, cell in enumerate(cells) if quotes is None and "\n" in "".join(cells) else ():
            if "\n" in cell and _holds_rows(cell, position, header, header_is_spaced):
                raise UserError(
                    f"{name}, line {line}: a double quote opens a cell that runs on to line "
                    f"{line + cell.count(chr(10))}, and seems to include other rows. Remove that "
                    f"quote.{hint}"
                )
        named = dict(zip(header.names, cells, strict=False))
        named.pop("", None)
        yield Row(line, named, section)


def _first_record(lines: Sequence[str], start: int, delimiter: str) -> tuple[str, ...]:
    try:
        cells = next(csv.reader(_with_newlines(lines, start), delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a title with a stray quote
        return ()
    return tuple(cell.strip() for cell in cells)


def _with_newlines(lines: Sequence[str], start: int) -> Iterator[str]:
    for index in range(start, len(lines)):
        trimmed = lines[index].rstrip(" ")
        yield (trimmed if trimmed.endswith('"') else lines[index]) + "\n"


def _records(
    lines: Sequence[str], name: str, header: Header, quotes: bool | None
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and its cells, starting with the header."""
    if quotes is None and header.delimiter == "\t":
        # Scripts often write TSV without quoting. If every line is a complete row, a lone quote is ordinary
        # text.
        tabs = len(header.names) - 1
        quotes = any(line.count("\t") != tabs for line in lines[header.start :] if line.strip())
    reader = csv.reader(
        _with_newlines(lines, header.start),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    line = header.start + 1
    try:
        for cells in reader:
            yield line, list(map(unquoted if quotes is False else str.strip, cells))
            line = header.start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: cannot read this row ({error}). A cell that starts with a double quote "
            'must end with one, and have each quote inside it written twice ("").'
        ) from error


def unquoted(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell := cell.strip())
    return quoted[1].replace('""', '"').strip() if quoted else cell


def _holds_rows(cell: str, position: int, header: Header, header_is_spaced: bool) -> bool:
    """Return whether a cell looks like several rows that an unclosed quote has joined."""
    width, delimiter = len(header.names), header.delimiter
    is_prose = f"{delimiter} " in cell and not (header_is_spaced and width > 2)
    counts = [line.count(delimiter) for line in cell.split("\n") if line.strip()]
    expected = [width - 1 - position, *[width - 1] * (len(counts) - 2), position]
    return width > 1 and not is_prose and counts == expected
