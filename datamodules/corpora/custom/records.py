"""Records become conversations in one way, whether they come from JSON, a table or Parquet."""

import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from jmespath.exceptions import JMESPathError

from datamodules.corpora.custom.conversations import Conversation, Message
from datamodules.corpora.custom.layouts import Layout, layout_of
from datamodules.corpora.custom.options import CustomOptions
from datamodules.corpora.custom.utterance_rows import UtteranceRows
from datamodules.corpora.custom.values import BadRecord, has_words, list_in, shown, text_of
from datamodules.corpora.eou import split_turns, unmarked
from datamodules.corpora.faults import warn_about_lines
from datamodules.corpora.file_formats import Record
from datamodules.corpora.sources import Source
from retort_core.errors import UserError
from retort_core.tables import fold_name

log = logging.getLogger(__name__)

_CONTEXT_ROLES = frozenset(
    ["system", "developer", "tool", "function", "functioncall", "toolcall", "toolresponse", "observation"]
)
_RECORDS_WATCHED = 1_000  # for fields that go unused


class UnknownLayout(UserError):
    """The settings do not say where a record's dialogue is."""


class _NoLayout(BadRecord):
    pass


class RecordReader:
    def __init__(self, source: Source, options: CustomOptions, needs_responses: bool) -> None:
        """Without `needs_responses`, a pair gives only its context, and one text is a dialogue."""
        self.source, self.options, self.needs_responses = source, options, needs_responses
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._rows = UtteranceRows(source)
        self._with_other_parts: list[int] = []
        self._unselected: list[int] = []
        self._unused: dict[str, None] = {}
        self._labels: dict[str, set[str]] = {}
        self._watching = True

    def layout(self, names: Iterable[str]) -> Layout:
        if (key := tuple(names)) not in self._layouts:
            self._layouts[key] = layout_of(tuple(map(str, key)), self.options, self.needs_responses)
        return self._layouts[key]

    def holds_records(self, items: list[Any]) -> bool:
        """As opposed to the utterances or messages of one dialogue."""
        if not items or not isinstance(items[0], dict):
            return bool(items) and isinstance(items[0], list)
        layout = self.layout(items[0])
        is_message = layout.speaker or (layout.text and self._turns_in(items[0][layout.text]) is None)
        return layout.holds_dialogue or not is_message

    def conversations(self, records: Iterable[Record]) -> Iterator[Conversation]:
        count = 0
        for count, record in enumerate(records, 1):
            self._watching = count <= _RECORDS_WATCHED
            try:
                for value in self._selected(record):
                    if (conversation := self._conversation(record, value)) is not None:
                        yield conversation.with_persona(self._persona(value) or self._persona(record.value))
            except BadRecord as fault:
                kind = UnknownLayout if isinstance(fault, _NoLayout) else UserError
                raise kind(f"{self.source.at(record.line)}: {fault}.") from None
        if count and len(self._unselected) == count:
            raise UnknownLayout(f"{self.source}: data.select={self.options.select} finds nothing in it.")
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
            named = [name for name in record.value if name in str(self.options.select)]
            self._note_unused(record.value, *named, self.layout(record.value).persona)
        items = list_in(value)
        return items if items and self.holds_records(items) else [value]

    def _conversation(self, record: Record, value: Any) -> Conversation | None:
        """None for one utterance, which waits for the rest of its dialogue."""
        if not isinstance(value, dict):
            return self._of_messages(record.line, value)
        layout = self.layout(value)
        has_other_layout = layout.dialogue_id or layout.is_pair
        if layout.messages and not (has_other_layout and list_in(value[layout.messages]) is None):
            self._note_unused(value, layout.messages, layout.persona, *layout.dialogue_id)
            return self._of_messages(record.line, value[layout.messages])
        is_whole = layout.text and not layout.speaker and isinstance(value[layout.text], list)
        if layout.dialogue_id and not is_whole:
            self._note_unused(value, *layout.dialogue_id, *layout.message_fields, layout.turn, layout.persona)
            self._rows.add(
                record, value, layout, self._message(record.line, value, layout), self._persona(value)
            )
            return None
        if layout.is_pair:
            self._note_unused(value, *layout.pair_fields, layout.persona)
            return self._pair(record.line, value, layout)
        if layout.text and self._turns_in(value[layout.text]) is not None:
            self._note_unused(value, layout.text, layout.persona, *layout.dialogue_id)
            return self._of_messages(record.line, value[layout.text])
        if layout.text and self.options.is_set("text_column") and not self.options.is_set("dialogue_column"):
            raise _NoLayout(
                f"{layout.text} is neither a list nor divided by {self.options.separator}: "
                f"{shown(value[layout.text])}. If it is one utterance, set data.dialogue_column"
            )
        raise _NoLayout(f"a record needs {self._needs()}. It has: {', '.join(value)[:200] or 'nothing'}")

    def _needs(self) -> str:
        own = self.options
        named = [getattr(own, key) for key in ("speaker_column", "turn_column") if own.is_set(key)]
        return (
            f"{own.messages_key} (data.messages_key), or "
            f"{' and '.join([own.dialogue_column, own.text_column, *named])} (data.dialogue_column, "
            f"data.text_column), or {own.context_column} and {own.response_column} (data.context_column, "
            "data.response_column)"
        )

    def _turns_in(self, value: Any) -> list[Any] | None:
        if (items := list_in(value)) is not None:
            return items
        is_divided = isinstance(value, str) and (
            not self.needs_responses or self.options.between_turns.search(value)
        )
        return split_turns(value, self.options.between_turns) if is_divided else None

    def _of_messages(self, line: int, value: Any) -> Conversation:
        if (items := self._turns_in(value)) is None:
            raise _NoLayout(f"a dialogue must be a list of strings or messages, not {shown(value)}")
        return Conversation(line, self._messages(line, items))

    def _messages(self, line: int, items: list[Any]) -> list[Message]:
        messages = []
        for item in items:
            if isinstance(item, list):
                raise _NoLayout(f"expected text or a message, not the list {shown(item)}")
            if isinstance(item, dict):
                layout = self.layout(item)
                self._note_unused(item, *layout.message_fields)
                messages.append(self._message(line, item, layout))
            else:
                messages.append(Message(line, text_of(item)))
        return messages

    def _message(self, line: int, item: dict[str, Any], layout: Layout) -> Message:
        if not layout.text and not layout.calls:
            raise _NoLayout(
                f"a message needs the key content or {self.options.text_column} (data.text_column). "
                f"This one has: {', '.join(map(str, item))[:200] or 'none'}"
            )
        if not layout.speaker and self.options.is_set("speaker_column"):
            raise BadRecord(f"this message has no key {self.options.speaker_column} (data.speaker_column)")
        content = item[layout.text] if layout.text else None
        text = self._text_of_parts(line, content) if isinstance(content, list) else text_of(content)
        if layout.calls and not text.strip() and (calls := item[layout.calls]):
            call = calls if isinstance(calls, str) else json.dumps(calls, ensure_ascii=False, default=str)
            return Message(line, text_of(call), "function_call", context_only=True)
        speaker = text_of(item[layout.speaker]) if layout.speaker else None
        role = text_of(item[layout.role]) if layout.role else ""
        return Message(line, text, speaker, fold_name(role) in _CONTEXT_ROLES)

    def _text_of_parts(self, line: int, parts: list[Any]) -> str:
        texts = []
        for part in parts:
            if not isinstance(part, dict):
                texts.append(part)
            elif (key := self.layout(part).text) and "text" in f"{key} {part.get('type', 'text')}".lower():
                texts.append(part[key])
            else:
                self._with_other_parts.append(line)
        return " ".join(filter(None, (text_of(text).strip() for text in texts)))

    def _past(self, line: int, record: dict[str, Any], layout: Layout) -> list[Message]:
        """The turns before a pair's response."""
        history = list_in(record[layout.history]) if layout.history else None
        items = [text for own in history or [] for text in (own if isinstance(own, list) else [own])]
        items += filter(None, (record[name] for name in layout.older_contexts))
        context = record[layout.context] if layout.context else None
        if layout.rest_of_context:
            context = f"{text_of(context).strip()}\n\n{text_of(record[layout.rest_of_context]).strip()}"
        return self._messages(line, [*items, *(self._turns_in(context) or [self._one_turn(context)])])

    def _one_turn(self, value: Any) -> str:
        return "" if list_in(value) == [] else unmarked(text_of(value), self.options.between_turns)

    def _pair(self, line: int, record: dict[str, Any], layout: Layout) -> Conversation:
        for name in record if self._watching else ():
            if fold_name(name) == "label" and name not in layout.pair_fields:
                self._labels.setdefault(name, set()).add(str(record[name]))
        response = record[layout.response] if layout.response and self.needs_responses else None
        answer = self._messages(line, response if isinstance(response, list) else [self._one_turn(response)])
        past = [message._replace(context_only=True) for message in self._past(line, record, layout)]
        return Conversation(line, [*past, *answer], is_pair=True)

    def _persona(self, record: Any) -> str:
        if not isinstance(record, dict) or not (name := self.layout(record).persona):
            return ""
        if self.options.persona_key is None and not isinstance(record[name], str):
            return ""
        return " ".join(text_of(part).strip() for part in list_in(record[name]) or [record[name] or ""])

    def _note_unused(self, record: dict[str, Any], *used: str | None) -> None:
        if self._watching:
            for name, value in record.items():
                if name not in used and name not in self._unused and has_words(value):
                    self._unused[name] = None

    def _report(self) -> None:
        warn_about_lines(
            self.source, self._with_other_parts, "parts of messages that are not text were left out."
        )
        warn_about_lines(self.source, self._unselected, "left out, since data.select finds nothing there.")
        for name, values in self._labels.items():
            if len(values) > 1:
                log.warning(
                    "%s: %s is not read, so every pair is learnt as a right response. To keep some, set "
                    "data.select=\"to_string(%s)=='%s' && @\".",
                    *(self.source, name, name, max(values)),
                )
        if self._unused:
            log.info(
                "%s: these fields hold text and were not read: %s.",
                self.source,
                ", ".join(map(str, self._unused))[:200],
            )
