"""Tells which of a folder's files is the train, valid or test split, by their names."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from datamodules.corpora.sources import Source, nearest, split_in_name
from retort_core.errors import UserError

log = logging.getLogger(__name__)

_DOCUMENTS = ("readme", "license", "licence", "citation", "dataset_info", "dataset_dict")
_FILES_NAMED = 5
# Hugging Face's `train-00000-of-00002`, which may end in a hash, and its `train/0000`.
_SHARD = re.compile(r"-(\d+)-of-(\d+)(-[0-9a-f]+)?|^\d+(?=\.parquet$)")


def data_files(sources: Sequence[Source], root: Path, suffixes: Sequence[str]) -> list[Source]:
    """The sources that may hold dialogues. A file that the user named counts, whatever it is called."""
    if list(sources) == [Source(root.expanduser())]:
        return list(sources)
    files = [each for each in sources if each.suffix in suffixes and not each.name.startswith(_DOCUMENTS)]
    if not files:
        raise UserError(f"data.root: {root} holds no file that ends in {', '.join(suffixes)}.")
    return files


def shards_by_split(files: Sequence[Source], root: Path) -> dict[str, list[Source]]:
    """`files_by_split`, where a file may come in numbered parts."""
    wholes: dict[tuple[tuple[str, ...], str], list[Source]] = {}
    for file in files:
        wholes.setdefault((file.folder, _SHARD.sub("", file.name)), []).append(file)
    shards = {parts[0]: parts for parts in wholes.values()}
    chosen = {split: shards[first] for split, first in files_by_split(list(shards), root).items()}
    for parts in chosen.values():
        numbered = _SHARD.search(parts[0].name)
        if numbered is None:
            nearest(parts)  # refuses a plain and a gzipped file of one name
        elif numbered[2] and len(parts) != int(numbered[2]) and len(files) > 1:
            raise UserError(f"{parts[0]} is one of {int(numbered[2])} parts, and {root} has {len(parts)}.")
    return chosen


def files_by_split(files: Sequence[Source], root: Path) -> dict[str, Source]:
    """One file per split that is there. A lone file counts as train, from which the rest is carved."""
    if len(files) == 1:
        return {"train": files[0]}
    by_name = {file: split_in_name(file.name) for file in files}
    named: dict[str, list[Source]] = {}
    for file in files:
        is_below_root = len(file.folder) > len(root.expanduser().parts)
        by_folder = is_below_root and not any(by_name.values()) and split_in_name(file.folder[-1].lower())
        if split := by_name[file] or by_folder:
            named.setdefault(split, []).append(file)
    if not named:
        raise UserError(
            f"data.root: {root} holds several files ({_listed(files)}), and none has train, valid or test "
            "in its name. Name them so, or set data.root to one file."
        )
    chosen = {split: nearest(candidates) for split, candidates in named.items()}
    if unused := [file for file in files if file not in chosen.values()]:
        log.warning(
            "Not read, since one file is taken for each of train, valid and test: %s.", _listed(unused)
        )
    return chosen


def _listed(files: Sequence[Source]) -> str:
    more = f" and {len(files) - _FILES_NAMED} more" if len(files) > _FILES_NAMED else ""
    return ", ".join(map(str, files[:_FILES_NAMED])) + more
