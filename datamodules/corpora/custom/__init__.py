"""The user's own dialogues: lines of text, JSON, tables or Parquet."""

from datamodules.corpora.custom.conversations import to_dialogues
from datamodules.corpora.custom.files import UserFile
from datamodules.corpora.custom.options import CustomOptions
from datamodules.corpora.custom.records import UnknownLayout
from datamodules.corpora.eou import read_eou
from datamodules.corpora.faults import requested_languages
from datamodules.corpora.file_formats import FORMAT_OF_SUFFIX
from datamodules.corpora.sources import Source, list_sources
from datamodules.corpora.split_files import data_files, shards_by_split
from datamodules.corpora.splits import complete_splits
from datamodules.dialogue import Corpus, Dialogue, ReadRequest
from retort_core.errors import UserError

__all__ = ["CustomOptions", "read"]


def read(request: ReadRequest, options: CustomOptions) -> Corpus:
    root = request.root
    if root is None:
        raise UserError("data=custom needs data.root: a file of dialogues, or a folder with one per split.")
    requested_languages(request, [options.language], "this corpus", " data.language names its language.")
    files = data_files(list_sources(root), root, [".txt", *FORMAT_OF_SUFFIX])
    found = {
        split: [dialogue for shard in shards for dialogue in read_file(shard, options)]
        for split, shards in shards_by_split(files, root).items()
    }
    return complete_splits(found, request.split_seed, str(root), request.for_testing)


def read_file(source: Source, options: CustomOptions) -> list[Dialogue]:
    file = UserFile(source, options)
    with file.hinting():
        if (file_format := file.format()) == "text":
            dialogues = _read_text(file)
        else:
            dialogues = list(to_dialogues(file.conversations(file_format), source, options))
    if not dialogues:
        raise UserError(f"{source} holds no dialogues.")
    if options.persona_key is not None and not any(dialogue.has_persona for dialogue in dialogues):
        raise UserError(
            f"data.persona_key is {options.persona_key}, but no dialogue of {source} has text there."
        )
    return dialogues


def _read_text(file: UserFile) -> list[Dialogue]:
    source, options = file.source, file.options
    if options.respond_as is not None or options.select is not None:
        key, lack = (
            ("respond_as", "names no speakers") if options.respond_as else ("select", "has no records")
        )
        raise UserError(
            f"data.{key} is set, but {source} is text with a dialogue on each line, which {lack}."
        )
    head = [line for line in file.head() if line.strip()]
    if head and not any(map(options.between_turns.search, head)):
        raise UnknownLayout(
            f"{source} has no {options.separator} between utterances (data.separator), is not JSON, and has "
            f"no header with the columns {options.dialogue_column} and {options.text_column}, "
            f"or {options.context_column} and {options.response_column}."
        )
    return list(read_eou(source, options.language, options.between_turns))
