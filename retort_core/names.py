"""Conversion of names that users choose into names that file systems and other services accept."""

import re
import zlib

_FILE_NAME_BYTES = 255
_FILE_NAME_CHARACTERS = 100  # for readability, and for Windows' limit on a whole path


def shortened(name: str, most_bytes: int) -> str:
    """Truncate a name to `most_bytes` of UTF-8. A truncated name ends in a hash, to keep names distinct."""
    return name if len(_encoded(name)) <= most_bytes else _with_hash(name, name, most_bytes)


def file_name(name: str, spare_bytes: int = 0) -> str:
    """Make a name safe on any file system, with `spare_bytes` left for a prefix or suffix.

    If anything other than spaces is changed, a hash is appended to keep different names distinct.
    """
    safe = re.sub(r"[^\w.=-]+", "_", name).strip("._")[:_FILE_NAME_CHARACTERS]
    most_bytes = _FILE_NAME_BYTES - spare_bytes
    is_intact = safe == name.replace(" ", "_") and len(_encoded(safe)) <= most_bytes
    return safe if is_intact else _with_hash(safe, name, most_bytes)


def _with_hash(text: str, original_name: str, most_bytes: int) -> str:
    ending = f"-{zlib.crc32(_encoded(original_name)):08x}"
    return _encoded(text)[: most_bytes - len(ending)].decode(errors="ignore") + ending


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
