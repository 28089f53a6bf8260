"""Readers of a file's records: JSON values, or the rows of a Parquet or Arrow file."""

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
    ".arrow": "arrow",
}

# A record's line or row number, its value, and how often the header line has been repeated above it. Headers
# repeat only in CSV and TSV files, such as several that were concatenated.
Record = tuple[int, Any, int]


def json_records(source: Source, holds_records: Callable[[list[Any]], bool]) -> Iterator[Record]:
    """Read JSON or JSON Lines. A top-level list is one record, unless `holds_records(list)` is true."""
    # Allow very long lines, because `json.dump` writes a whole corpus on one line.
    lines = source.lines(longest=MAX_UNPACKED_BYTES)
    return ((line, value, 0) for line, value in json_values(lines, str(source), holds_records))


def parquet_records(source: Source) -> Iterator[Record]:
    _require_pyarrow(source, "a Parquet")
    from datamodules.corpora.parquet import parquet_rows

    return ((number, row, 0) for number, row in enumerate(parquet_rows(source), 1))


def arrow_records(source: Source) -> Iterator[Record]:
    _require_pyarrow(source, "an Arrow")
    from datamodules.corpora.parquet import arrow_rows

    return ((number, row, 0) for number, row in enumerate(arrow_rows(source), 1))


def _require_pyarrow(source: Source, kind: str) -> None:
    if find_spec("pyarrow") is None:
        raise UserError(f"{source} is {kind} file. To read it, run `pip install pyarrow`.")
