"""The one place that decodes users' text files into lines."""

import codecs
import gzip
import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, cast

from retort_core.errors import UserError

MAX_LINE_CHARACTERS = 1_000_000
MAX_UNPACKED_BYTES = 2 << 30
# Text packs about fourfold. Judging the ratio refuses a bomb long before it reaches the size limit.
MAX_PACKING_RATIO = 200
ANY_RATIO_BYTES = 16 << 20

_BLOCK = 1 << 16
_BOM = "\ufeff"
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16, whose mark is its prefix
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_OTHER_FORMATS = (
    (b"PK\x03\x04", "a zip archive or a workbook"),
    (b"\xd0\xcf\x11\xe0", "an Office document"),
    (b"\xfd7zXZ\x00", "an xz archive"),
    (b"PAR1\x15", "a Parquet file"),
)

# Undecodable bytes become NUL, which no text holds, so that the fault is found with its line number.
_MARK_WITH_NUL = "retort.mark_with_nul"
codecs.register_error(_MARK_WITH_NUL, lambda error: ("\0", cast(UnicodeDecodeError, error).end))


def read_lines(path: Path) -> list[str]:
    """Every line of a text file, blank ones too, without line ends."""
    return list(stream_lines(path))


def filled_length(lines: Sequence[str]) -> int:
    """The number of lines, without the blank ones at the end."""
    return next((number for number in range(len(lines), 0, -1) if lines[number - 1].strip()), 0)


def stream_lines(path: Path) -> Iterator[str]:
    """`read_lines` without holding the file in memory."""
    try:
        with path.open("rb") as stream:
            yield from decode_lines(stream, str(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error


def decode_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    """The lines of an open file or archive member, which messages call `name`. Closes the stream.

    Takes UTF-8, UTF-16 and UTF-32, plain or gzipped. Only LF, CRLF and CR end a line.
    """
    try:
        yield from _split_lines(_text_blocks(stream, name), name)
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise UserError(f"{name} is damaged or cut short: {error}.") from error


def check_unpacked_size(name: str, unpacked: int, packed: int | None) -> None:
    if unpacked > MAX_UNPACKED_BYTES:
        raise UserError(f"{name} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20:,} MiB.")
    if packed is not None and unpacked > max(ANY_RATIO_BYTES, MAX_PACKING_RATIO * packed):
        raise UserError(
            f"{name} unpacks to more than the limit of {MAX_PACKING_RATIO} times its packed size. "
            "If it really is text, unpack it first."
        )


def _text_blocks(stream: IO[bytes], name: str) -> Iterator[str]:
    with io.BufferedReader(cast(io.RawIOBase, stream), _BLOCK) as stored:
        gzipped = stored.peek(2).startswith(b"\x1f\x8b")
        content = gzip.GzipFile(fileobj=stored) if gzipped else stored
        encoding = _encoding(content.peek(_BLOCK), name)
        with io.TextIOWrapper(content, encoding, errors=_MARK_WITH_NUL, newline=None) as text:
            while block := text.read(_BLOCK):
                if gzipped:
                    check_unpacked_size(name, content.tell(), stored.tell() if stored.seekable() else None)
                yield block


def _encoding(head: bytes, name: str) -> str:
    for signature, kind in _OTHER_FORMATS:
        if head.startswith(signature):
            raise UserError(f"{name} is {kind}, not text. Unpack it, or save it as UTF-8 text or CSV.")
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark shows in the zero bytes of its ASCII characters, all on one side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 5, 4 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _split_lines(blocks: Iterator[str], name: str) -> Iterator[str]:
    unfinished = ""
    first_number = 1
    for block in blocks:
        text = unfinished + block
        lines = text.split("\n")
        if "\0" in block:
            number = first_number + text.count("\n", 0, text.index("\0"))
            raise UserError(
                f"{name}, line {number}: these bytes are not UTF-8 or UTF-16 text. Save the file as UTF-8."
            )
        # A block is shorter than the limit, so only the line carried over can pass it.
        if len(lines[0]) > MAX_LINE_CHARACTERS:
            raise UserError(
                f"{name}, line {first_number}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters."
            )
        if _BOM in text:  # files joined with `cat` keep a mark at the start of each part
            lines = [line.lstrip(_BOM) for line in lines]
        unfinished = lines.pop()
        first_number += len(lines)
        yield from lines
    if unfinished:
        yield unfinished
