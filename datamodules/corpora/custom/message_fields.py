"""Reader for the messages in one field of a record, which is a JSON value or a table row.

The field may hold a list of texts or message objects, a struct of parallel lists, a transcript, or one text
with a separator between turns.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from datamodules.corpora.custom.layouts import Layout
from datamodules.corpora.custom.messages import NO_POSITION, Message, MessagePosition, make_message, role_of
from datamodules.corpora.custom.options import CustomOptions
from datamodules.corpora.custom.values import (
    BadRecord,
    Fields,
    fields_shown,
    has_words,
    id_of,
    number_of,
    repaired,
    shown,
    structure_in,
    text_of,
)
from datamodules.corpora.eou import split_turns

# A transcript is one text with "Human:" and "Assistant:" turns, as in Anthropic's HH-RLHF.
_TRANSCRIPT_START = re.compile(r"\s*+Human:")
_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant):")


class MessageReader:
    """A reader of a record's messages. `needs_responses` is false if the file has only contexts to answer."""

    def __init__(self, options: CustomOptions, needs_responses: bool) -> None:
        self.options, self.needs_responses = options, needs_responses
        self.non_text_lines: list[int] = []  # the numbers of lines with content that is not text
        self.unpaired_lines: list[int] = []  # the numbers of lines whose rejected reply is unusable
        self.unused: dict[str, None] = {}  # fields with text that were not read
        self.used: set[str | None] = set()  # fields that were read
        self.tracks_fields = True  # whether to update `unused` and `used`
        self._layouts: dict[tuple[str, ...], Layout] = {}

    def layout(self, names: Iterable[str]) -> Layout:
        if (key := tuple(names)) not in self._layouts:
            self._layouts[key] = Layout(tuple(map(str, key)), self.options, self.needs_responses)
        return self._layouts[key]

    def note_unused(self, record: Fields, *used: str | None) -> None:
        """Record which fields were `used`, and which others hold text, for the log and for errors."""
        if self.tracks_fields:
            layout = self.layout(record)
            used += (layout.persona, layout.grounding, *layout.dialogue_id, *layout.group)
            self.used.update(used)
            known = (*used, *self.unused)
            self.unused |= {name: None for name in record if name not in known and has_words(record[name])}

    def group(self, record: Any) -> str:
        """Return the record's group id, or an empty string. A group's dialogues stay in one split."""
        if not isinstance(record, dict) or not (names := self.layout(record).group):
            return ""
        parts = [id_of(record[name]) for name in names]
        return repaired("\t".join(parts)) if any(parts) else ""

    def per_message_lists(self, record: Fields, count: int) -> dict[str, list[Any]]:
        """Return the record's lists that give a speaker, role or time for each of its `count` messages."""
        layout, lists = self.layout(record), {}
        for name in filter(None, (layout.speaker, layout.role, layout.time)):
            value = structure_in(record[name], of_numbers=name == layout.time)
            if isinstance(value, list) and len(value) == count:
                lists[name] = value
            elif isinstance(value, list) and name == layout.speaker and self.options.is_set("speaker_column"):
                raise BadRecord(f"{name} lists {len(value)} speakers for {count} messages")
        return lists

    def turns_in(self, value: Any) -> list[Any] | None:
        """Return the turns of a value that holds a dialogue. For a single utterance, return None."""
        parsed = structure_in(value)
        if isinstance(parsed, dict):
            parsed = self._messages_in_object(parsed)
        if isinstance(parsed, list):
            return parsed
        if not isinstance(value, str):
            return None
        if _TRANSCRIPT_START.match(value) and "\n\nAssistant:" in value:
            parts = _TRANSCRIPT_TURN.split(value.strip())[1:]
            return [turn for turn in zip(parts[1::2], parts[::2], strict=True) if turn[0].strip()]
        is_divided = not self.needs_responses or self.options.separator_pattern.search(value)
        return split_turns(value, self.options.separator_pattern) if is_divided else None

    def messages(self, line: int, items: list[Any], weights_field: Any = None) -> list[Message]:
        """Convert items to messages. If `weights_field` is a list, an item of weight 0 is no response."""
        weights = weights_field if isinstance(weights_field, list) else ()
        if weights is weights_field and len(weights) != len(items):
            raise BadRecord(f"there are {len(weights)} weights for {len(items)} messages")
        messages, textless = [], 0
        for index, item in enumerate(items):
            if isinstance(item, dict):
                layout = self.layout(item)
                textless += not (layout.text or layout.calls)
                if self.tracks_fields:
                    self.note_unused(item, *layout.message_fields)
                item_messages = self.of_object(line, item, layout)
            elif isinstance(item, list):
                raise BadRecord(
                    f"expected text or a message, not the list {shown(item)}. For a list of lists, set "
                    "data.select=FIELD[] to join them into one dialogue, or data.select=FIELD to read each "
                    "as a dialogue"
                )
            elif isinstance(item, tuple):  # a turn of a transcript
                item_messages = [make_message(line, text_of(item[0]), item[1])]
            else:
                item_messages = [Message(line, text_of(item))]
            if weights and not _may_be_response(weights[index], "a message's weight"):
                item_messages = [replace(message, can_be_response=False) for message in item_messages]
            messages += item_messages
        # Chat exports have no text for a photo or a call, so this is an error only if no message has text.
        if textless == len(items) > 0:
            raise _missing_field_error(self.options.text_column, items[0])
        return messages

    def of_object(self, line: int, item: Fields, layout: Layout) -> list[Message]:
        """Return an object's text as a message, followed by its tool calls and results.

        The calls and results are only context, and never responses.
        """
        content, speaker = item.get(layout.text), item.get(layout.speaker, "")
        if layout.is_bare and isinstance(content, str) and isinstance(speaker, str):  # the common case
            return [make_message(line, text_of(content), speaker)]
        if layout.lacking == "speaker_column" and content:
            raise _missing_field_error(self.options.speaker_column, item)
        speaker, role, position = (
            _speaker_name(speaker),
            _speaker_name(item.get(layout.role, "")),
            NO_POSITION,
        )
        if layout.time or layout.id:
            time = item.get(layout.time)
            if isinstance(time, str) and ":" not in time and ":" in str(item.get(layout.clock)):
                time = f"{time} {item[layout.clock]}"
            position = MessagePosition(time, id_of(item.get(layout.id)), id_of(item.get(layout.parent)))
        if isinstance(content, dict | list) and role_of(role or speaker) == "tool":
            content = self._tool_result(line, content)
        text, tools = self._parts(line, content) if isinstance(content, list) else (text_of(content), [])
        if layout.calls and has_words(calls := structure_in(item[layout.calls])):
            tools.append(("tool_call", _as_json(calls)))
        can_be_response = not layout.weight or _may_be_response(item[layout.weight], layout.weight)
        text_messages = (
            [make_message(line, text, speaker, role, can_be_response, position)]
            if not tools or text.strip()
            else []
        )
        return text_messages + [
            make_message(line, value, speaker if kind == "tool_call" else "", kind, place=position)
            for kind, value in tools
        ]

    def _parts(self, line: int, parts: list[Any]) -> tuple[str, list[tuple[str, str]]]:
        """Return the text of a list of content parts, and a (kind, text) for each tool call or result."""
        texts, tools = [], []
        for part in parts:
            if not isinstance(part, dict):
                texts.append(text_of(part))
                continue
            # Drop the null fields, because Parquet gives each part every field that any part has.
            part = {name: value for name, value in part.items() if value is not None}
            key = "text" if "text" in part else self.layout(part).text
            if (kind := str(part.get("type", "text")).lower()) == "tool_use":
                tools.append(("tool_call", _as_json(part)))
            elif kind == "tool_result":
                tools.append(("tool", self._tool_result(line, part.get("content", ""))))
            elif key and "text" in f"{key.lower()} {kind}":
                texts.append(text_of(part[key]))
            else:
                self.non_text_lines.append(line)
        return "".join(texts), tools

    def _tool_result(self, line: int, value: Any) -> str:
        """Return a tool's result as text. The result may be text, a list of text parts, or any JSON data."""
        parts = value if isinstance(value, list) else []
        has_text = any(isinstance(part, dict) and "text" in str(part.get("type")) for part in parts)
        return self._parts(line, parts)[0] if has_text else _as_json(value)

    def _messages_in_object(self, value: Fields) -> list[Any] | None:
        """Return the messages in an object, which is one message or a struct with a list for each field."""
        layout = self.layout(value)
        texts, speakers = value.get(layout.text), value.get(layout.speaker, [])
        if not (isinstance(texts, list) and isinstance(speakers, list)):
            return [value] if layout.text and layout.speaker else None
        if layout.speaker and len(speakers) != len(texts):
            raise BadRecord(f"the lists {layout.text} and {layout.speaker} differ in length")
        names = [name for name in value if isinstance(value[name], list) and len(value[name]) == len(texts)]
        return [{name: value[name][index] for name in names} for index in range(len(texts))]


def _may_be_response(weight: Any, column: str) -> bool:
    """Return whether a message with this weight may be a response. Only 0 or false excludes it."""
    if (number := number_of(weight)) is None and id_of(weight):
        raise BadRecord(f"{column} must be a number, true or false, not {shown(weight)}")
    return number != 0


def _missing_field_error(name: str, message: Fields) -> BadRecord:
    return BadRecord(
        f"this message has no {name}. Its fields are:{fields_shown(message)}"
        "Name its text with data.text_column, and its speaker with data.speaker_column"
    )


def _as_json(value: Any) -> str:
    is_text = isinstance(value, str)
    return text_of(value if is_text else json.dumps(value, ensure_ascii=False, default=str, sort_keys=True))


def _speaker_name(value: Any) -> str:
    if isinstance(value, dict):  # some chat exports give the author as an object
        value = value.get("name") or value.get("role") or value.get("id") or value
    if isinstance(value, dict | list):
        raise BadRecord(f"expected a speaker's name, not {shown(value)}")
    return text_of(value if isinstance(value, str | bytes) else id_of(value))
