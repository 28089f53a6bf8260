"""Records with a context and one response: plain pairs and preferences."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from datamodules.corpora.custom.layouts import Layout
from datamodules.corpora.custom.message_fields import MessageReader
from datamodules.corpora.custom.messages import Conversation, Message
from datamodules.corpora.custom.values import Fields, list_in, structure_in, text_of
from datamodules.corpora.eou import unmarked


def read_pair(reader: MessageReader, line: int, record: Fields, layout: Layout) -> Conversation:
    past, answer = reader.messages(line, _past(reader, record, layout)), list[Message]()
    if layout.chosen:
        chosen = reader.messages(line, _answer(reader, record[layout.chosen], may_be_transcript=True))
        past, answer = _preferred(past, chosen)
    elif reader.needs_responses:
        answer = reader.messages(line, _answer(reader, record[layout.response]))
    for message in past:
        message.learnt = False
    if {"user", "assistant"} & {message.role for message in past}:
        answer = [said if said.speaker else replace(said, role="assistant") for said in answer]
    return Conversation(line, past + answer * reader.needs_responses, is_pair=True)


def _past(reader: MessageReader, record: Fields, layout: Layout) -> list[Any]:
    if layout.chosen and layout.messages and (items := reader.turns_in(record[layout.messages])):
        return items
    history = list_in(record[layout.history]) if layout.history else None
    items = [text for turns in history or [] for text in (turns if isinstance(turns, list) else [turns])]
    items += filter(None, (record[name] for name in layout.older_contexts))
    context = record.get(layout.context)
    if layout.rest_of_context:
        context = f"{text_of(context).strip()}\n\n{text_of(record[layout.rest_of_context]).strip()}"
    if (turns := reader.turns_in(context)) is None:
        turns = [unmarked(text_of(context), reader.options.between_turns)] if layout.context else []
    return items + turns


def _answer(reader: MessageReader, value: Any, may_be_transcript: bool = False) -> list[Any]:
    """A response that is printed like a list is still text, unless that list holds messages."""
    items = structure_in(value)
    first = items[0] if isinstance(items, list) and items else items
    is_message = isinstance(first, dict) and (found := reader.layout(first)).text and found.role
    is_transcript = may_be_transcript and isinstance(value, str) and "\n\nAssistant:" in value
    turns = reader.turns_in(value) if is_message or is_transcript or isinstance(value, list) else None
    return [unmarked(text_of(value), reader.options.between_turns)] if turns is None else turns


def _preferred(past: list[Message], chosen: list[Message]) -> tuple[list[Message], list[Message]]:
    """The context and the last turn of `chosen`, which may repeat the context or follow it."""
    voice = chosen[-1].speaker if chosen else None
    length = len(list(takewhile(lambda said: said.speaker == voice, reversed(chosen)))) if voice else 1
    before, opening = chosen[:-length], [said.text.strip() for said in past if said.role != "system"][:1]
    if any([said.text.strip()] == opening for said in before):
        past = [] if before[0].role == "system" else list(takewhile(lambda said: said.role == "system", past))
    return past + before, chosen[-length:]
