"""A user's JSON Lines or JSON file: lists of strings, chat messages, or a table's rows as objects."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from datamodules.corpora.conversations import Conversation, Message, pair
from datamodules.corpora.custom_options import CustomOptions
from datamodules.corpora.custom_table import group_utterances
from datamodules.corpora.eou import split_context
from datamodules.corpora.faults import warn_about_lines
from datamodules.corpora.sources import Source
from retort_core.errors import UserError
from retort_core.tables import Row, fold_name

_CONTEXT_ROLES = ("system", "developer", "tool", "function")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # NUL, and halves of surrogate pairs
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_ABSENT = object()


class _BadRecord(Exception):
    """What is wrong with a record; the caller knows its file and line."""


def read_conversations(source: Source, options: CustomOptions) -> Iterator[Conversation]:
    rows = []
    with_other_parts: list[int] = []
    for line, record in _records(source, options):
        try:
            if _is_utterance_row(record, options):
                rows.append(_row(line, record, options))
            else:
                yield _conversation(line, record, options, with_other_parts).with_persona(
                    _persona(record, options)
                )
        except _BadRecord as fault:
            raise UserError(f"{source}, line {line}: {fault}.") from None
    yield from group_utterances(rows, source, options)
    warn_about_lines(source, with_other_parts, "parts of messages that are not text were left out.")


def _records(source: Source, options: CustomOptions) -> Iterator[tuple[int, Any]]:
    """Each record with its line: one per line, or the items of an array that is the whole file."""
    lines = source.filled_lines()
    for first_number, first in lines:
        try:
            json.loads(first)
        except (ValueError, RecursionError):
            yield from _indented_records(source, options)
            return
        for number, line in chain([(first_number, first)], lines):
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _not_json(source, number, error) from error
            for record in value if _is_array_of_records(value, options) else [value]:
                yield number, record


def _indented_records(source: Source, options: CustomOptions) -> Iterator[tuple[int, Any]]:
    text = "\n".join(source.lines())
    decoder = json.JSONDecoder()
    position = counted = 0
    line = 1
    inside_array = False
    while (position := _skip_separators(text, position)) < len(text):
        line += text.count("\n", counted, position)
        counted = position
        if inside_array and text[position] == "]":
            inside_array, position = False, position + 1
            continue
        try:
            value, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise _not_json(source, getattr(error, "lineno", line), error) from error
        if not inside_array and _is_array_of_records(value, options):
            inside_array, position = True, position + 1  # decode the items again, to learn their lines
        else:
            position = end
            yield line, value


def _skip_separators(text: str, position: int) -> int:
    separators = _BETWEEN_VALUES.match(text, position)
    return separators.end() if separators else position


def _not_json(source: Source, line: int, error: Exception) -> UserError:
    if isinstance(error, json.JSONDecodeError):
        return UserError(f"{source}, line {line}: not valid JSON at column {error.colno}: {error.msg}.")
    return UserError(f"{source}, line {line}: this JSON is nested too deeply or holds too long a number.")


def _is_array_of_records(value: Any, options: CustomOptions) -> bool:
    """As opposed to one dialogue's list of strings or messages."""
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], list) or _has_any(
        value[0], options.messages_key, options.response_column, options.dialogue_column
    )


def _get(record: dict[str, Any], *keys: str) -> Any:
    """The value of the first of `keys` that the record has, matched as loosely as a column's name."""
    for key in keys:
        if key in record:
            return record[key]
    folded = {fold_name(key): value for key, value in record.items()}
    return next((folded[key] for key in map(fold_name, keys) if key in folded), _ABSENT)


def _has_any(record: Any, *keys: str) -> bool:
    return isinstance(record, dict) and _get(record, *keys) is not _ABSENT


def _persona(record: Any, options: CustomOptions) -> str:
    if options.persona_key is None or not _has_any(record, options.persona_key):
        return ""
    value = _get(record, options.persona_key)
    return " ".join(_text(part).strip() for part in (value if isinstance(value, list) else [value]))


def _is_utterance_row(record: Any, options: CustomOptions) -> bool:
    return (
        not _has_any(record, options.messages_key)
        and _has_any(record, options.dialogue_column)
        and _has_any(record, options.text_column)
    )


def _row(line: int, record: dict[str, Any], options: CustomOptions) -> Row:
    columns = (options.dialogue_column, options.text_column, options.speaker_column, options.turn_column)
    values = {column: _get(record, column) for column in columns}
    cells = {key: _text(value).strip() for key, value in values.items() if value is not _ABSENT}
    return Row(
        line, cells | ({options.persona_key: _persona(record, options)} if options.persona_key else {})
    )


def _conversation(
    line: int, record: Any, options: CustomOptions, with_other_parts: list[int]
) -> Conversation:
    items = record
    if isinstance(record, dict):
        items = _get(record, options.messages_key)
        if items is _ABSENT:
            return _pair(line, record, options)
    if not isinstance(items, list):
        raise _BadRecord(f"a dialogue must be a list of strings or messages, not {json.dumps(items)[:40]}")
    return Conversation(line, [_message(line, item, options, with_other_parts) for item in items])


def _pair(line: int, record: dict[str, Any], options: CustomOptions) -> Conversation:
    context, response = _get(record, options.context_column), _get(record, options.response_column)
    if context is _ABSENT or response is _ABSENT:
        raise _BadRecord(
            f"this object needs the key {options.messages_key} (data.messages_key), or "
            f"{options.context_column} and {options.response_column}, or {options.dialogue_column} and "
            f"{options.text_column}. It has: {', '.join(record)[:200] or 'none'}"
        )
    past = map(_text, context) if isinstance(context, list) else split_context(_text(context))
    return pair(line, past, _text(response))


def _message(line: int, item: Any, options: CustomOptions, with_other_parts: list[int]) -> Message:
    if not isinstance(item, dict):
        return Message(line, _text(item))
    content = _get(item, options.text_column, "content")
    if content is _ABSENT and not _has_any(item, "tool_calls", "function_call"):
        raise _BadRecord(
            f"a message needs the key content or {options.text_column} (data.text_column). "
            f"This one has: {', '.join(item)[:200] or 'none'}"
        )
    if isinstance(content, list):
        parts = [_get(part, "text") if isinstance(part, dict) else part for part in content]
        if _ABSENT in parts:
            with_other_parts.append(line)
        content = " ".join(filter(None, (_text(part).strip() for part in parts)))
    speaker = _get(item, options.speaker_column, "role")
    if speaker is _ABSENT and options.speaker_column != CustomOptions.speaker_column:
        raise _BadRecord(f"this message has no key {options.speaker_column} (data.speaker_column)")
    role = _text(_get(item, "role")).strip().lower()
    return Message(line, _text(content), _text(speaker), context_only=role in _CONTEXT_ROLES)


def _text(value: Any) -> str:
    if value is None or value is _ABSENT:
        return ""
    if isinstance(value, str):
        if found := _NOT_TEXT.search(value):
            raise _BadRecord(f"the escape \\u{ord(found[0]):04x} is no character of text")
        return value
    if type(value) is int:  # exporters write a reply such as 42, or an id, as a number
        return str(value)
    raise _BadRecord(f"expected text, not {json.dumps(value)[:40]}")
