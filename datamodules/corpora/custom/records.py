"""Records become conversations in one way, whether they come from JSON, a table or Parquet."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from jmespath.exceptions import JMESPathError

from datamodules.corpora.custom.layouts import Layout
from datamodules.corpora.custom.message_fields import MessageReader, is_learnt
from datamodules.corpora.custom.messages import Conversation
from datamodules.corpora.custom.options import NO_COLUMN, CustomOptions
from datamodules.corpora.custom.pairs import PairReader
from datamodules.corpora.custom.utterance_rows import UtteranceRows
from datamodules.corpora.custom.values import BadRecord, fields_shown, list_in, shown, structure_in, text_of
from datamodules.corpora.faults import warn_about_lines
from datamodules.corpora.file_formats import Record
from datamodules.corpora.sources import Source
from retort_core.errors import UserError

log = logging.getLogger(__name__)

_RECORDS_WATCHED = 1_000  # for fields that go unused
_CHOICES = """Say where the dialogue is:
  a list of turns: data.messages_key=FIELD
  turns in one text: data.text_column=FIELD, with data.separator=newline, tab or a marker
  a context and its response: data.context_column=FIELD data.response_column=FIELD
  one message: data.text_column=FIELD, with data.dialogue_column=FIELD for its dialogue, or
    data.parent_column=FIELD for the message that it answers, or data.pause=6h to divide one long chat
  further down: data.select, with a JMESPath expression"""


class RecordReader:
    def __init__(self, source: Source, options: CustomOptions, needs_responses: bool) -> None:
        """Without `needs_responses`, a pair gives only its context, and one text is a dialogue."""
        self.source, self.options = source, options
        self._reader = MessageReader(options, needs_responses)
        self._pairs, self._rows = PairReader(self._reader), UtteranceRows(source, self._reader)
        self._unselected: list[int] = []
        self._first_root: tuple[int, str] | None = None  # its line, and its fault if there is no tree
        self.layout = self._reader.layout

    def holds_records(self, items: list[Any]) -> bool:
        """As opposed to the utterances or messages of one dialogue."""
        if not items or not isinstance(items[0], dict):
            return bool(items) and isinstance(items[0], list)
        layout = self.layout(items[0])
        is_message = layout.speaker or (layout.text and self._turns_in(items[0][layout.text]) is None)
        if layout.holds_dialogue or self._is_struct_of_lists(items[0], layout) or not is_message:
            return True
        return bool(layout.id) and any(isinstance(item, dict) and self.layout(item).parent for item in items)

    def conversations(self, records: Iterable[Record]) -> Iterator[Conversation]:
        count, first = 0, None
        for count, record in enumerate(records, 1):
            self._reader.watching, first = count <= _RECORDS_WATCHED, first or record
            try:
                for value in self._selected(record):
                    grounding = self._grounding(value)
                    if not grounding and value is not record.value:
                        grounding = self._grounding(record.value)
                    if (conversation := self._conversation(record, value, grounding)) is not None:
                        yield conversation._replace(grounding=grounding) if grounding else conversation
            except BadRecord as fault:
                raise UserError(f"{self.source.at(record.line)}: {fault}.") from None
        if first and len(self._unselected) == count:
            sample = fields_shown(first.value) if isinstance(first.value, dict) else f" {shown(first.value)}"
            raise UserError(
                f"{self.source}: data.select={self.options.select} finds nothing in it. "
                f"Its first record has:{sample.rstrip()}"
            )
        if self._first_root and not self._rows.has_parents:
            raise UserError(f"{self.source.at(self._first_root[0])}: {self._first_root[1]}.")
        yield from self._rows.conversations()
        self._report()

    def _selected(self, record: Record) -> list[Any]:
        if self.options.selection is None:
            return [record.value]
        try:
            value = self.options.selection.search(record.value)
        except JMESPathError as error:
            raise BadRecord(f"data.select cannot be applied: {error}") from error
        if not value:
            self._unselected.append(record.line)
            return []
        if isinstance(record.value, dict) and value is not record.value:
            self._note_unused(
                record.value, *(name for name in record.value if name in str(self.options.select))
            )
        items = list_in(value)
        return items if items and self.holds_records(items) else [value]

    def _conversation(self, record: Record, value: Any, grounding: str) -> Conversation | None:
        """None for a wrong pair, and for one utterance, which waits for the rest of its dialogue."""
        line = record.line
        if not isinstance(value, dict):
            return self._of_turns(line, value)
        layout = self.layout(value)
        if layout.chosen and value[layout.chosen] and not isinstance(value[layout.chosen], bool | int):
            self._note_unused(value, layout.messages, *layout.pair_fields)
            return self._pairs.conversation(line, value, layout)
        has_other_layout = layout.is_utterance or layout.is_pair
        if layout.messages and not (has_other_layout and list_in(value[layout.messages]) is None):
            self._note_unused(value, layout.messages)
            return self._of_turns(line, value[layout.messages], value, layout)
        if self._is_struct_of_lists(value, layout):
            columns = {name: list_in(field) or field for name, field in value.items()}
            return self._of_turns(line, columns)
        is_list = layout.text and not layout.speaker and isinstance(value[layout.text], list)
        if layout.is_utterance and not is_list:
            self._note_unused(value, *layout.message_fields, layout.turn)
            self._rows.add(record, value, layout, grounding)
            return None
        if layout.is_pair:
            self._note_unused(value, *layout.pair_fields)
            return self._pairs.conversation(line, value, layout)
        if layout.text and self._reader.turns_in(value[layout.text]) is not None:
            self._note_unused(value, layout.text)
            return self._of_turns(line, value[layout.text], value, layout)
        is_tree_wanted = self.options.parent_column != NO_COLUMN and layout.lacking in (None, "parent_column")
        if layout.text and layout.id and is_tree_wanted and not self.options.is_set("dialogue_column"):
            # JSON may leave a root's parent out, so only the other records show whether this is one.
            self._first_root = self._first_root or (line, self._no_dialogue(value, layout))
            self._rows.add(record, value, layout, grounding)
            return None
        raise BadRecord(self._no_dialogue(value, layout))

    def _no_dialogue(self, record: dict[str, Any], layout: Layout) -> str:
        lack = f"{getattr(self.options, layout.lacking)} (data.{layout.lacking})" if layout.lacking else None
        return (
            f"found no {lack or 'dialogue'} in this record. Its fields are:{fields_shown(record)}{_CHOICES}"
        )

    def _turns_in(self, value: Any) -> list[Any] | None:
        try:
            return self._reader.turns_in(value)
        except BadRecord:  # it is raised again where the line is known
            return []

    def _is_struct_of_lists(self, record: dict[str, Any], layout: Layout) -> bool:
        speakers = layout.text and layout.speaker and record[layout.speaker]
        return isinstance(speakers, list) or ("[" in str(speakers) and bool(list_in(speakers)))

    def _of_turns(
        self, line: int, value: Any, record: dict[str, Any] | None = None, layout: Layout | None = None
    ) -> Conversation:
        if (items := self._reader.turns_in(value)) is None:
            raise BadRecord(
                "a dialogue must be a list of texts or messages, or a text that data.separator divides, "
                f"not {shown(value)}"
            )
        if (
            record
            and layout
            and layout.weight
            and isinstance(weights := structure_in(record[layout.weight], of_numbers=True), list)
        ):
            if len(weights) != len(items):
                raise BadRecord(f"{layout.weight} has {len(weights)} items for {len(items)} messages")
            messages = [
                message if is_learnt(weight, layout.weight) else replace(message, learnt=False)
                for item, weight in zip(items, weights, strict=True)
                for message in self._reader.messages(line, [item])
            ]
        else:
            messages = self._reader.messages(line, items)
        return Conversation(line, messages, has_id=bool(layout and layout.dialogue_id))

    def _grounding(self, record: Any) -> str:
        if not isinstance(record, dict):
            return ""
        layout, texts = self.layout(record), []
        if not (layout.persona or layout.grounding):
            return ""
        for name in (layout.persona, layout.grounding):
            # A `system` that is no text is something else, such as the number of a system under test.
            if name and (
                self.options.persona_key or name == layout.grounding or isinstance(record[name], str)
            ):
                parts = [record[name]] if (items := list_in(record[name])) is None else items
                texts.append(" ".join(text_of(part).strip() for part in parts).strip())
        return "\n\n".join(dict.fromkeys(filter(None, texts)))

    def _note_unused(self, record: dict[str, Any], *used: str | None) -> None:
        if self._reader.watching:
            layout = self.layout(record)
            self._reader.note_unused(record, *used, layout.persona, layout.grounding, *layout.dialogue_id)

    def _report(self) -> None:
        source = self.source
        warn_about_lines(source, self._reader.with_other_parts, "parts that are not text were left out.")
        warn_about_lines(source, self._unselected, "left out, since data.select finds nothing there.")
        if self._pairs.wrong:
            log.info("%s: pairs labelled 0 or false were left out: %s.", source, f"{self._pairs.wrong:,}")
        if unused := ", ".join(map(str, self._reader.unused)):
            log.info("%s: these fields hold text and were not read: %s.", source, unused[:200])
