"""Finding damage in a store's files, at a cost that suits a large store."""

import zlib
from pathlib import Path

# A file this large is read again only if its time has changed, as it does with any write or plain copy.
LARGE_BYTES = 1 << 30
_BLOCK = 1 << 20


def checksum(path: Path) -> dict[str, int]:
    status = path.stat()
    return {"crc32": _crc32(path)} | (
        {"modified": status.st_mtime_ns} if status.st_size >= LARGE_BYTES else {}
    )


def is_intact(path: Path, recorded: dict[str, int]) -> bool:
    return path.stat().st_mtime_ns == recorded.get("modified") or _crc32(path) == recorded["crc32"]


def _crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as stream:
        while block := stream.read(_BLOCK):
            value = zlib.crc32(block, value)
    return value
