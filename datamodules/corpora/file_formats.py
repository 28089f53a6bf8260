"""A file's records, whatever holds them: JSON values, a table's rows or a Parquet file's."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

from datamodules.corpora.sources import Source
from retort_core.errors import UserError
from retort_core.json_values import json_values
from retort_core.lines import MAX_UNPACKED_BYTES

FORMAT_OF_SUFFIX = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "table"),
    ".parquet": "parquet",
}

Record = tuple[int, Any, int]  # its line or row, its value, and how often a table's header has been repeated


def json_records(source: Source, holds_records: Callable[[list[Any]], bool]) -> Iterator[Record]:
    # `json.dump` writes a whole corpus on one line.
    lines = source.lines(longest=MAX_UNPACKED_BYTES)
    return ((line, value, 0) for line, value in json_values(lines, str(source), holds_records))


def parquet_records(source: Source) -> Iterator[Record]:
    if find_spec("pyarrow") is None:
        raise UserError(f"{source} is a Parquet file, which needs `pip install pyarrow`.")
    from datamodules.corpora.parquet import parquet_rows

    return ((number, row, 0) for number, row in enumerate(parquet_rows(source), 1))
