"""Tells which of a folder's files is the train, valid or test split, by their names."""

import logging
from collections.abc import Sequence
from pathlib import Path

from datamodules.corpora.sources import Source, nearest, split_in_name
from retort_core.errors import UserError

log = logging.getLogger(__name__)

_DOCUMENTS = ("readme", "license", "licence", "citation")
_FILES_NAMED = 5


def data_files(sources: Sequence[Source], root: Path, suffixes: Sequence[str]) -> list[Source]:
    """The sources that may hold dialogues. A file that the user named counts, whatever it is called."""
    if list(sources) == [Source(root.expanduser())]:
        return list(sources)
    files = [each for each in sources if each.suffix in suffixes and not each.name.startswith(_DOCUMENTS)]
    if not files:
        raise UserError(f"data.root: {root} holds no file that ends in {', '.join(suffixes)}.")
    return files


def files_by_split(files: Sequence[Source], root: Path) -> dict[str, Source]:
    """One file per split that is there. A lone file counts as train, from which the rest is carved."""
    if len(files) == 1:
        return {"train": files[0]}
    named: dict[str, list[Source]] = {}
    for file in files:
        if split := split_in_name(file.name):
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
