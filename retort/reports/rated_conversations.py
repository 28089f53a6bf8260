"""The reader of records that each hold a whole conversation and its human rating.

A set is a named group of rated conversations. `retort agreement` correlates metrics with ratings within each
set. A system is the chatbot that held a conversation. Its messages have the role `assistant`.
"""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from datamodules.corpora.custom.message_fields import MessageReader
from datamodules.corpora.custom.messages import Message
from datamodules.corpora.custom.options import CustomOptions
from datamodules.corpora.custom.values import BadRecord, id_of, number_of, repaired, shown
from datamodules.example_files import REPLY_FIELDS, Record
from datamodules.settings import Task
from evaluation.conversations.conversation import Conversation
from evaluation.protocols import scoring_language
from evaluation.ratings.conversation_agreement import RatedConversation
from retort.reports.rating_records import FieldNames, Records, ratings_in
from retort_core.errors import UserError
from retort_core.tables import fold_name

# A run saves its conversations with `task`, `opening` and `self_chat`, which `Conversation` explains.
_OPTIONAL_FIELDS = ("system", "set", "task", "opening", "self_chat")


def holds_conversations(records: Records, named: Mapping[str, str]) -> bool:
    """Return whether the records rate whole conversations: they have `messages`, and no reply field."""
    if "messages" in named or "reply" in named:
        return "messages" in named
    _, first = records[0]
    if not isinstance(first, Record) or "messages" not in first:
        return False
    return not any(fold_name(field) in first for field in REPLY_FIELDS)


def rated_conversations(
    records: Records, task: str | None, named: Mapping[str, str]
) -> dict[str, list[RatedConversation]]:
    """Parse the records. Those with the same set, system and messages are one conversation's ratings.

    Args:
        records: The result of `read_rating_records`.
        task: The task of all conversations, such as `de-de`. By default, it is a record's own `task`, or else
            it is guessed for each set from the writing system.
        named: The user's names for any of the fields messages, rating, system and set.
    """
    fields = FieldNames.of(("messages", "rating"), _OPTIONAL_FIELDS, named)
    reader = MessageReader(CustomOptions(), needs_responses=True)
    sets: dict[str, list[RatedConversation]] = {}
    for number, (where, record) in enumerate(records):
        try:
            values = fields.values_in(record)
            conversation = _conversation(str(number), task or _task_in(values), values, reader)
            ratings = ratings_in(values["rating"], record.written_name(fields.names["rating"]))
        except BadRecord as error:
            raise UserError(f"{where}: {error}") from error
        rated = RatedConversation(conversation, id_of(values.get("system")), ratings)
        sets.setdefault(id_of(values.get("set")) or "all", []).append(rated)
    return {name: _merged(rated) for name, rated in sets.items()}


def _task_in(values: Mapping[str, Any]) -> str:
    """Return the record's task, or an empty string if it has none."""
    if not (name := id_of(values.get("task"))):
        return ""
    try:
        return str(Task.parse(name))
    except UserError as error:
        raise BadRecord(
            f"the task must be two languages, such as en-en, not {shown(name)}. To ignore this field, name "
            "the languages with --task."
        ) from error


def _conversation(name: str, task: str, values: Mapping[str, Any], reader: MessageReader) -> Conversation:
    """Read a record's messages. Its `opening` and `self_chat` say which of them the system wrote."""
    items = _items_in(values["messages"], reader)
    opening, self_chat = (number_of(id_of(values.get(key)) or 0) for key in ("opening", "self_chat"))
    if opening is None or opening not in range(len(items) + 1):
        raise BadRecord(
            f"opening must be a number of messages, from 0 to {len(items)}, not {shown(values['opening'])}."
        )
    if self_chat not in (0, 1):
        raise BadRecord(f"self_chat must be true or false, not {shown(values['self_chat'])}.")
    # An item with tool calls becomes several messages, so the opening is counted again.
    opening_length = len(reader.messages(0, items[: int(opening)]))
    messages = _chat_messages(reader.messages(0, items))
    conversation = Conversation(name, task, messages, opening_length, bool(self_chat))
    if not conversation.scored_positions:
        raise BadRecord("this conversation has no turn to score. The rated system's role must be assistant.")
    return conversation


def _items_in(value: Any, reader: MessageReader) -> list[Any]:
    """Return the messages as the file gives them, in any form that `data=custom` reads."""
    advice = 'Give a list of messages such as {"role": "assistant", "content": "Hello."}.'
    try:
        items = reader.turns_in(value) or []
        messages = reader.messages(0, items)
    except BadRecord as error:  # replace its advice, which is about the settings of data=custom
        raise BadRecord(f"cannot read the messages {shown(value)}. {advice}") from error
    if not messages:
        raise BadRecord(f"there are no messages in {shown(value)}. {advice}")
    for item in items:
        # The reader allows messages without content, such as photos. They would be scored as empty turns.
        if isinstance(item, dict) and not (reader.layout(item).text or reader.layout(item).calls):
            raise BadRecord(f"the message {shown(item)} has no content. {advice}")
    return items


def _chat_messages(messages: Sequence[Message]) -> list[dict[str, str]]:
    """Return each message's chat role and content. A tool call gets the role `tool`, so it is not scored."""
    chat_messages = []
    for number, message in enumerate(messages, start=1):
        if message.role is None:
            raise BadRecord(
                f"message {number} has {f'the role {message.speaker!r}' if message.speaker else 'no role'}. "
                "Give the rated system's turns the role assistant, and its partner's turns the role user."
            )
        is_tool_call = message.role == "assistant" and not message.can_be_response
        role = "tool" if is_tool_call else message.role
        chat_messages.append({"role": role, "content": repaired(message.text).strip()})
    return chat_messages


def _merged(rated: Sequence[RatedConversation]) -> list[RatedConversation]:
    """Merge the records that have the same system and messages, and fill in any missing task."""
    language = scoring_language(reply for item in rated for reply in item.conversation.replies)
    duplicates: dict[tuple[object, ...], list[RatedConversation]] = {}
    for item in rated:
        texts = (" ".join(message["content"].split()) for message in item.conversation.messages)
        normalised = tuple(unicodedata.normalize("NFC", text) for text in texts)
        scored = tuple(item.conversation.scored_positions)
        duplicates.setdefault((item.system, item.conversation.task, normalised, scored), []).append(item)
    return [
        RatedConversation(
            replace(first.conversation, task=first.conversation.task or f"{language}-{language}"),
            first.system,
            [rating for item in (first, *others) for rating in item.ratings],
        )
        for first, *others in duplicates.values()
    ]
