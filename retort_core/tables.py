"""CSV and TSV files as spreadsheets and scripts save them."""

import csv
import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from retort_core.errors import UserError, suggestion
from retort_core.lines import read_lines

log = logging.getLogger(__name__)

HEADER_SEARCH_LINES = 50
_DELIMITERS = "\x1f,;\t"  # no file holds the first, so under a lone name a comma is text
_PLAIN_NAME = re.compile(r"([\w/#-]+([ .:][\w/#-]+){0,3})?")
_QUOTED = re.compile('"((?:[^"]|"")*)"')


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # where the row starts in its file, counted from 1
    cells: dict[str, str]  # stripped
    section: int = 0  # how often the header has been repeated above, as in files joined end to end


@dataclass(frozen=True)
class Header:
    start: int
    delimiter: str
    names: tuple[str, ...]  # as written

    @property
    def has_plain_names(self) -> bool:
        """As opposed to a row of sentences."""
        return all(len(name) <= 30 and _PLAIN_NAME.fullmatch(name) for name in self.names)

    def column(self, wanted: str) -> str | None:
        return next((name for name in self.names if fold_name(name) == fold_name(wanted)), None)

    def refuse_twins(self, columns: Collection[str], name: str) -> None:
        folded = [fold_name(own) for own in self.names]
        if twin := next((column for column in columns if folded.count(fold_name(column)) > 1), None):
            raise UserError(f"{name}, line {self.start + 1}: more than one column is named {twin}.")


def read_table(path: Path, columns: Sequence[str]) -> list[Row]:
    """The non-empty rows below the first line that names all of `columns`, keyed by the names given here."""
    return list(parse_table(read_lines(path), str(path), columns))


def parse_table(lines: Sequence[str], name: str, columns: Sequence[str]) -> Iterator[Row]:
    header = find_header(lines, columns, lambda own: all(map(own.column, columns)))
    if header is None:
        raise UserError(f"{name} has no header. It needs the columns {' and '.join(columns)}.")
    written = {column: header.column(column) or "" for column in columns}
    if missing := [column for column in columns if not written[column]]:
        names = list(filter(None, header.names))
        raise UserError(
            f"{name} needs a header with the columns {' and '.join(columns)}. "
            f"Line {header.start + 1} has: {', '.join(names)[:200]}.{suggestion(missing[0], names)}"
        )
    header.refuse_twins(columns, name)
    for row in rows_below(header, lines, name):
        yield Row(row.line, {column: row.cells[own] for column, own in written.items()})


@lru_cache(maxsize=1024)
def fold_name(column: str) -> str:
    """Makes `Dialogue ID`, `dialogue-id` and `dialogue_id` the same name."""
    return re.sub(r"[\s_-]+", "", column).casefold()


def find_header(
    lines: Sequence[str], wanted: Collection[str], fits: Callable[[Header], bool]
) -> Header | None:
    """The first line that `fits`, or else the one with most of the `wanted` names. Titles may precede it."""
    folded = {fold_name(column) for column in wanted}
    likeliest, likeness = None, (0, False, 0)
    for start in range(min(len(lines), HEADER_SEARCH_LINES)):
        readings = [Header(start, own, _first_record(lines, start, own)) for own in _DELIMITERS]
        for header in sorted(readings, key=lambda reading: -len(reading.names)):
            if fits(header):
                return header
            named = [fold_name(name) for name in header.names if name]
            own = (len(folded.intersection(named)), header.has_plain_names, min(2, len(named)))
            if named and own > likeness:
                likeliest, likeness = header, own
    return likeliest


def rows_below(header: Header, lines: Sequence[str], name: str) -> Iterator[Row]:
    """The rows that hold anything, with a cell for each named column."""
    width, folded = len(header.names), [fold_name(own) for own in header.names]
    unnamed = [position for position, own in enumerate(header.names) if not own]
    section = -1
    for line, cells in _records(lines, name, header):
        if not any(cells):
            continue
        if (
            cells[0].casefold()[:1] == header.names[0].casefold()[:1]
            and list(map(fold_name, cells)) == folded
        ):
            section += 1
            continue
        if any(cells[width:]):
            raise UserError(
                f"{name}, line {line}: {len(cells)} cells under a header of {width}. "
                f"Put double quotes around text that holds {header.delimiter!r}."
            )
        cells += [""] * (width - len(cells))
        if unnamed and any(letter.isalpha() for position in unnamed for letter in cells[position]):
            log.warning(
                "%s, line %d: text in a column with no name is not read, here or below. "
                "Put double quotes around text that holds %r.",
                *(name, line, header.delimiter),
            )
            unnamed = []
        named = dict(zip(header.names, cells, strict=False))
        named.pop("", None)
        yield Row(line, named, section)


def _first_record(lines: Sequence[str], start: int, delimiter: str) -> tuple[str, ...]:
    try:
        cells = next(csv.reader(_with_ends(lines, start), delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a title with a stray quote
        return ()
    return tuple(cell.strip() for cell in cells)


def _with_ends(lines: Sequence[str], start: int) -> Iterator[str]:
    for index in range(start, len(lines)):
        trimmed = lines[index].rstrip(" ")
        yield (trimmed if trimmed.endswith('"') else lines[index]) + "\n"


def _records(lines: Sequence[str], name: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    """From the header on, with the line that each starts on."""
    body = lines[header.start :]
    # Scripts write TSV with no quoting, so where each line is a whole row, a lone quote is only text.
    if header.delimiter == "\t" and all(_is_whole_row(line, header) for line in body if line.strip()):
        for line, text in enumerate(body, header.start + 1):
            yield line, [_unquoted(cell.strip()) for cell in text.split("\t")]
        return
    reader = csv.reader(_with_ends(body, 0), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    done = 0
    try:
        for cells in reader:
            if reader.line_num > done + 1:
                _warn_of_swallowed_rows(body[done : reader.line_num], name, header.start + done + 1, header)
            yield header.start + done + 1, [cell.strip() for cell in cells]
            done = reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{name}, line {header.start + done + 1}: cannot read this row ({error}). A cell that starts "
            'with a double quote must end with one, and have each quote inside it written twice ("").'
        ) from error


def _is_whole_row(line: str, header: Header) -> bool:
    return line.count(header.delimiter) == len(header.names) - 1


def _unquoted(cell: str) -> str:
    quoted = cell.startswith('"') and _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"').strip() if quoted else cell


def _warn_of_swallowed_rows(spanned: Sequence[str], name: str, line: int, header: Header) -> None:
    # Prose has a comma on most lines, so rows of two columns show only by their first cells.
    rows = [text for text in spanned if _is_whole_row(text, header)]
    keyed = [text for text in rows if " " not in text.partition(header.delimiter)[0]]
    if len(header.names) > 1 and 2 * len(keyed) > len(spanned):
        log.warning(
            "%s, line %d: a double quote opens a cell that runs on to line %d, over what look like rows. "
            "If they are, remove that quote.",
            *(name, line, line + len(spanned) - 1),
        )
