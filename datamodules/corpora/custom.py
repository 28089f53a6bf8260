"""The user's own dialogues: `__eou__` text, JSON Lines, or CSV and TSV."""

from itertools import islice

from datamodules.corpora import custom_json, custom_table
from datamodules.corpora.conversations import to_dialogues
from datamodules.corpora.custom_options import CustomOptions
from datamodules.corpora.eou import EOU, has_eou, read_eou
from datamodules.corpora.faults import requested_languages
from datamodules.corpora.sources import Source, list_sources
from datamodules.corpora.split_files import data_files, files_by_split
from datamodules.corpora.splits import complete_splits
from datamodules.dialogue import Corpus, Dialogue, ReadRequest
from retort_core.errors import UserError
from retort_core.tables import HEADER_SEARCH_LINES

__all__ = ["CustomOptions", "read"]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")


def read(request: ReadRequest, options: CustomOptions) -> Corpus:
    root = request.root
    if root is None:
        raise UserError("data=custom needs data.root: a file of dialogues, or a folder with one per split.")
    requested_languages(request, [options.language], "this corpus", " data.language names its language.")
    files = data_files(list_sources(root), root, [".txt", *_JSON_SUFFIXES, *_TABLE_SUFFIXES])
    found = {split: read_file(source, options) for split, source in files_by_split(files, root).items()}
    return complete_splits(found, request.split_seed, str(root))


def read_file(source: Source, options: CustomOptions) -> list[Dialogue]:
    layout = _layout(source, options)
    if layout == "eou":
        if options.respond_as is not None:
            raise UserError(f"data.respond_as is set, but {source} is __eou__ text, which names no speakers.")
        dialogues = list(read_eou(source, options.language))
    else:
        reader = custom_json if layout == "json" else custom_table
        dialogues = list(to_dialogues(reader.read_conversations(source, options), source, options))
    if not dialogues:
        raise UserError(f"{source} holds no dialogues.")
    if options.persona_key is not None and not any(dialogue.has_persona for dialogue in dialogues):
        raise UserError(
            f"data.persona_key is {options.persona_key}, but no dialogue of {source} has text there."
        )
    return dialogues


def _layout(source: Source, options: CustomOptions) -> str:
    if source.suffix in _JSON_SUFFIXES:
        return "json"
    if source.suffix in _TABLE_SUFFIXES:
        return "table"
    # Spreadsheets save tables as .txt too, so any other name is judged by the content.
    head = list(islice(source.lines(), HEADER_SEARCH_LINES))
    if "".join(head).lstrip().startswith(("{", "[")) and not any(map(_is_eou_line, head)):
        return "json"
    if custom_table.has_header(head, options):
        return "table"
    if has_eou(source) or not "".join(head).strip():
        return "eou"
    raise UserError(
        f"{source} has no __eou__ between utterances, is not JSON, and has no header with the columns "
        f"{options.dialogue_column} and {options.text_column}, "
        f"or {options.context_column} and {options.response_column}."
    )


def _is_eou_line(line: str) -> bool:
    """Tells `[laughs] Hi __eou__ Hello` from JSON that has the marker inside a string."""
    return bool(EOU.search(line)) and not line.lstrip().startswith(('{"', '["', "[{", '"'))
