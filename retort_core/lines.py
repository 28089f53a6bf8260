"""The one place that decodes users' text files into lines."""

import codecs
import gzip
import io
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, cast

from charset_normalizer import from_bytes

from retort_core.errors import UserError

MAX_LINE_CHARACTERS = 1_000_000
MAX_UNPACKED_BYTES = 2 << 30
# Text packs about fourfold. Judging the ratio refuses a bomb long before it reaches the size limit.
MAX_PACKING_RATIO = 200
ANY_RATIO_BYTES = 16 << 20

_BLOCK = 1 << 16
_BOM = "\ufeff"
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_OTHER_FORMATS = (
    (b"PK\x03\x04", "a zip archive or a workbook"),
    (b"\xd0\xcf\x11\xe0", "an Office document"),
    (b"\xfd7zXZ\x00", "an xz archive"),
    (b"PAR1\x15", "a Parquet file"),
)


class Undecodable(UserError):
    """The bytes are not in the expected encoding."""


def read_lines(path: Path) -> list[str]:
    """Every line of a text file, blank ones too, without line ends."""
    try:
        with path.open("rb") as stream:
            return list(decode_lines(stream, str(path)))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error


def filled_length(lines: Sequence[str]) -> int:
    """The number of lines, without the blank ones at the end."""
    return next((number for number in range(len(lines), 0, -1) if lines[number - 1].strip()), 0)


def decode_lines(
    stream: IO[bytes], name: str, encoding: str | None = None, longest: int = MAX_LINE_CHARACTERS
) -> Iterator[str]:
    """The lines of an open file or archive member, which messages call `name`. Closes the stream.

    The file may be gzipped. Without `encoding`, it is in UTF-8, 16 or 32. Only LF, CRLF and CR end a line.
    """
    try:
        yield from _split_lines(_decoded(_blocks(stream, name), name, encoding), name, encoding, longest)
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


def _blocks(stream: IO[bytes], name: str) -> Iterator[bytes]:
    with io.BufferedReader(cast(io.RawIOBase, stream), _BLOCK) as stored:
        if not stored.peek(2).startswith(b"\x1f\x8b"):
            yield from iter(lambda: stored.read(_BLOCK), b"")
            return
        # Unpacking runs ahead of the reader, which would spend many seconds on a bomb's first lines.
        content, ahead = gzip.GzipFile(fileobj=stored), deque[bytes]()
        while block := content.read(_BLOCK):
            check_unpacked_size(name, content.tell(), stored.tell() if stored.seekable() else None)
            ahead.append(block)
            if len(ahead) * _BLOCK > 2 * ANY_RATIO_BYTES:
                yield ahead.popleft()
        yield from ahead


def _decoded(blocks: Iterator[bytes], name: str, encoding: str | None) -> Iterator[str]:
    """The text, with LF for every line end. A NUL stands for the first bytes that cannot be decoded."""
    head = b"".join(islice(blocks, 1))
    for signature, kind in _OTHER_FORMATS:
        if head.startswith(signature):
            raise UserError(f"{name} is {kind}, not text. Unpack it, or save it as UTF-8 text or CSV.")
    characters = codecs.getincrementaldecoder(encoding or _unicode_encoding(head))()
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    for block in chain([head], blocks, [b""]):
        state = decoder.getstate()
        try:
            yield decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            decoder.setstate(state)
            sound = block[: max(0, len(block) - len(error.object) + error.start)]
            yield decoder.decode(sound) + "\0"


def _unicode_encoding(head: bytes) -> str:
    # A block may end inside a character. Narrow text can pass for UTF-16, but then shows no space or mark.
    samples = (head, head[: len(head) // 2 * 2 - 2])
    guesses = filter(None, (from_bytes(sample, cp_isolation=_WIDE).best() for sample in samples))
    return next((own.encoding for own in guesses if own.bom or set(str(own)) & set(" \r\n")), "utf-8")


def _split_lines(blocks: Iterator[str], name: str, encoding: str | None, longest: int) -> Iterator[str]:
    unfinished: list[str] = []
    number, length = 1, 0
    for block in blocks:
        if "\0" in block:
            number += block.count("\n", 0, block.index("\0"))
            raise Undecodable(
                f"{name}, line {number}: these bytes are not {encoding or 'UTF-8, UTF-16 or UTF-32'} text. "
                "Save the file as UTF-8."
            )
        lines = block.split("\n")
        unfinished.append(lines[0])
        # A block is shorter than the limit, so only the line carried over can pass it.
        if (length := length + len(lines[0])) > longest:
            raise UserError(f"{name}, line {number}: longer than the limit of {longest:,} characters.")
        if len(lines) > 1:
            lines[0] = "".join(unfinished).lstrip(_BOM)
            if _BOM in block:  # files joined with `cat` keep a mark at the start of each part
                lines = [line.lstrip(_BOM) for line in lines]
            unfinished = [lines.pop()]
            number, length = number + len(lines), len(unfinished[0])
            yield from lines
    if last := "".join(unfinished).lstrip(_BOM):
        yield last
