"""Corpus files in a folder or a zip archive. Archive members are read in place and never extracted."""

import glob
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from retort_core.errors import UserError
from retort_core.lines import MAX_LINE_CHARACTERS, check_unpacked_size, decode_lines

MAX_FOLDER_DEPTH = 3
MAX_ARCHIVE_DEPTH = 2  # DailyDialog's zip holds one zip per split

_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "validation", "val", "dev"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_OTHER_ARCHIVES = (".tar", ".tgz", ".7z", ".rar", ".bz2", ".xz", ".zst")
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Source:
    """A file on disk, or a member of a zip archive, which may be inside another archive."""

    path: Path
    members: tuple[str, ...] = ()  # the member to open in each nested archive, outermost first
    encoding: str | None = None  # needed only if the file is not in UTF-8 and has no byte-order mark
    keeps_nul: bool = False  # if true, stray NULs stay in the text for the caller to remove

    def __str__(self) -> str:
        return "/".join([str(self.path), *self.members])

    @property
    def _parts(self) -> tuple[str, ...]:
        inside = (part for member in self.members for part in member.replace("\\", "/").split("/"))
        return (*self.path.parts, *inside)

    @property
    def name(self) -> str:
        """The file name for matching: lower case, without `.gz`."""
        return self._parts[-1].strip().lower().removesuffix(".gz") if self._parts else ""

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def unit(self) -> str:
        """The unit of the position numbers in messages: `line` or `row`."""
        return "row" if self.suffix in (".parquet", ".arrow") else "line"

    def locate(self, number: int) -> tuple["Source", int]:
        """Return this file and `number` unchanged. `JoinedFiles` finds which of its files has that line."""
        return self, number

    def at(self, number: int) -> str:
        """Return the file and the line or row, for a message."""
        file, number = self.locate(number)
        return f"{file}, {file.unit} {number}"

    def error(self, number: int, fault: str) -> UserError:
        return UserError(f"{self.at(number)}: {fault}")

    @property
    def folder(self) -> tuple[str, ...]:
        return self._parts[:-1]

    @property
    def remoteness(self) -> tuple[int, int]:
        """A sort key: unpacked files come before archive members, and shallow paths before deep paths."""
        return len(self.members), len(self._parts)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            if not self.members:
                with self.path.open("rb") as stream:
                    yield stream
            else:
                with Source(self.path, self.members[:-1]).open_archive() as archive:
                    member = archive.getinfo(self.members[-1])
                    check_unpacked_size(str(self), member.file_size, member.compress_size)
                    if member.flag_bits & 1:  # the zip format's flag for encryption
                        raise UserError(f"{self} is protected by a password. Unpack the archive first.")
                    with archive.open(member) as stream:
                        yield stream
        except OSError as error:
            raise UserError(f"Cannot read {self}: {error.strerror or error}.") from error
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
            raise UserError(f"Cannot unpack {self}, which may be damaged or cut short: {error}.") from error

    @contextmanager
    def open_archive(self) -> Iterator[zipfile.ZipFile]:
        # Seeking in a member decompresses it again from the start, so an inner archive is read into memory.
        with (
            self.open() as stream,
            zipfile.ZipFile(io.BytesIO(stream.read()) if self.members else stream) as archive,
        ):
            yield archive

    def lines(self, longest: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
        with self.open() as stream:
            yield from decode_lines(stream, str(self), self.encoding, longest, self.keeps_nul)

    def nonblank_lines(self) -> Iterator[tuple[int, str]]:
        """Yield the line number and text of each line that is not blank."""
        return ((number, line) for number, line in enumerate(self.lines(), 1) if line.strip())


@dataclass(frozen=True)
class JoinedFiles(Source):
    """Several files that are read as one. Line n of `files[i]` has the number `i * STRIDE + n`."""

    files: tuple[Source, ...] = ()
    STRIDE = 1 << 40

    def __str__(self) -> str:
        return f"{self.files[0]} to {self.files[-1]}" if len(self.files) > 1 else str(self.files[0])

    def locate(self, number: int) -> tuple[Source, int]:
        index, number = divmod(number, self.STRIDE)
        return self.files[index], number


def is_glob(root: Path) -> bool:
    """Return whether `root` is a glob. An existing path is never a glob, even if it has wildcards."""
    return bool(_WILDCARD.search(str(root))) and not root.expanduser().exists()


def existing_part(root: Path) -> Path:
    """Return `root` if it exists, and otherwise the deepest folder above it that does."""
    root = root.expanduser()
    return next(filter(Path.exists, (root, *root.parents)))


def matching_paths(root: Path) -> list[Path]:
    """Return the files and folders that `data.root` names. The list is empty if there are none."""
    root, base = root.expanduser(), existing_part(root)
    if base == root:
        return [root]
    matches = glob.glob(str(root.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    return [base / match for match in sorted(matches) if not any(map(_is_clutter, Path(match).parts))]


def list_sources(root: Path) -> list[Source]:
    """Return every file in `root`, with each zip archive replaced by its members."""
    if not (paths := matching_paths(root)):
        fault = "matches no file" if is_glob(root) else "does not exist"
        raise UserError(f"data.root: {root.expanduser()} {fault}.")
    return list(dict.fromkeys(source for path in paths for source in _sources_in(path)))


def _sources_in(root: Path) -> list[Source]:
    if root.is_dir():
        return [source for path in _walk(root, MAX_FOLDER_DEPTH) for source in _expand(Source(path))]
    if Source(root).suffix in _OTHER_ARCHIVES:
        raise UserError(
            f"data.root: {root} is not a zip or gzip file. Unpack it, and set data.root to the folder."
        )
    return list(_expand(Source(root)))


def archive_members(archive: Source) -> list[Source]:
    with archive.open_archive() as opened:
        members = [member for member in opened.infolist() if not member.is_dir()]
    check_unpacked_size(str(archive), sum(member.file_size for member in members), None)
    names = [member.filename for member in members]
    if len(set(names)) < len(names):
        raise UserError(f"{archive} holds two files of the same name.")
    return [
        source
        for name in sorted(names)
        if not any(map(_is_clutter, name.replace("\\", "/").split("/")))
        for source in _expand(Source(archive.path, (*archive.members, name)))
    ]


def nearest(sources: Sequence[Source]) -> Source:
    """Return the file with the lowest `remoteness`. Raise UserError if there is a tie."""
    first, *others = sorted(sources, key=lambda source: source.remoteness)
    if others and others[0].remoteness == first.remoteness:
        raise UserError(
            f"Both {first} and {others[0]} could be the file to read. Move one of them, or make data.root "
            "more specific."
        )
    return first


def sibling(source: Source, sources: Iterable[Source], *names: str) -> Source | None:
    """Return the file that is in the same folder as `source` and has one of `names`, or None."""
    matches = [other for other in sources if other.name in names and other.folder == source.folder]
    return nearest(matches) if matches else None


def split_in_name(name: str) -> str | None:
    """Return the split in a file name such as `chats_dev.csv`, or None unless it names exactly one split."""
    splits = {_SPLIT_WORDS[word] for word in re.findall(r"[^\W\d_]+", name) if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}.") from error
    for entry in entries:
        if _is_clutter(entry.name):
            continue
        if not entry.is_dir():
            yield Path(entry.path)
        elif depth:
            yield from _walk(Path(entry.path), depth - 1)


def _expand(source: Source) -> list[Source]:
    if source.suffix == ".zip" and len(source.members) < MAX_ARCHIVE_DEPTH:
        return archive_members(source)
    return [source]


def _is_clutter(name: str) -> bool:
    """Return whether this is a hidden file, a macOS resource fork or an Office lock file."""
    return name not in (".", "..") and (name.startswith((".", "~$")) or name == "__MACOSX")
