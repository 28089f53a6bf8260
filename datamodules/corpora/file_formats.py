"""A file's records, whatever holds them: JSON values, a table's rows or a Parquet file's."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

from datamodules.corpora.sources import Source
from retort_core.errors import UserError
from retort_core.json_values import json_values
from retort_core.lines import MAX_UNPACKED_BYTES
from retort_core.tables import Header, rows_below

FORMAT_OF_SUFFIX = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "table"),
    ".parquet": "parquet",
}


class Record(NamedTuple):
    line: int  # or a Parquet file's row
    value: Any
    section: int = 0  # counts a table's repeated headers


def json_records(source: Source, holds_records: Callable[[list[Any]], bool]) -> Iterator[Record]:
    # `json.dump` writes a whole corpus on one line.
    lines = source.lines(longest=MAX_UNPACKED_BYTES)
    return (Record(line, value) for line, value in json_values(lines, str(source), holds_records))


def table_records(
    source: Source, header: Header, lines: list[str], quotes: bool | None = None, way_past: str = ""
) -> Iterator[Record]:
    rows = rows_below(header, lines, str(source), quotes, way_past)
    return (Record(row.line, row.cells, row.section) for row in rows)


def parquet_records(source: Source) -> Iterator[Record]:
    if find_spec("pyarrow") is None:
        raise UserError(f"{source} is a Parquet file, which needs `pip install pyarrow`.")
    from datamodules.corpora.parquet import parquet_rows

    return (Record(number, row) for number, row in enumerate(parquet_rows(source), 1))
