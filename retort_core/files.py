"""Atomic writes, reads that report a damaged file by name, and hashes of files."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import platformdirs

from retort_core.errors import UserError
from retort_core.json_values import is_too_deep
from retort_core.names import file_name

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx")
_LARGE_BYTES = 1 << 24  # the hashes of larger files are cached


def cache_folder() -> Path:
    chosen = os.environ.get("RETORT_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("retort", appauthor=False)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def remove_partial_files(folder: Path, recursive: bool = True) -> None:
    """Delete the temporary files of interrupted writes. No other process may be writing in the folder."""
    for path in list(folder.glob("**/.*.partial" if recursive else ".*.partial")):
        remove(path)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds."""
    ending = f".{os.getpid()}.partial"
    temporary = path.with_name(f".{file_name(path.name, spare_bytes=1 + len(ending))}{ending}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        if not temporary.is_dir():
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
        elif path.is_dir():
            shutil.rmtree(path)
        temporary.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        remove(temporary)


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, whose content moves into `folder` if the block succeeds.

    Unlike `atomic_path`, this never replaces `folder` itself, which may be the working directory or a mount
    point. The temporary folder lies inside `folder`.
    """
    staged = folder / f".{os.getpid()}.partial"
    try:
        staged.mkdir(parents=True)
        with _as_os_errors():
            yield staged
        # safetensors makes files readable only by their owner. Give them the default permissions instead,
        # by copying the read and write bits of the temporary folder, which follow the umask.
        for file in filter(Path.is_file, staged.rglob("*")):
            with suppress(PermissionError):  # some file systems have no modes
                file.chmod(staged.stat().st_mode & 0o666)
        for path in list(staged.iterdir()):
            path.rename(folder / path.name)
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(staged, ignore_errors=True)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Convert to OSError the plain exceptions that safetensors and tokenizers raise for a failed write."""
    try:
        yield
    except Exception as error:
        if cause := re.search(r"([^:]*) \(os error (\d+)\)", str(error)):
            raise OSError(int(cause[2]), cause[1].strip()) from error
        raise


def sync_folder(folder: Path) -> None:
    """Make the files that were just renamed into a folder survive a power cut."""
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(text.encode("utf-8"))


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(content, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}.") from error
    if is_too_deep(content):
        raise UserError(f"{path} is damaged: it is nested too deeply.")
    return content


def read_versioned_json(path: Path, newest_format: int) -> dict[str, Any]:
    """Read a JSON object whose `format` this version of Retort can read."""
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise UserError(f"{path} is damaged: it has no format version.")
    if content["format"] > newest_format:
        raise UserError(
            f"{path} has format {content['format']}, but this version of Retort reads only formats up to "
            f"{newest_format}. Upgrade Retort."
        )
    return content


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def file_hash(path: Path) -> str:
    status = path.stat()
    is_large = status.st_size > _LARGE_BYTES
    return (_cached_hash if is_large else _hash)(path, status.st_ino, status.st_size, status.st_ctime_ns)


def _hash(path: Path, *_: int) -> str:
    """Hash a file. The extra arguments only make `_cached_hash` miss its cache once the file has changed."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


# Cached, because a run asks for the hash of the same checkpoint several times.
_cached_hash = lru_cache(_hash)


def content_hash(path: Path) -> str | None:
    """Hash a file, or a folder's visible files and their names. Return None if the path is neither."""
    if not path.is_dir():
        return file_hash(path) if path.is_file() else None
    names = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
    visible = [
        name for name in names if not any(part.startswith((".", "__pycache__")) for part in name.parts)
    ]
    return text_hash("".join(f"{name.as_posix()} {file_hash(path / name)}" for name in visible))


def weights_hash(path: Path) -> str | None:
    """Return a short hash of a weights file or of a folder's weights files, or None if there are none."""
    candidates = sorted([path, *path.glob("*"), *path.glob("*/*")])
    files = [file for file in candidates if file.suffix in _WEIGHT_SUFFIXES and file.is_file()]
    return hashlib.sha256("".join(map(file_hash, files)).encode()).hexdigest()[:12] if files else None
