"""Conversion of records to conversations, which is the same for JSON, tables, Parquet and Arrow.

A record is one JSON value or table row, and its `Layout` says what each field holds. Grounding is text that
the model reads before the utterances, such as a persona or a document. A group is a set of dialogues that
must stay in one split. A table may repeat its header row, and a row's `section` counts the repeats above it.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from datamodules.corpora.custom import values
from datamodules.corpora.custom.layouts import Layout
from datamodules.corpora.custom.message_fields import MessageReader
from datamodules.corpora.custom.messages import Conversation
from datamodules.corpora.custom.options import NO_COLUMN, CustomOptions
from datamodules.corpora.custom.pairs import list_response_fault, read_pair, text_list_length
from datamodules.corpora.custom.selection import selected
from datamodules.corpora.custom.utterance_rows import UtteranceRows
from datamodules.corpora.custom.values import BadRecord, Fields, fields_shown, list_in, number_of, shown
from datamodules.corpora.faults import warn_about_lines
from datamodules.corpora.file_formats import Record
from datamodules.corpora.sources import Source
from retort_core.errors import UserError
from retort_core.tables import fold_name

log = logging.getLogger(__name__)

_RECORDS_TRACKED = 1_000  # unused fields are tracked for at least this many records
_CHOICES = """Choose the settings that describe a record:
  a list of turns: data.messages_key=FIELD
  turns in one text: data.text_column=FIELD, with data.separator=newline, tab or a marker
  a context and its response: data.context_column=FIELD data.response_column=FIELD
  one message of a dialogue: data.text_column=FIELD data.dialogue_column=FIELD
  one message of a reply tree: data.text_column=FIELD data.id_column=FIELD data.parent_column=FIELD
  one message of a long chat: data.text_column=FIELD data.pause=6h
  a dialogue in a nested field: data.select, with a JMESPath expression"""


class RecordReader(MessageReader):
    def __init__(self, source: Source, options: CustomOptions, needs_responses: bool) -> None:
        """Make a reader.

        `needs_responses` is false for a file of contexts to reply to. The response of a context-response pair
        is then ignored, and a single text counts as a dialogue.
        """
        super().__init__(options, needs_responses)
        self.source, self._rows = source, UtteranceRows(source, self)
        self._unselected: list[int] = []  # the lines where data.select matches nothing
        self._wrong_responses = 0  # the number of records left out because their label is 0 or false
        self._class_label = ""  # the first label other than 0 or 1, which suggests that labels are classes
        self._no_tree_error = ""  # the error to raise if no record turns out to have a parent
        self._pair_count = 0
        self._list_lengths: list[int] = []  # the length of each response that is a list written as a string
        self._list_response_error = ""  # the error to raise if most responses are such lists
        # The settings that name a column which has not been read from any record yet.
        self.unread_settings = options.settings_requiring_columns

    def holds_records(self, items: list[Any]) -> bool:
        """Return whether a list contains records, rather than the utterances or messages of one dialogue."""
        if not items or not isinstance(first := items[0], dict):
            return bool(items) and isinstance(items[0], list)
        layout = self.layout(first)
        # A speaker field suggests a message. A `sender` field does not, because a whole thread may have one.
        is_message = layout.speaker is not None and "sender" not in layout.speaker.lower()
        with suppress(BadRecord):  # the error is raised again later, with its line number
            is_message = is_message or bool(layout.text and self.turns_in(first[layout.text]) is None)
        if not is_message or layout.messages or layout.is_utterance or layout.is_pair:
            return True
        is_tree = layout.id and any(isinstance(item, dict) and self.layout(item).parent for item in items)
        return bool(is_tree) or _is_struct_of_lists(first, layout)

    def conversations(self, records: Iterable[Record]) -> Iterator[Conversation]:
        source, count, first = self.source, 0, None
        for count, (line, record, section) in enumerate(records, 1):
            self.tracks_fields = count <= _RECORDS_TRACKED or bool(self.unread_settings)
            first = first or record
            try:
                for value in self._selected(line, record) if self.options.selection else [record]:
                    grounding = self._grounding(value) or ("" if value is record else self._grounding(record))
                    group = self.group(value) or ("" if value is record else self.group(record))
                    if conversation := self._conversation(line, value, section, grounding, group):
                        if grounding or group:
                            conversation = conversation._replace(grounding=grounding, group=group)
                        yield conversation
            except BadRecord as error:
                raise source.error(line, f"{error}.") from None
            if self.unread_settings:
                self.unread_settings = list(filter(self._is_unread, self.unread_settings))
        # One response may happen to look like a list. If most do, the column holds lists and not texts.
        if 2 * len(self._list_lengths) > self._pair_count and sum(self._list_lengths) > 1:
            raise UserError(self._list_response_error)
        if len(self._unselected) == count > 0:
            sample = fields_shown(first).rstrip() if isinstance(first, dict) else f" {shown(first)}"
            fault = (
                f"data.select={self.options.select} matches nothing in any record. The first record "
                f"has:{sample}"
            )
            raise UserError(f"{source}: {fault}")
        if self._no_tree_error and not self._rows.has_parents:
            raise UserError(self._no_tree_error)
        yield from self._rows.conversations()
        warn_about_lines(source, self.non_text_lines, "parts that are not text were left out.")
        warn_about_lines(
            source,
            self.unpaired_lines,
            "rejected replies were left out, because they are not text or answer another context.",
        )
        warn_about_lines(source, self._unselected, "left out, because data.select matches nothing there.")
        if self._wrong_responses:
            log.info(
                "%s: records labelled 0 or false were left out: %s.", source, f"{self._wrong_responses:,}"
            )
        if unused := ", ".join(map(str, self.unused)):
            log.info("%s: these fields hold text and were not read: %s.", source, unused[:200])

    def _is_unread(self, setting: str) -> bool:
        column, used = getattr(self.options, setting), set(map(fold_name, filter(None, self.used)))
        return fold_name(column) not in used and not used.issuperset(map(fold_name, column.split(",")))

    def _selected(self, line: int, record: Any) -> list[Any]:
        if not (value := selected(self.options, record)):
            self._unselected.append(line)
            return []
        if isinstance(record, dict) and value is not record:
            self.note_unused(record, *(name for name in record if name in str(self.options.select)))
        items = list_in(value)
        return items if items and self.holds_records(items) else [value]

    def _conversation(
        self, line: int, record: Any, section: int, grounding: str, group: str
    ) -> Conversation | None:
        """Return the record's conversation, or None.

        The result is None for a response that is labelled wrong, and for a single utterance, which is stored
        until its dialogue is complete.
        """
        if not isinstance(record, dict):
            return self._dialogue(line, record, {})
        layout, options = self.layout(record), self.options
        text, chosen = record.get(layout.text), record.get(layout.chosen)
        if layout.chosen and (chosen or record.get(layout.rejected)) and not isinstance(chosen, int):
            return self._pair(line, record, layout)
        has_other_layout = layout.is_utterance or layout.is_pair
        if layout.messages and not (has_other_layout and list_in(record[layout.messages]) is None):
            return self._dialogue(line, record[layout.messages], record, layout.messages)
        if _is_struct_of_lists(record, layout):
            if self.tracks_fields:
                self.used.update([layout.persona, layout.grounding, *layout.dialogue_id, *layout.group])
            return self._dialogue(line, {name: list_in(field) or field for name, field in record.items()}, {})
        # A photo or a call has no text field. If earlier rows were utterances, this row is an utterance too.
        is_textless = layout.is_placed and self._rows.has_rows and not (layout.text or layout.is_pair)
        if not (layout.is_utterance or is_textless) or (isinstance(text, list) and not layout.speaker):
            if layout.is_pair:
                return self._pair(line, record, layout)
            if self.turns_in(text) is not None:
                return self._dialogue(line, text, record, layout.text)
            # This record may be the root of a reply tree, which needs no parent field. So the error is
            # deferred, and raised only if no record turns out to have a parent.
            wants_tree = options.parent_column != NO_COLUMN and layout.lacking in (None, "parent_column")
            if not (layout.text and layout.id and wants_tree and not options.is_set("dialogue_column")):
                raise BadRecord(self._no_dialogue_error(record, layout))
            self._no_tree_error = (
                self._no_tree_error or f"{self.source.at(line)}: {self._no_dialogue_error(record, layout)}."
            )
        self.note_unused(record, *layout.message_fields, layout.turn)
        self._rows.add(line, record, layout, section, grounding, group)
        return None

    def _no_dialogue_error(self, record: Fields, layout: Layout) -> str:
        key = layout.lacking
        lack = f"{getattr(self.options, key)} (data.{key})" if key else "dialogue"
        return f"found no {lack} in this record. Its fields are:{fields_shown(record)}{_CHOICES}"

    def _dialogue(
        self, line: int, turns: Any, record: Fields, field: str | None = None
    ) -> Conversation | None:
        if (items := self.turns_in(turns)) is None:
            wanted = "a list of texts or messages, or a text that data.separator divides"
            raise BadRecord(f"a dialogue must be {wanted}, not {shown(turns)}")
        layout, parallel_lists = self.layout(record), self.per_message_lists(record, len(items))
        self.note_unused(record, field, layout.label, *parallel_lists)
        if parallel_lists:
            items = [self._with_fields(item, parallel_lists, index) for index, item in enumerate(items)]
        # A numeric label on a whole dialogue is often a class. So unless data.label_column is set, only
        # `false` marks the dialogue as wrong, as in datasets for KTO preference training.
        is_false = layout.label and str(record[layout.label]).lower() == "false"
        if (is_false or self.options.requires_column("label_column")) and self._is_wrong(record, layout):
            return None
        weights = values.structure_in(record[layout.weight], of_numbers=True) if layout.weight else None
        return Conversation(line, self.messages(line, items, weights), has_id=bool(layout.dialogue_id))

    def _with_fields(self, item: Any, lists: dict[str, list[Any]], index: int) -> Any:
        """Return a chat's text or message as a message, with the entry at `index` of each list added."""
        if isinstance(item, list | tuple):
            return item
        message = item if isinstance(item, dict) else {self.options.text_column: item}
        return {name: entries[index] for name, entries in lists.items()} | message

    def _pair(self, line: int, record: Fields, layout: Layout) -> Conversation | None:
        self.note_unused(record, layout.chosen and layout.messages, *layout.pair_fields)
        self._pair_count += 1
        if self.needs_responses and not layout.chosen:
            self._note_listed_response(line, record[layout.response], layout)
        is_masked = self.needs_responses and layout.weight and number_of(record[layout.weight]) == 0
        return None if is_masked or self._is_wrong(record, layout) else read_pair(self, line, record, layout)

    def _note_listed_response(self, line: int, response: Any, layout: Layout) -> None:
        if isinstance(response, str) and (length := text_list_length(response)):
            if not self._list_lengths:
                self._list_response_error = (
                    f"{self.source.at(line)}: {list_response_fault(layout, response)}."
                )
            self._list_lengths.append(length)

    def _is_wrong(self, record: Fields, layout: Layout) -> bool:
        """Return whether the record's label is 0 or false, which marks its response as a wrong one."""
        is_named = self.options.requires_column("label_column")
        if not (self.needs_responses and (layout.label or is_named)):
            return False
        if not layout.label:
            raise BadRecord(f"this record has no {self.options.label_column} (data.label_column)")
        label = number_of(record[layout.label])
        self._wrong_responses += label == 0
        if label not in (0, 1) and not is_named:
            self._class_label = self._class_label or shown(record[layout.label])
        if self._wrong_responses and self._class_label:
            raise BadRecord(
                f"{layout.label} has both the values 0 and {self._class_label}, so it may be a class label, "
                "and 0 may not mean a wrong response. Set data.label_column=none to keep every pair, or "
                f"data.label_column={layout.label} to leave out the pairs labelled 0"
            )
        return label == 0

    def _grounding(self, record: Any) -> str:
        if not isinstance(record, dict) or not ((layout := self.layout(record)).persona or layout.grounding):
            return ""
        # A `system` field that is not text is no system prompt. It may be the numeric id of a chatbot.
        is_persona = isinstance(record.get(layout.persona), str)
        texts = []
        for value in (record.get(layout.persona) if is_persona else None, record.get(layout.grounding)):
            parts = [value] if (items := list_in(value)) is None else items
            texts.append(" ".join(values.text_of(part).strip() for part in parts).strip())
        return "\n\n".join(dict.fromkeys(filter(None, texts)))


def _is_struct_of_lists(record: Fields, layout: Layout) -> bool:
    """Return whether the record holds a whole dialogue as parallel lists of texts and speakers."""
    speakers = layout.text and record.get(layout.speaker)
    return isinstance(speakers, list) or ("[" in str(speakers) and bool(list_in(speakers)))
