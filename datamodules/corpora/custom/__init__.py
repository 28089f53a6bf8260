"""The user's own dialogues: lines of text, JSON, tables or Parquet."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from datamodules.corpora.custom.conversations import DialogueMaker, TreeDialogue, plain_dialogues, unfolded
from datamodules.corpora.custom.files import UserFile
from datamodules.corpora.custom.options import ANY_SPEAKER, CustomOptions
from datamodules.corpora.custom.trees import MAX_SHARED_TURNS
from datamodules.corpora.faults import requested_languages
from datamodules.corpora.file_formats import FORMAT_OF_SUFFIX
from datamodules.corpora.sources import Source, list_sources
from datamodules.corpora.split_files import data_files, shards_by_split
from datamodules.corpora.splits import complete_splits
from datamodules.dialogue import Corpus, Dialogue, ReadRequest
from retort_core.errors import UserError

__all__ = ["CustomOptions", "read"]

log = logging.getLogger(__name__)


def read(request: ReadRequest, options: CustomOptions) -> Corpus:
    root = request.root
    if root is None:
        raise UserError("data=custom needs data.root: a file of dialogues, or a folder with one per split.")
    requested_languages(request, [options.language], "this corpus", " data.language names its language.")
    files = data_files(list_sources(root), root, [".txt", *FORMAT_OF_SUFFIX])
    found = {
        split: [dialogue for shard in shards for dialogue in _with_whole_trees(shard, options)]
        for split, shards in shards_by_split(files, root).items()
    }
    corpus = complete_splits(found, request.split_seed, str(root), request.for_testing)
    if trees := [each for each in chain(*found.values()) if isinstance(each, TreeDialogue)]:
        note = f"Reply trees: {len(trees):,}. Each was kept in one split, and its branches are its dialogues."
        if cut := sum(tree.cut_branches for tree in trees):
            note += f" Deep branches that keep only the {MAX_SHARED_TURNS} messages above them: {cut:,}."
        log.info("%s", note)
        corpus.notes.append(note)
        corpus.splits = {split: unfolded(dialogues) for split, dialogues in corpus.splits.items()}
    return corpus


def read_file(source: Source, options: CustomOptions) -> list[Dialogue]:
    return unfolded(_with_whole_trees(source, options))


@contextmanager
def _without_collector() -> Iterator[None]:
    """Dialogues hold no cycles, and searching them for some takes a quarter of the time to read them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collector()
def _with_whole_trees(source: Source, options: CustomOptions) -> list[Dialogue]:
    file, dialogues = UserFile(source, options), None
    if file.format == "text" and options.respond_as in (None, ANY_SPEAKER) and not options.pause:
        dialogues = plain_dialogues((turns for _, turns in file.lines()), options.language)
    if dialogues is None:
        dialogues = list(DialogueMaker(file.source, options).dialogues(file.conversations()))
    if not dialogues:
        raise UserError(f"{source} holds no dialogues.")
    for key in ("persona_key", "grounding_key"):
        if options.is_set(key) and not any(dialogue.grounded for dialogue in unfolded(dialogues)):
            raise UserError(f"data.{key} is {getattr(options, key)}, but {source} has no text there.")
    return dialogues
