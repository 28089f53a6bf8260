"""Records with a context and one response: plain pairs, and preference data."""

import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any

from datamodules.corpora.custom.layouts import Layout
from datamodules.corpora.custom.message_fields import MessageReader
from datamodules.corpora.custom.messages import Conversation, Message
from datamodules.corpora.custom.values import (
    BadRecord,
    Fields,
    has_words,
    list_in,
    shown,
    structure_in,
    text_of,
)
from datamodules.corpora.eou import without_separators
from datamodules.dialogue import LABELS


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
    context = reader.messages(line, _context_turns(reader, record, layout))
    past, answer, rejected = context, list[Message](), list[Message]()
    if layout.chosen:
        if not context and (prompt := _implicit_prompt(reader, record, layout)):
            context = [Message(line, prompt)]
            record = record | {name: record[name][len(prompt) :] for name in (layout.chosen, layout.rejected)}
        past, answer = _split_preference(context, _preference_messages(reader, line, record[layout.chosen]))
        if reader.needs_responses and answer:
            rejected = list(_rejected_replies(reader, line, record, layout, context, (past, answer)))
    elif reader.needs_responses:
        if isinstance(response := record[layout.response], list) and text_list_length(response) > 1:
            raise BadRecord(list_response_fault(layout, response))
        answer = reader.messages(line, _response_turns(reader, response))
    for message in past:
        message.can_be_response = False
    if {"user", "assistant"} & {message.role for message in past}:
        answer = [reply if reply.speaker else replace(reply, role="assistant") for reply in answer]
    messages, labels = past + answer if reader.needs_responses else past, _labels(record, layout)
    return Conversation(line, messages, is_pair=True, rejected=rejected, labels=labels)


def _preference_messages(reader: MessageReader, line: int, value: Any) -> list[Message]:
    """Return the messages of a chosen or rejected field, which holds a reply or a whole chat."""
    return reader.messages(line, _response_turns(reader, value, may_be_transcript=True))


def _implicit_prompt(reader: MessageReader, record: Fields, layout: Layout) -> str:
    """Return the words that start both replies of a record without a prompt, as in TRL's implicit format."""
    texts: list[Any] = [record[layout.chosen], record.get(layout.rejected)]
    if layout.context or not all(isinstance(text, str) and reader.turns_in(text) is None for text in texts):
        return ""
    # Any other text may be the real prompt, in a field whose name Retort does not know.
    if any(
        has_words(record[name]) for name in record.keys() - {layout.chosen, layout.rejected, *layout.group}
    ):
        return ""
    shared = os.path.commonprefix(texts)  # noqa: RUF071 (these are texts, not paths)
    # The last word may be only partly shared. Text without spaces, such as Chinese, is cut at any character.
    return shared[: max(shared.rfind(" "), shared.rfind("\n")) + 1] if " " in texts[0] else shared


def _rejected_replies(
    reader: MessageReader,
    line: int,
    record: Fields,
    layout: Layout,
    context: list[Message],
    chosen: tuple[list[Message], list[Message]],
) -> Iterator[Message]:
    """Yield the record's rejected replies, and note the line if one of them is unusable.

    `context` holds the messages of the record's prompt fields. `chosen` holds the chosen reply's whole
    context, and then that reply.
    """
    if (field := record.get(layout.rejected)) is None:
        return
    # Beside one chosen text, a list of texts is a list of rejected replies. Otherwise it is a list of turns.
    are_several = isinstance(field, list) and text_list_length(field) and not list_in(record[layout.chosen])
    chosen_past, chosen_reply = chosen
    for value in field if are_several else [field]:
        try:
            messages = _preference_messages(reader, line, value)
        except BadRecord:  # the chosen reply can still be trained on
            reader.unpaired_lines.append(line)
            continue
        past, reply = _split_preference(context, messages)
        has_same_context = len(messages) == len(reply) or _texts(past) == _texts(chosen_past)
        both_replies = [*reply, *chosen_reply]
        has_same_role = len({message.role for message in both_replies} - {None}) <= 1
        # A tool call is not a response, so it cannot be part of a pair.
        if has_same_context and has_same_role and all(message.can_be_response for message in both_replies):
            yield Message(line, " ".join(_texts(reply)), reply[0].speaker if reply else None)
        else:
            reader.unpaired_lines.append(line)


def _texts(messages: list[Message]) -> list[str]:
    return [text for message in messages if (text := message.text.strip())]


def _labels(record: Fields, layout: Layout) -> dict[str, int] | None:
    """Return the index of each topic, act or emotion that a field such as {"act": "question"} names."""
    if not isinstance(names := structure_in(record.get(layout.response_labels)), dict):
        return None
    return {kind: known.index(names[kind]) for kind, known in LABELS.items() if names.get(kind) in known}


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
