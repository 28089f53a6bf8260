"""Records with a context and one response: plain pairs, and preference data."""

import json
import shlex
from dataclasses import replace
from itertools import takewhile
from typing import Any

from datamodules.corpora.custom.layouts import Layout
from datamodules.corpora.custom.message_fields import MessageReader
from datamodules.corpora.custom.messages import Conversation, Message
from datamodules.corpora.custom.values import BadRecord, Fields, list_in, shown, structure_in, text_of
from datamodules.corpora.eou import without_separators


def list_response_fault(layout: Layout, value: Any) -> str:
    """Return the error message for a response field that contains several texts."""
    context, response = (json.dumps(name, ensure_ascii=False) for name in (layout.context, layout.response))
    recipes = {
        "one reply to each text in the context's list": f"alternate({context}, {response})",
        "candidates, with the right one last": f"{{context: {context}, response: to_list({response})[-1]}}",
        "text that only looks like a list": f"[{context}, {response}]",
    }
    choices = "".join(
        f"  {case}: {shlex.quote(f'data.select={recipe}')}\n" for case, recipe in recipes.items()
    )
    return (
        f"the response field {layout.response} holds a list, {shown(value)}, but a pair has one response. "
        f"Choose the data.select setting that describes the list:\n{choices}"
        "This setting replaces data.context_column and data.response_column"
    )


def text_list_length(value: Any) -> int:
    """Return the length of a list of texts, which may be written as a string. Return 0 for other values."""
    items = list_in(value) or ()
    return 0 if any(isinstance(item, dict) for item in items) else len(items)


def read_pair(reader: MessageReader, line: int, record: Fields, layout: Layout) -> Conversation:
    past, answer = reader.messages(line, _context_turns(reader, record, layout)), list[Message]()
    if layout.chosen:
        chosen = reader.messages(line, _response_turns(reader, record[layout.chosen], may_be_transcript=True))
        past, answer = _split_preference(past, chosen)
    elif reader.needs_responses:
        if isinstance(response := record[layout.response], list) and text_list_length(response) > 1:
            raise BadRecord(list_response_fault(layout, response))
        answer = reader.messages(line, _response_turns(reader, response))
    for message in past:
        message.can_be_response = False
    if {"user", "assistant"} & {message.role for message in past}:
        answer = [reply if reply.speaker else replace(reply, role="assistant") for reply in answer]
    return Conversation(line, past + answer if reader.needs_responses else past, is_pair=True)


def _context_turns(reader: MessageReader, record: Fields, layout: Layout) -> list[Any]:
    if layout.chosen and layout.messages and (items := reader.turns_in(record[layout.messages])):
        return items
    history = list_in(record[layout.history]) if layout.history else None
    items = [text for turns in history or [] for text in (turns if isinstance(turns, list) else [turns])]
    items += filter(None, (record[name] for name in layout.older_contexts))
    context = record.get(layout.context)
    if layout.rest_of_context:
        context = f"{text_of(context).strip()}\n\n{text_of(record[layout.rest_of_context]).strip()}"
    if (turns := reader.turns_in(context)) is None:
        turns = (
            [without_separators(text_of(context), reader.options.separator_pattern)] if layout.context else []
        )
    return items + turns


def _response_turns(reader: MessageReader, value: Any, may_be_transcript: bool = False) -> list[Any]:
    """Return the response's turns. A string is parsed as a list only if its items are chat messages."""
    items = structure_in(value)
    first = items[0] if isinstance(items, list) and items else items
    is_message = isinstance(first, dict) and (layout := reader.layout(first)).text and layout.role
    is_transcript = may_be_transcript and isinstance(value, str) and "\n\nAssistant:" in value
    turns = reader.turns_in(value) if is_message or is_transcript or isinstance(value, list) else None
    return [without_separators(text_of(value), reader.options.separator_pattern)] if turns is None else turns


def _split_preference(past: list[Message], chosen: list[Message]) -> tuple[list[Message], list[Message]]:
    """Return the context and the response of a preference record. The response is the last turn of `chosen`.

    The earlier turns of `chosen` are added to the context, or replace it if they repeat it.
    """
    speaker = chosen[-1].speaker if chosen else None
    response_length = (
        len(list(takewhile(lambda message: message.speaker == speaker, reversed(chosen)))) if speaker else 1
    )
    earlier_turns, first_context_text = (
        chosen[:-response_length],
        [message.text.strip() for message in past if message.role != "system"][:1],
    )
    if any([message.text.strip()] == first_context_text for message in earlier_turns):
        past = (
            []
            if earlier_turns[0].role == "system"
            else list(takewhile(lambda message: message.role == "system", past))
        )
    return past + earlier_turns, chosen[-response_length:]
