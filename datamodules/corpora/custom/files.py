"""One file of the user's: its format, and its conversations."""

import logging
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice

from datamodules.corpora.custom import hints
from datamodules.corpora.custom.conversations import Conversation
from datamodules.corpora.custom.layouts import KNOWN_NAMES
from datamodules.corpora.custom.options import CustomOptions
from datamodules.corpora.custom.parlai import read_convai2, read_parlai
from datamodules.corpora.custom.records import RecordReader, UnknownLayout
from datamodules.corpora.file_formats import (
    FORMAT_OF_SUFFIX,
    Record,
    json_records,
    parquet_records,
    table_records,
)
from datamodules.corpora.sources import Source
from retort_core.errors import UserError
from retort_core.json_values import starts_like_json
from retort_core.lines import MAX_UNPACKED_BYTES, Undecodable
from retort_core.tables import HEADER_SEARCH_LINES, Header, find_header, fold_name

_RECORDS_SAMPLED = 50


class UserFile:
    def __init__(self, source: Source, options: CustomOptions, needs_responses: bool = True) -> None:
        self.source, self.options = replace(source, encoding=options.encoding), options
        self.reader = RecordReader(self.source, options, needs_responses)

    def head(self) -> list[str]:
        return list(islice(self.source.lines(longest=MAX_UNPACKED_BYTES), HEADER_SEARCH_LINES))

    def format(self) -> str:
        named = (
            self.options.format if self.options.is_set("format") else FORMAT_OF_SUFFIX.get(self.source.suffix)
        )
        if named and (named != "table" or self.options.is_set("format")):
            return named
        # Spreadsheets save tables as .txt too, and a .tsv file may be lines of turns with no header.
        head = self.head()
        if named is None and starts_like_json("".join(head)):
            return "json"
        header = self._header(head)
        if header is not None and self._fits(header):
            return "table"
        if header is not None and any(map(header.column, self._names())) and header.has_plain_names:
            return "table" if named or len(header.names) > 1 else "text"
        is_divided = any(map(self.options.between_turns.search, head))
        return "table" if named and not is_divided else "text"

    def records(self, file_format: str) -> Iterator[Record]:
        if file_format == "json":
            return json_records(self.source, self.reader.holds_records)
        if file_format == "parquet":
            return parquet_records(self.source)
        lines = list(self.source.lines())
        if (header := self._header(lines)) is None:
            return iter(())
        if not header.has_plain_names and not any(map(header.column, self._names())):
            raise UnknownLayout(
                f"{self.source.at(header.start + 1)}: a table needs a header that names its columns."
            )
        header.refuse_twins(self._names(), str(self.source))
        return table_records(self.source, header, lines)

    def conversations(self, file_format: str) -> Iterator[Conversation]:
        if file_format in ("convai2", "parlai"):
            return (read_convai2 if file_format == "convai2" else read_parlai)(self.source)
        return self.reader.conversations(self.records(file_format))

    @contextmanager
    def hinting(self) -> Iterator[None]:
        """Adds to a refusal the settings that would mend it."""
        try:
            yield
        except Undecodable as error:
            raise UserError(
                f"{error} Or name its encoding, as in data.encoding=gbk or data.encoding=cp1252."
            ) from error
        except UnknownLayout as error:
            raise UserError(f"{error}{self._hint()}") from error

    def _names(self) -> list[str]:
        own = self.options
        columns = (
            own.text_column,
            own.context_column,
            own.response_column,
            own.speaker_column,
            own.turn_column,
        )
        return [*own.dialogue_column.split(","), *columns, own.messages_key, *KNOWN_NAMES]

    def _fits(self, header: Header) -> bool:
        layout = self.reader.layout(header.names)
        return bool(layout.dialogue_id or (layout.context and layout.response))

    def _header(self, lines: list[str]) -> Header | None:
        return find_header(lines, self._names(), self._fits)

    def _hint(self) -> str:
        logging.disable(logging.WARNING)  # of the readings that are only tried
        try:
            working = next(filter(self._finds_an_exchange, self._guesses()), {})
        finally:
            logging.disable(logging.NOTSET)
        words = [
            f"data.{key}={value}"
            for key, value in working.items()
            if fold_name(value) != fold_name(getattr(self.options, key) or "")
        ]
        return f" Try: {shlex.join(words)}" if words else ""

    def _finds_an_exchange(self, guess: hints.Settings) -> bool:
        try:
            options = replace(self.options, **{"select": None, **guess})  # type: ignore[arg-type]
            return UserFile(self.source, options, self.reader.needs_responses)._has_an_exchange()
        except UserError:
            return False

    def _guesses(self) -> Iterable[hints.Settings]:
        file_format = self.format()
        with suppress(UserError):
            if file_format == "text" and (header := self._header(self.head())) and header.has_plain_names:
                as_table = hints.for_records(self._sample("table"))
                yield from ({"format": "table", **own} for own in as_table)
            elif file_format != "text":
                yield from hints.for_records(self._sample(file_format))
        if file_format in ("text", "table"):
            yield from hints.for_lines(self.head())

    def _sample(self, file_format: str) -> list[object]:
        return [record.value for record in islice(self.records(file_format), _RECORDS_SAMPLED)]

    def _has_an_exchange(self) -> bool:
        if (file_format := self.format()) == "text":
            return any(map(self.options.between_turns.search, self.head()))
        if file_format in ("convai2", "parlai"):
            conversations = self.conversations(file_format)
        else:
            conversations = self.reader.conversations(islice(self.records(file_format), _RECORDS_SAMPLED))
        return any(len(own.messages) > 1 for own in islice(conversations, _RECORDS_SAMPLED))
