"""CSV and TSV files as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from retort_core.errors import UserError, suggestion
from retort_core.lines import read_lines

HEADER_SEARCH_LINES = 50
_DELIMITERS = ",;\t"


class MissingColumns(UserError):
    """No line near the top of a table names the columns asked for."""


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # where the row starts in its file, counted from 1
    cells: dict[str, str]  # stripped; an optional column that the file lacks has no entry


@dataclass(frozen=True)
class Header:
    start: int
    delimiter: str
    names: list[str]


def read_table(path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> list[Row]:
    """The non-empty rows below the first line that names all of `columns`, keyed by the names given here."""
    return list(parse_table(read_lines(path), str(path), [columns], optional))


def parse_table(
    lines: Sequence[str], name: str, layouts: Sequence[Sequence[str]], optional: Sequence[str] = ()
) -> Iterator[Row]:
    """`read_table` for lines already read, with the first of several sets of columns that the header has."""
    header, columns = find_header(lines, name, layouts)
    positions = {}
    for column in (*columns, *optional):
        if header.names.count(fold_name(column)) > 1:
            raise UserError(f"{name}, line {header.start + 1}: more than one column is named {column}.")
        if fold_name(column) in header.names:
            positions[column] = header.names.index(fold_name(column))

    width = len(header.names)
    for line, cells in _records(lines, name, header):
        if not any(cells) or _repeats(header, cells):
            continue
        if any(cells[width:]):
            raise UserError(
                f"{name}, line {line}: {len(cells)} cells under a header of {width}. "
                f"Put double quotes around text that holds {header.delimiter!r}."
            )
        cells += [""] * (width - len(cells))
        yield Row(line, {column: cells[position] for column, position in positions.items()})


@lru_cache(maxsize=1024)
def fold_name(column: str) -> str:
    """Makes `Dialogue ID`, `dialogue-id` and `dialogue_id` the same name."""
    return re.sub(r"[\s_-]+", "", column).casefold()


def _repeats(header: Header, cells: list[str]) -> bool:
    """Whether a row is the header, which files joined end to end hold several times."""
    return fold_name(cells[0]) == header.names[0] and [fold_name(cell) for cell in cells] == header.names


def find_header(
    lines: Sequence[str], name: str, layouts: Sequence[Sequence[str]]
) -> tuple[Header, Sequence[str]]:
    wanted = {fold_name(column) for columns in layouts for column in columns}
    nearest: tuple[tuple[int, int], int, list[str]] | None = None
    for start in range(min(len(lines), HEADER_SEARCH_LINES)):
        readings = [(delimiter, _first_record(lines, start, delimiter)) for delimiter in _DELIMITERS]
        for delimiter, cells in sorted(readings, key=lambda reading: -len(reading[1])):
            names = [fold_name(cell) for cell in cells]
            for columns in layouts:
                if all(fold_name(column) in names for column in columns):
                    return Header(start, delimiter, names), columns
            likeness = (len(wanted.intersection(names)), min(2, sum(map(bool, names))))
            if any(names) and (nearest is None or likeness > nearest[0]):
                nearest = (likeness, start, [cell.strip() for cell in cells if cell.strip()])

    needed = ", or ".join(" and ".join(columns) for columns in layouts)
    if nearest is None:
        raise MissingColumns(f"{name} has no header. It needs the columns {needed}.")
    _, start, cells = nearest
    present = {fold_name(cell) for cell in cells}
    missing = [column for columns in layouts for column in columns if fold_name(column) not in present]
    hint = next(filter(None, (suggestion(column, cells) for column in missing)), "")
    raise MissingColumns(
        f"{name} needs a header with the columns {needed}. "
        f"Line {start + 1} has: {', '.join(cells)[:200]}.{hint}"
    )


def _first_record(lines: Sequence[str], start: int, delimiter: str) -> list[str]:
    try:
        return next(csv.reader(_with_ends(lines, start), delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a title with a stray quote
        return []


def _with_ends(lines: Sequence[str], start: int) -> Iterator[str]:
    for index in range(start, len(lines)):
        trimmed = lines[index].rstrip(" ")
        yield (trimmed if trimmed.endswith('"') else lines[index]) + "\n"


def _records(lines: Sequence[str], name: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    if _is_unquoted_tsv(lines, name, header):
        for index in range(header.start + 1, len(lines)):
            yield index + 1, [cell.strip() for cell in lines[index].split("\t")]
    else:
        yield from _quoted_records(lines, name, header)


def _quoted_records(lines: Sequence[str], name: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        _with_ends(lines, header.start), delimiter=header.delimiter, skipinitialspace=True, strict=True
    )
    line = header.start + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = header.start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: cannot read this row ({error}). A cell that starts with a double quote "
            'must end with one, and have each quote inside it written twice ("").'
        ) from error


def _is_unquoted_tsv(lines: Sequence[str], name: str, header: Header) -> bool:
    """Scripts write TSV with no quoting: each line is a whole row, and its quotes break CSV's rules."""
    tabs = len(header.names) - 1
    body = lines[header.start :]
    if header.delimiter != "\t" or any(line.strip() and line.count("\t") != tabs for line in body):
        return False
    try:
        return any("\n" in cell for _, cells in _quoted_records(lines, name, header) for cell in cells)
    except UserError:
        return True
