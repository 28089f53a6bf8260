"""Detection of each file's format, and reading of its conversations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from datamodules.corpora.custom.layouts import KNOWN_NAMES
from datamodules.corpora.custom.messages import Conversation, Message
from datamodules.corpora.custom.options import NO_COLUMN, CustomOptions
from datamodules.corpora.custom.parlai import read_episodes
from datamodules.corpora.custom.records import RecordReader
from datamodules.corpora.custom.selection import names_in_select
from datamodules.corpora.custom.speakers import with_names
from datamodules.corpora.custom.times import TimeOrder
from datamodules.corpora.custom.trees import marked_as_tree
from datamodules.corpora.custom.values import shown
from datamodules.corpora.eou import lines_with_separator, split_lines, split_turns
from datamodules.corpora.file_formats import (
    FORMAT_OF_SUFFIX,
    Record,
    arrow_records,
    json_records,
    parquet_records,
)
from datamodules.corpora.sources import JoinedFiles, Source
from retort_core.errors import UserError
from retort_core.json_values import starts_like_json
from retort_core.lines import MAX_UNPACKED_BYTES, count_to_last_nonblank
from retort_core.tables import HEADER_SEARCH_LINES, Header, find_header, rows_below

_QUOTES_ADVICE = (
    " Set data.quotes=true to accept the table as it is, or data.quotes=false to treat quotes as ordinary "
    "text."
)
_LINE_CHOICES = """Choose the setting that describes the file:
  one dialogue per line: data.separator=tab, or the marker between its turns
  a table with a header: data.format=table
  ConvAI2's numbered lines: data.format=convai2
  ParlAI's lines, with text and labels fields: data.format=parlai"""


class UserFiles:
    """The files of one split, read in order as one file, so a dialogue may continue in the next file."""

    def __init__(
        self, sources: Sequence[Source], options: CustomOptions, needs_responses: bool = True
    ) -> None:
        """Detect the formats. `needs_responses` is false if the files hold only contexts, to be answered."""
        files = tuple(replace(source, encoding=options.encoding, keeps_nul=True) for source in sources)
        self.source, self.options = JoinedFiles(files[0].path, files=files), options
        self.needs_responses = needs_responses
        self.reader = RecordReader(self.source, options, needs_responses)
        # Each file is keyed by an offset, which is added to its line numbers to make them unique.
        self._files = {
            index * JoinedFiles.STRIDE: _File(file, self.reader) for index, file in enumerate(files)
        }
        first, *other_files = self._files.values()
        self.format = first.format
        if mismatched := next(
            (file for file in other_files if (file.format == "text") != (self.format == "text")), None
        ):
            raise UserError(
                f"{first.source} has the format {first.format} and {mismatched.source} has the format "
                f"{mismatched.format}, so they cannot be read together. Narrow data.root, or set data.format."
            )

    def conversations(self) -> Iterator[Conversation]:
        """Yield the conversations, with speakers assigned and messages in order."""
        files = self._files.items()
        conversations: Iterator[Conversation]
        if self.format in ("convai2", "parlai"):
            is_numbered = self.format == "convai2"
            conversations = chain(*(read_episodes(file.source, is_numbered, start) for start, file in files))
        elif self.format == "text":
            conversations = (
                Conversation(line, [Message(line, turn) for turn in turns]) for line, turns in self.lines()
            )
        else:
            records = (
                (start + line, value, section)
                for start, file in files
                for line, value, section in file.records()
            )
            conversations = map(marked_as_tree, self.reader.conversations(records))
        if self.options.speaker_column != NO_COLUMN:
            conversations = with_names(conversations, self.options)
        return TimeOrder(self.source, self.options).apply(conversations, self.needs_responses)

    def lines(self) -> Iterator[tuple[int, tuple[str, ...]]]:
        """Yield each line's number and turns. This is only for the format `text`."""
        return ((start + line, turns) for start, file in self._files.items() for line, turns in file.lines())


class _File:
    """One file, with its format and its lines or records."""

    def __init__(self, source: Source, reader: RecordReader) -> None:
        self.source, self._reader = source, reader
        self.options = options = reader.options
        settings = ("text_column", "context_column", "response_column", "speaker_column", "turn_column")
        columns = [getattr(options, setting) for setting in (*settings, "messages_key")]
        if options.group_column:
            columns += options.group_column.split(",")
        # The column names by which a line is recognised as a header.
        self._names = [*options.dialogue_column.split(","), *columns, *names_in_select(options), *KNOWN_NAMES]
        self.format = self._format()

    def lines(self) -> Iterator[tuple[int, tuple[str, ...]]]:
        """Return the turns on each line of a text file. If no responses are needed, 0 or 1 turns suffice."""
        source, separator = self.source, self.options.separator_pattern
        if self.options.select is not None:
            raise UserError(f"data.select is set, but {source} is text, which has no records.")
        if not self._reader.needs_responses:
            lines = list(source.lines())
            turns = (tuple(split_turns(line, separator)) for line in lines[: count_to_last_nonblank(lines)])
            return enumerate(turns, 1)
        head = [line for line in self._head() if line.strip()]
        if head and not any(map(separator.search, head)):
            raise UserError(
                f"{source} has no {self.options.separator} between turns. It starts: {shown(head[0])}\n"
                f"{_LINE_CHOICES}"
            )
        return split_lines(lines_with_separator(source, separator), source, separator)

    def _head(self) -> list[str]:
        return list(islice(self.source.lines(longest=MAX_UNPACKED_BYTES), HEADER_SEARCH_LINES))

    def _format(self) -> str:
        if self.options.is_set("format"):
            return self.options.format
        if (by_suffix := FORMAT_OF_SUFFIX.get(self.source.suffix)) in ("json", "parquet", "arrow"):
            return str(by_suffix)
        # Spreadsheets save tables as .txt too, and a .tsv file may be lines of turns with no header.
        head = self._head()
        if by_suffix is None and starts_like_json("".join(head)):
            return "json"
        header = find_header(head, self._names, self._has_dialogue_columns)
        if header and self._has_dialogue_columns(header):
            return "table"
        if header and any(map(header.column, self._names)) and header.has_plain_names:
            return "table" if by_suffix or len(header.names) > 1 else "text"
        has_turn_separator = any(map(self.options.separator_pattern.search, head))
        return "table" if by_suffix and not has_turn_separator else "text"

    def records(self) -> Iterator[Record]:
        if self.format == "json":
            return json_records(self.source, self._reader.holds_records)
        if self.format == "parquet":
            return parquet_records(self.source)
        if self.format == "arrow":
            return arrow_records(self.source)
        lines = list(self.source.lines(longest=MAX_UNPACKED_BYTES))
        if (header := find_header(lines, self._names, self._has_dialogue_columns)) is None:
            return iter(())
        if not header.has_plain_names and not any(map(header.column, self._names)):
            raise UserError(
                f"{self.source.at(header.start + 1)}: a table needs a header that names its columns, not "
                f"{shown(lines[header.start])}. If each line is a dialogue, set data.separator to tab or to "
                "the marker between its turns."
            )
        header.refuse_duplicate_columns(self._names, str(self.source))
        return rows_below(header, lines, str(self.source), self.options.quotes, _QUOTES_ADVICE)

    def _has_dialogue_columns(self, header: Header) -> bool:
        layout = self._reader.layout(header.names)
        return bool(layout.is_utterance or (layout.context and (layout.response or layout.chosen)))
