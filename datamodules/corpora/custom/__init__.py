"""Reader for `data=custom`: the user's dialogues as text, JSON, a table, Parquet or Arrow.

A group is a set of dialogues that must stay in one split, such as the branches of one reply tree.
"""

import gc
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from datamodules.corpora.custom.conversations import DialogueMaker, plain_dialogues
from datamodules.corpora.custom.files import UserFiles
from datamodules.corpora.custom.options import ANY_SPEAKER, CustomOptions
from datamodules.corpora.custom.trees import MAX_SHARED_TURNS
from datamodules.corpora.faults import require_languages
from datamodules.corpora.file_formats import FORMAT_OF_SUFFIX
from datamodules.corpora.sources import Source, list_sources
from datamodules.corpora.split_files import data_files, shards_by_split
from datamodules.corpora.splits import complete_splits, grouped_by_prompt
from datamodules.dialogue import Corpus, Dialogue, ReadRequest
from retort_core.errors import UserError

__all__ = ["CustomOptions", "read"]

log = logging.getLogger(__name__)


class _SplitContents(NamedTuple):
    """The result of reading one split's files."""

    dialogues: list[Dialogue]
    trees: int  # the number of reply trees
    cut_branches: int  # the number of branches whose oldest messages were dropped
    unread_settings: list[str]  # the `data.*` settings whose column was never read from these files


def read(request: ReadRequest, options: CustomOptions) -> Corpus:
    return _read(request, options, has_test_split=True)


def read_without_test_split(request: ReadRequest, options: CustomOptions) -> Corpus:
    """Read the files of `data.preferences`, which give only a training and a validation split."""
    return _read(request, options, has_test_split=False)


def _read(request: ReadRequest, options: CustomOptions, has_test_split: bool) -> Corpus:
    root = request.root
    if root is None:
        raise UserError(
            "data=custom needs data.root. Set it to a file of dialogues, or to a folder with one file per "
            "split."
        )
    require_languages(
        request, [options.language], "this corpus", " Set data.language to the language of its text."
    )
    files = data_files(list_sources(root), root, [".txt", *FORMAT_OF_SUFFIX])
    readings = {split: _read_files(shards, options) for split, shards in shards_by_split(files, root).items()}
    # A run can be tested on new files, which need not have the columns that its saved settings name.
    if not request.for_testing:
        _refuse_unread_columns(readings.values(), options, root)
    splits = {split: reading.dialogues for split, reading in readings.items()}
    user_set_group_column = options.requires_column("group_column")
    if (
        options.pause
        and not user_set_group_column
        and len({dialogue.group for dialogue in chain(*splits.values())}) == 1
    ):
        # data.pause divided one long chat. As a single group, its dialogues could not go to different splits.
        splits = _without_groups(splits)
    if not has_test_split:
        splits["test"] = []
    title = "The corpus" if has_test_split else "data.preferences"
    corpus = complete_splits(
        _with_prompt_groups(splits), request.split_seed, str(root), request.for_testing, title
    )
    if not user_set_group_column and not any(map(_repeats_a_group, splits.values())):
        # Group ids that never repeat within a split only number the records, and may restart in each split.
        corpus.splits = _with_prompt_groups(_without_groups(corpus.splits))
    if trees := sum(reading.trees for reading in readings.values()):
        note = f"Reply trees: {trees:,}. Each branch is one dialogue, and each tree was kept in one split."
        if cut := sum(reading.cut_branches for reading in readings.values()):
            note += f" Branches whose earlier context was truncated to {MAX_SHARED_TURNS} messages: {cut:,}."
        log.info("%s", note)
        corpus.notes.append(note)
    return corpus


def read_file(source: Source, options: CustomOptions) -> list[Dialogue]:
    return _read_files([source], options).dialogues


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, which takes a quarter of the reading time. Dialogues have no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def _read_files(sources: Sequence[Source], options: CustomOptions) -> _SplitContents:
    files, dialogues = UserFiles(sources, options), None
    maker = DialogueMaker(files.source, options)
    if files.format == "text" and options.respond_as in (None, ANY_SPEAKER) and not options.pause:
        dialogues = plain_dialogues((turns for _, turns in files.lines()), options.language)
    if dialogues is None:
        dialogues = list(maker.dialogues(files.conversations()))
    if not dialogues:
        raise UserError(f"{files.source} holds no dialogues.")
    if options.is_set("grounding_key") and not any(dialogue.grounded for dialogue in dialogues):
        raise UserError(
            f"data.grounding_key is {options.grounding_key}, but {files.source} has no text in that field."
        )
    return _SplitContents(dialogues, maker.trees, maker.cut_branches, files.reader.unread_settings)


def _refuse_unread_columns(readings: Collection[_SplitContents], options: CustomOptions, root: Path) -> None:
    for setting in options.settings_requiring_columns:
        if all(setting in reading.unread_settings for reading in readings):
            raise UserError(
                f"data.{setting} is {getattr(options, setting)}, but {root} has no such field, or its "
                "records' layout does not use the field. Correct the name, remove the setting, or "
                "rearrange the records with data.select."
            )


def _without_groups(splits: dict[str, list[Dialogue]]) -> dict[str, list[Dialogue]]:
    return {
        split: [
            dialogue if dialogue.group is None else replace(dialogue, group=None) for dialogue in dialogues
        ]
        for split, dialogues in splits.items()
    }


def _with_prompt_groups(splits: dict[str, list[Dialogue]]) -> dict[str, list[Dialogue]]:
    return {split: grouped_by_prompt(dialogues) for split, dialogues in splits.items()}


def _repeats_a_group(dialogues: Sequence[Dialogue]) -> bool:
    groups = [dialogue.group for dialogue in dialogues if dialogue.group is not None]
    return len(set(groups)) < len(groups)
