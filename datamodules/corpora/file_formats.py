"""A file's records, whatever holds them: JSON values, a table's rows or a Parquet file's."""

from collections.abc import Callable, Iterator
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


def table_records(source: Source, header: Header, lines: list[str]) -> Iterator[Record]:
    return (Record(row.line, row.cells, row.section) for row in rows_below(header, lines, str(source)))


def parquet_records(source: Source) -> Iterator[Record]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise UserError(f"{source} is a Parquet file, which needs `pip install pyarrow`.") from error
    with source.open() as stream:
        try:
            batches = parquet.ParquetFile(stream).iter_batches(batch_size=1024)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from (Record(number, row) for number, row in enumerate(rows, 1))
        except (ArrowException, UnicodeDecodeError) as error:
            raise UserError(f"{source} is not a whole Parquet file: {error}") from error
