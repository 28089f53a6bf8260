"""Decoding of users' text files into lines."""

import codecs
import gzip
import io
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, cast

import webencodings

from retort_core.errors import UserError

MAX_LINE_CHARACTERS = 1_000_000
MAX_UNPACKED_BYTES = 2 << 30
# Text compresses about fourfold. This limit on the ratio stops a zip bomb long before the size limit does.
MAX_PACKING_RATIO = 200
RATIO_EXEMPT_BYTES = 16 << 20  # up to this unpacked size, any compression ratio is accepted

_BLOCK = 1 << 16
_BOM = "\ufeff"
# Undecodable bytes become a lone surrogate, which valid text never has. The error is raised later, once the
# line number is known.
_BAD_BYTES, _MARK_BAD_BYTES = "\udfff", "retort.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (_BAD_BYTES, cast(UnicodeDecodeError, error).end))


def read_lines(path: Path) -> list[str]:
    """Return every line of a text file, including blank lines, without line ends."""
    try:
        with path.open("rb") as stream:
            return list(decode_lines(stream, str(path)))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error


def count_to_last_nonblank(lines: Sequence[str]) -> int:
    """Return the number of lines, not counting blank lines at the end."""
    return next((number for number in range(len(lines), 0, -1) if lines[number - 1].strip()), 0)


def unescaped(line: str) -> str:
    """Restore the line breaks that were written as `\\n`, as in the output of `retort generate`."""
    return line.replace("\\r\\n", "\n").replace("\\n", "\n")


def decode_lines(
    stream: IO[bytes],
    name: str,
    encoding: str | None = None,
    longest: int = MAX_LINE_CHARACTERS,
    keeps_nul: bool = False,
) -> Iterator[str]:
    """Yield the lines of an open file or archive member, and close it. `name` is for error messages.

    The file may be gzipped. Its encoding comes from a byte-order mark, or else from `encoding`, or else is
    UTF-8. Only LF, CRLF and CR end a line.

    A line of more than `longest` characters is an error. So is a NUL character, unless `keeps_nul` is set and
    there are fewer NULs than lines. A NUL for every line suggests UTF-16 without a byte-order mark, where
    each line end contains one.
    """
    codec = codecs.lookup(encoding or "utf-8")
    try:
        text, _ = webencodings.iter_decode(
            _blocks(stream, name), webencodings.Encoding(codec.name, codec), _MARK_BAD_BYTES
        )
        yield from _split_lines(text, name, encoding, longest, keeps_nul)
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise UserError(f"{name} is damaged or cut short: {error}.") from error
    except UnicodeError as error:  # Python's utf-16 and utf-32 need a byte-order mark
        raise UserError(f"{name} cannot be read with data.encoding={encoding}: {error}.") from error


def check_unpacked_size(name: str, unpacked: int, packed: int | None) -> None:
    if unpacked > MAX_UNPACKED_BYTES:
        raise UserError(f"{name} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20:,} MiB.")
    if packed is not None and unpacked > max(RATIO_EXEMPT_BYTES, MAX_PACKING_RATIO * packed):
        raise UserError(
            f"{name} unpacks to more than the limit of {MAX_PACKING_RATIO} times its packed size. If you "
            "trust the file, unpack it and use the plain text."
        )


def _blocks(stream: IO[bytes], name: str) -> Iterator[bytes]:
    with io.BufferedReader(cast(io.RawIOBase, stream), _BLOCK) as stored:
        if not stored.peek(2).startswith(b"\x1f\x8b"):
            yield from iter(lambda: stored.read(_BLOCK), b"")
            return
        # Decompress ahead of the caller, to detect a zip bomb before seconds are spent parsing its lines.
        content, ahead = gzip.GzipFile(fileobj=stored), deque[bytes]()
        while block := content.read(_BLOCK):
            check_unpacked_size(name, content.tell(), stored.tell() if stored.seekable() else None)
            ahead.append(block)
            if len(ahead) * _BLOCK > 2 * RATIO_EXEMPT_BYTES:
                yield ahead.popleft()
        yield from ahead


def _split_lines(
    blocks: Iterator[str], name: str, encoding: str | None, longest: int, keeps_nul: bool
) -> Iterator[str]:
    unfinished: list[str] = []
    number, length, nuls = 1, 0, 0
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    for decoded in chain(blocks, [""]):
        block = line_ends.decode(decoded, final=not decoded)
        if "\0" in block:
            nuls += block.count("\0")
            if not keeps_nul or nuls >= max(1, number - 1 + block.count("\n")):
                block = block.replace("\0", _BAD_BYTES)
        if _BAD_BYTES in block:
            number += block.count("\n", 0, block.index(_BAD_BYTES))
            raise UserError(
                f"{name}, line {number}: these bytes are not {encoding or 'UTF-8'} text. Save the file as "
                "UTF-8 text or CSV. With data=custom, you can instead set its encoding, as in "
                "data.encoding=cp1252, gbk or utf-16-le."
            )
        lines = block.split("\n")
        unfinished.append(lines[0])
        # A block is shorter than the limit, so only a line that spans blocks can exceed it.
        if (length := length + len(lines[0])) > longest:
            raise UserError(f"{name}, line {number}: longer than the limit of {longest:,} characters.")
        if len(lines) > 1:
            lines[0] = "".join(unfinished).lstrip(_BOM)
            if _BOM in block:  # files joined with `cat` have a byte-order mark at the start of each part
                lines = [line.lstrip(_BOM) for line in lines]
            unfinished = [lines.pop()]
            number, length = number + len(lines), len(unfinished[0])
            yield from lines
    if last := "".join(unfinished).lstrip(_BOM):
        yield last
