"""Messages and conversations, as they are read from a file.

Grounding is text that the model reads before the utterances, such as a persona or a document. A group is a
set of dialogues that must stay in one split.
"""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from datamodules.corpora.custom.values import repaired
from retort_core.tables import fold_name

_TOOL_CALL_ROLES = ("functioncall", "toolcall")
_ROLES = {
    **dict.fromkeys(
        ["assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai", *_TOOL_CALL_ROLES], "assistant"
    ),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["tool", "function", "ipython", "observation", "toolresponse"], "tool"),
    "functionresponse": "tool",
    **dict.fromkeys(["system", "developer"], "system"),
}


class MessagePosition(NamedTuple):
    """The fields that decide where a message belongs in its conversation."""

    time: Any = None  # as the file has it
    id: str = ""
    parent: str = ""
    grounding: str = ""  # becomes the dialogue's grounding, if this is the dialogue's first message


NO_POSITION = MessagePosition()  # for a message that has none of these fields


@dataclass(slots=True)
class Message:
    """One message. It is mutable, because editing it in place is several times as fast as copying it."""

    line: int
    text: str
    speaker: str | None = None  # normalised by `fold_speaker`
    role: str | None = None  # user, assistant, tool or system, if the file says so
    can_be_response: bool = (
        True  # whether the message may be a response to train on; if false, it is only context
    )
    place: MessagePosition = NO_POSITION
    turn: float = 0.0  # the turn number, if the file gives one
    group: str = ""  # the fallback for `Conversation.group`, if this is the first message


class Conversation(NamedTuple):
    line: int
    messages: list[Message]
    grounding: str = ""
    is_pair: bool = False  # the record is a context with one response
    has_id: bool = False  # the file itself says that these messages are one dialogue
    is_tree: bool = False  # each message answers its parent
    is_whole_file: bool = False  # the rows have no dialogue ids, so reply links or time gaps will split them
    group: str = ""
    rejected: Sequence[Message] = ()  # replies that are worse than the last message; each makes one pair
    labels: Mapping[str, int] | None = None  # the last message's topic, act and emotion, as far as known


def make_message(
    line: int,
    text: str,
    speaker: str,
    role: str = "",
    can_be_response: bool = True,
    place: MessagePosition = NO_POSITION,
) -> Message:
    """Build a Message, normalising the speaker and role. A tool call is never a response to train on."""
    name, known_role, is_call = _identify_speaker(speaker, role)
    return Message(line, text, name, known_role, can_be_response and not is_call, place)


def fold_speaker(speaker: str) -> str:
    """Normalise a speaker's name, so that case, spacing and a final colon or full stop do not matter."""
    return " ".join(unicodedata.normalize("NFKC", repaired(speaker)).split()).casefold().rstrip(".:")


def role_of(speaker: str) -> str | None:
    """Return the chat role that a name such as `gpt` or `human` implies, or None."""
    return _ROLES.get(fold_name(fold_speaker(speaker)))


@lru_cache(maxsize=4096)
def _identify_speaker(speaker: str, role: str) -> tuple[str | None, str | None, bool]:
    name = fold_speaker(speaker) or fold_speaker(role) or None
    is_call = fold_name(role or speaker) in _TOOL_CALL_ROLES
    return name, role_of(role) or role_of(speaker), is_call
