"""Assignment of a folder's files to the train, valid and test splits, by their names."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from datamodules.corpora.sources import Source, existing_part, is_glob, nearest, split_in_name
from retort_core.errors import UserError

log = logging.getLogger(__name__)

# Files that hold no dialogues: documentation, and the metadata and caches of the `datasets` library.
_NOT_DATA = re.compile(r"readme|licen[sc]e|citation|dataset_(info|dict)|state\.json$|cache-\w+\.arrow$")
_MAX_FILES_LISTED = 5  # in one message
# Hugging Face's shard names: `train-00000-of-00002`, which may end in a hash, and `train/0000`.
_SHARD = re.compile(r"-(\d+)-of-(\d+)(-[0-9a-f]+)?|^\d+(?=\.parquet$)")


def data_files(sources: Sequence[Source], root: Path, suffixes: Sequence[str]) -> list[Source]:
    """Return the files that may contain dialogues. If `root` is a single file, its name is not checked."""
    if list(sources) == [Source(root.expanduser())]:
        return list(sources)
    if is_glob(root) and Source(root).suffix:
        suffixes = list(dict.fromkeys([*suffixes, Source(root).suffix]))
    files = [source for source in sources if source.suffix in suffixes and not _NOT_DATA.match(source.name)]
    if not files:
        raise UserError(f"data.root: {root} holds no file that ends in {', '.join(suffixes)}.")
    return files


def shards_by_split(files: Sequence[Source], root: Path) -> dict[str, list[Source]]:
    """Return each split's files.

    If `root` is a glob, every match is used. Otherwise a split gets one file, or one set of numbered shards.
    """
    if is_glob(root):
        return _matches_by_split(files, root)
    by_base_name: dict[tuple[tuple[str, ...], str], list[Source]] = {}
    for file in files:
        by_base_name.setdefault((file.folder, _SHARD.sub("", file.name)), []).append(file)
    shards = {parts[0]: parts for parts in by_base_name.values()}
    chosen = {split: shards[first] for split, first in files_by_split(list(shards), root).items()}
    for parts in chosen.values():
        numbered = _SHARD.search(parts[0].name)
        if numbered is None:
            nearest(parts)  # only a check: raises UserError if a file is there both plain and gzipped
        elif numbered[2] and len(parts) != int(numbered[2]) and len(files) > 1:
            raise UserError(
                f"{parts[0]} is one of {int(numbered[2])} parts, but {root} has {len(parts)} of them."
            )
    return chosen


def files_by_split(files: Sequence[Source], root: Path) -> dict[str, Source]:
    """Return one file for each split that is present. A single file counts as the training split."""
    if len(files) == 1:
        return {"train": files[0]}
    if not (named := _by_named_split(files, root)):
        raise UserError(
            f"data.root: {root} holds several files ({_listed(files)}), and none has train, valid or test "
            "in its name. Rename the files after their splits, or set data.root to one file, or to a glob "
            "of files to join."
        )
    chosen = {split: nearest(candidates) for split, candidates in named.items()}
    if unused := [file for file in files if file not in chosen.values()]:
        log.warning(
            "Retort reads one file for each of train, valid and test, so it skipped: %s.", _listed(unused)
        )
    return chosen


def _matches_by_split(files: Sequence[Source], root: Path) -> dict[str, list[Source]]:
    """Return each split's files in natural order, so that `day2` comes before `day10`."""
    by_name: dict[tuple[tuple[str, ...], str], list[Source]] = {}
    for file in sorted(files, key=_natural_order):
        by_name.setdefault((file.folder, file.name), []).append(file)
    # `nearest` raises UserError if a file is there both plain and gzipped.
    files = list(map(nearest, by_name.values()))
    if len(files) == 1 or not (named := _by_named_split(files, root)):
        return {"train": files}
    assigned = {file for parts in named.values() for file in parts}
    if unassigned := [file for file in files if file not in assigned]:
        split, (example, *_) = next(iter(named.items()))
        raise UserError(
            f"data.root: {example} is named as a {split} file, but {root} also matches files with no split "
            f"in their names: {_listed(unassigned)}. Rename them, or narrow the glob."
        )
    return named


def _by_named_split(files: Sequence[Source], root: Path) -> dict[str, list[Source]]:
    """Group files by the split in their names. If no file names a split, use their folders' names."""
    by_name = {file: split_in_name(file.name) for file in files}
    uses_folders, depth = not any(by_name.values()), len(existing_part(root).parts)
    named: dict[str, list[Source]] = {}
    for file in files:
        by_folder = uses_folders and len(file.folder) > depth and split_in_name(file.folder[-1].lower())
        if split := by_name[file] or by_folder:
            named.setdefault(split, []).append(file)
    return named


def _natural_order(file: Source) -> list[str | int]:
    parts = re.split(r"([0-9]+)", str(file).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _listed(files: Sequence[Source]) -> str:
    more = f" and {len(files) - _MAX_FILES_LISTED} more" if len(files) > _MAX_FILES_LISTED else ""
    return ", ".join(map(str, files[:_MAX_FILES_LISTED])) + more
