"""Whole conversations on rating sheets: writing one as the text of a cell, and reading that text back.

A system is a way of replying, such as a model alone or a model with kNN retrieval. An opening is the turns
that the system was given to continue. In a cell, an empty line separates the opening from the later turns:

    A: Shall we go out?
    B: It is raining.

    A: Then let us cook.
    B (bot): Good idea.
"""

from collections.abc import Mapping

from evaluation.conversations.conversation import Conversation
from evaluation.ratings.sheets import EMPTY_REPLY, ROLE_LABELS, blind_reply, context_column

CONVERSATION_COLUMN = "conversation"
LIVE_LABELS = {"user": "Person", "assistant": "Bot"}  # for a conversation from `retort serve --rate`

_BOT_LABELS = {role: f"{ROLE_LABELS[role]} (bot)" for role in ("user", "assistant")}
_ROLE_BY_LABEL = {
    label: role for labels in (ROLE_LABELS, _BOT_LABELS, LIVE_LABELS) for role, label in labels.items()
}


def conversation_cell(conversation: Conversation, capitals: Mapping[str, str]) -> str:
    """Lay out a run's conversation for a rater. `capitals` is the result of `usual_capitals`.

    The partner's turns are normalised like the system's, since a partner may copy the system's spelling.
    """
    scored, turns = conversation.scored_positions, []
    for position in range(conversation.opening, len(conversation.messages)):
        message, labels = conversation.messages[position], _BOT_LABELS if position in scored else ROLE_LABELS
        turns.append(f"{labels[message['role']]}: {blind_reply(message['content'], capitals)}")
    opening = context_column(conversation.messages[: conversation.opening])
    return "\n\n".join(filter(None, [opening, "\n".join(turns)]))


def conversation_in_cell(cell: str, example: str, task: str) -> Conversation | None:
    """Parse a cell. Return None if its labels do not say who the bot is, as in some users' transcripts."""
    lines = [line.partition(": ") for line in cell.split("\n") if line]
    labels = {label for label, _, _ in lines}
    has_bot = not labels.isdisjoint([*_BOT_LABELS.values(), LIVE_LABELS["assistant"]])
    if not (has_bot and labels <= _ROLE_BY_LABEL.keys()):
        return None
    messages = [
        {"role": _ROLE_BY_LABEL[label], "content": "" if text == EMPTY_REPLY else text}
        for label, _, text in lines
    ]
    opening = len(cell.rpartition("\n\n")[0].splitlines())
    return Conversation(example, task, messages, opening, self_chat=_BOT_LABELS["user"] in labels)
