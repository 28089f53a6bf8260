"""Users' names, made to fit file systems and other services."""

import re
import zlib

_FILE_NAME_BYTES = 255
_FILE_NAME_CHARACTERS = 100  # for readability, and for Windows' limit on a whole path


def shortened(name: str, most_bytes: int) -> str:
    """Cut a name to `most_bytes` of UTF-8. A cut name ends in a hash, so different names stay different."""
    return name if len(_encoded(name)) <= most_bytes else _with_hash(name, name, most_bytes)


def file_name(name: str, spare_bytes: int = 0) -> str:
    """Make a name safe on any file system, with `spare_bytes` left for a prefix or suffix.

    A name that loses more than its spaces ends in a hash, so different names stay different.
    """
    safe = re.sub(r"[^\w.=-]+", "_", name).strip("._")[:_FILE_NAME_CHARACTERS]
    most_bytes = _FILE_NAME_BYTES - spare_bytes
    is_whole = safe == name.replace(" ", "_") and len(_encoded(safe)) <= most_bytes
    return safe if is_whole else _with_hash(safe, name, most_bytes)


def _with_hash(text: str, name: str, most_bytes: int) -> str:
    ending = f"-{zlib.crc32(_encoded(name)):08x}"
    return _encoded(text)[: most_bytes - len(ending)].decode(errors="ignore") + ending


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
