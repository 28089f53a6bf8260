"""Readers of Parquet and Arrow rows as JSON-like values. This module needs the optional pyarrow.

A small compressed file can expand to fill the memory, so the readers check the unpacked size as they go.
"""

import io
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyarrow import compute, ipc, parquet

from datamodules.corpora.sources import Source
from retort_core.errors import UserError
from retort_core.lines import check_unpacked_size

_BATCH_ROWS = 1_024
_DELTA_BATCH_ROWS = 16  # small, because pyarrow unpacks delta-coded text before its size can be checked
_MIN_VALUE_BYTES = 8  # each unpacked value is assumed to take at least this much memory
_ARROW_FILE_START = b"ARROW1"


def parquet_rows(source: Source) -> Iterator[dict[str, Any]]:
    with source.open() as stream:
        file_bytes = stream.seek(0, io.SEEK_END)
        try:
            metadata = parquet.read_metadata(stream)
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
            value_bytes = {column.path: max(_MIN_VALUE_BYTES, column.length) for column in metadata.schema}
            sizes = (
                max(chunk.total_uncompressed_size, chunk.num_values * value_bytes[chunk.path_in_schema])
                for chunk in chunks
            )
            check_unpacked_size(str(source), sum(sizes), file_bytes)
            # The sizes in the metadata count a repeated text only once, so they can be far too low. Columns
            # are therefore read dictionary-encoded, and their full size is measured before they are expanded.
            delta_columns = {chunk.path_in_schema for chunk in chunks if "DELTA" in " ".join(chunk.encodings)}
            file = parquet.ParquetFile(
                stream, metadata=metadata, read_dictionary=list(value_bytes.keys() - delta_columns)
            )
            schema, unpacked = pa.schema(map(_plain_field, file.schema_arrow)), 0
            # Read one row group at a time: pyarrow cannot batch nested dictionaries across row groups.
            for group in range(metadata.num_row_groups):
                for batch in file.iter_batches(_DELTA_BATCH_ROWS if delta_columns else _BATCH_ROWS, [group]):
                    unpacked += sum(map(_unpacked_bytes, batch.columns))
                    check_unpacked_size(str(source), unpacked, file_bytes)
                    yield from batch.cast(schema).to_pylist(maps_as_pydicts="strict")
        except (pa.ArrowException, UnicodeDecodeError, KeyError) as error:
            raise UserError(f"{source} is damaged or is not a Parquet file: {error}") from error


def arrow_rows(source: Source) -> Iterator[dict[str, Any]]:
    """Read Arrow's file format, or the streaming format that the `datasets` library saves."""
    with source.open() as stream:
        is_file = stream.read(len(_ARROW_FILE_START)) == _ARROW_FILE_START
        file_bytes, unpacked = stream.seek(0, io.SEEK_END), 0
        stream.seek(0)
        try:
            reader = ipc.open_file(stream) if is_file else ipc.open_stream(stream)
            schema = pa.schema(map(_plain_field, reader.schema))
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
                batch.validate(full=True)  # pyarrow trusts the offsets in the file
                unpacked += sum(map(_unpacked_bytes, batch.columns))
                check_unpacked_size(str(source), unpacked, file_bytes)
                yield from batch.cast(schema).to_pylist(maps_as_pydicts="strict")
        except (pa.ArrowException, OSError, UnicodeDecodeError, KeyError) as error:
            raise UserError(f"{source} is damaged or is not an Arrow file: {error}") from error


def _plain_field(field: pa.Field) -> pa.Field:
    """Simplify a field's type. Times become numbers, because Python's datetime cannot hold every value."""
    kind = field.type
    if pa.types.is_dictionary(kind):
        return _plain_field(field.with_type(kind.value_type))
    if pa.types.is_struct(kind):
        kind = pa.struct(map(_plain_field, kind))
    elif pa.types.is_map(kind):
        kind = pa.map_(_plain_field(kind.key_field), _plain_field(kind.item_field))
    elif pa.types.is_nested(kind):
        kind = pa.large_list(_plain_field(kind.value_field))
    elif pa.types.is_date(kind):
        kind = pa.string()
    elif pa.types.is_temporal(kind):
        kind = pa.int64() if kind.bit_width == 64 else pa.int32()
    return field.with_type(kind)


def _unpacked_bytes(array: pa.Array) -> int:
    if pa.types.is_dictionary(array.type) and not pa.types.is_primitive(array.type.value_type):
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_unpacked_bytes, array.flatten()))
    return _unpacked_bytes(array.values) if pa.types.is_nested(array.type) else array.nbytes
