"""A field's messages: a list of texts or objects, a struct of lists, a transcript, or a divided text."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from datamodules.corpora.custom.layouts import Layout, layout_of
from datamodules.corpora.custom.messages import NOWHERE, Message, Place, fold_speaker, spoken
from datamodules.corpora.custom.options import CustomOptions
from datamodules.corpora.custom.values import (
    BadRecord,
    fields_shown,
    has_words,
    id_of,
    number_of,
    shown,
    structure_in,
    text_of,
)
from datamodules.corpora.eou import split_turns, unmarked

# Anthropic's HH-RLHF.
_TRANSCRIPT_START = re.compile(r"\s*+Human:")
_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant):")


class MessageReader:
    def __init__(self, options: CustomOptions, needs_responses: bool) -> None:
        self.options, self.needs_responses = options, needs_responses
        self.with_other_parts: list[int] = []  # lines
        self.unused: dict[str, None] = {}  # fields with text that were not read
        self.watching = True  # for such fields
        self._layouts: dict[tuple[str, ...], Layout] = {}

    def layout(self, names: Iterable[str]) -> Layout:
        if (key := tuple(names)) not in self._layouts:
            self._layouts[key] = layout_of(tuple(map(str, key)), self.options, self.needs_responses)
        return self._layouts[key]

    def note_unused(self, record: dict[str, Any], *used: str | None) -> None:
        for name, value in record.items() if self.watching else ():
            if name not in used and name not in self.unused and has_words(value):
                self.unused[name] = None

    def turns_in(self, value: Any) -> list[Any] | None:
        """The texts or messages, or None if the value is no more than one text."""
        parsed = structure_in(value)
        if isinstance(parsed, list):
            return parsed
        if isinstance(parsed, dict) and (items := self._messages_in_object(parsed)) is not None:
            return items
        if not isinstance(value, str):
            return None
        if _TRANSCRIPT_START.match(value) and "\n\nAssistant:" in value:
            parts = _TRANSCRIPT_TURN.split(value.strip())[1:]
            turns = zip(parts[::2], parts[1::2], strict=True)
            return [spoken(0, text_of(text), speaker) for speaker, text in turns if text.strip()]
        is_divided = not self.needs_responses or self.options.between_turns.search(value)
        return split_turns(value, self.options.between_turns) if is_divided else None

    def one_turn(self, value: Any) -> str:
        return unmarked(text_of(value), self.options.between_turns)

    def messages(self, line: int, items: list[Any]) -> list[Message]:
        messages = []
        for item in items:
            if isinstance(item, dict):
                layout = self.layout(item)
                if self.watching:
                    self.note_unused(item, *layout.message_fields)
                messages += self.of_object(line, item, layout)
            elif isinstance(item, Message):
                messages.append(replace(item, line=line))
            elif isinstance(item, list):
                raise BadRecord(
                    f"expected text or a message, not the list {shown(item)}. A list of lists becomes one "
                    "list with data.select=FIELD[], and several dialogues with data.select=FIELD"
                )
            else:
                messages.append(Message(line, text_of(item)))
        return messages

    def of_object(self, line: int, item: dict[str, Any], layout: Layout) -> list[Message]:
        """Its text, and then any tool calls and results, which are only context."""
        if layout.is_bare_message:  # as most are
            text, speaker = item[layout.text or ""], item[layout.speaker] if layout.speaker else ""
            if isinstance(text, str) and isinstance(speaker, str):
                return [spoken(line, text_of(text), speaker)]
        lacking = [] if layout.text or layout.calls else ["text_column"]
        if not layout.speaker and self.options.names_column("speaker_column"):
            lacking.append("speaker_column")
        if lacking:
            raise BadRecord(
                f"this message has no {getattr(self.options, lacking[0])}. Its fields are:"
                f"{fields_shown(item)}Name its text with data.text_column, and its speaker with "
                "data.speaker_column"
            )
        speaker = _name(item[layout.speaker]) if layout.speaker else ""
        role = speaker if layout.role == layout.speaker else _name(item[layout.role]) if layout.role else ""
        place = NOWHERE
        if layout.time or layout.parent or layout.id:
            time = item[layout.time] if layout.time else None
            if layout.clock and isinstance(time, str) and ":" not in time and ":" in str(item[layout.clock]):
                time = f"{time} {item[layout.clock]}"
            place = Place(time, *(id_of(item[name]) if name else "" for name in (layout.id, layout.parent)))
        learnt = not layout.weight or is_learnt(item[layout.weight], layout.weight)
        content = item[layout.text] if layout.text else None
        text, tools = self._parts(line, content) if isinstance(content, list) else (text_of(content), [])
        if layout.calls and has_words(calls := structure_in(item[layout.calls])):
            tools.append(("tool_call", calls))
        said = [spoken(line, text, speaker, role, learnt, place)] if not tools or text.strip() else []
        for kind, value in tools:
            if not isinstance(value, str):
                value = json.dumps(value, ensure_ascii=False, default=str, sort_keys=True)
            message = spoken(line, text_of(value), kind, place=place)
            is_call = kind == "tool_call" and speaker
            said.append(replace(message, speaker=fold_speaker(speaker)) if is_call else message)
        return said

    def _parts(self, line: int, parts: list[Any]) -> tuple[str, list[tuple[str, Any]]]:
        texts, tools = [], list[tuple[str, Any]]()
        for part in parts:
            if not isinstance(part, dict):
                texts.append(text_of(part))
                continue
            # Parquet gives every part the fields of all.
            part = {name: value for name, value in part.items() if value is not None}
            key, kind = self.layout(part).text, str(part.get("type", "text")).lower()
            if kind == "tool_use":
                tools.append(("tool_call", part))
            elif kind == "tool_result":
                result = part.get("content", "")
                tools.append(("tool", self._parts(line, result)[0] if isinstance(result, list) else result))
            elif key and "text" in f"{key.lower()} {kind}":
                texts.append(text_of(part[key]))
            else:
                self.with_other_parts.append(line)
        return "".join(texts), tools

    def _messages_in_object(self, value: dict[str, Any]) -> list[Any] | None:
        """One message, or a struct with a list for each field of the messages."""
        layout = self.layout(value)
        if not layout.text:
            return None
        texts = value[layout.text]
        if not isinstance(texts, list) or (layout.speaker and not isinstance(value[layout.speaker], list)):
            return [value] if layout.speaker else None
        if layout.speaker and len(value[layout.speaker]) != len(texts):
            raise BadRecord(f"the lists {layout.text} and {layout.speaker} differ in length")
        columns = {
            name: items
            for name, items in value.items()
            if isinstance(items, list) and len(items) == len(texts)
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def is_learnt(weight: Any, column: str) -> bool:
    if (number := number_of(weight)) is None and id_of(weight):
        raise BadRecord(f"{column} must be a number, true or false, not {shown(weight)}")
    return number != 0


def _name(value: Any) -> str:
    if isinstance(value, dict | list):
        raise BadRecord(f"expected a speaker's name, not {shown(value)}")
    return text_of(value if isinstance(value, str | bytes) else id_of(value))
