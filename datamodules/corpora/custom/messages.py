"""Messages and conversations, as a file gives them."""

import unicodedata
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from datamodules.corpora.custom.values import repaired
from retort_core.tables import fold_name

_CALLS = ("functioncall", "toolcall")
_ROLES = {
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai", *_CALLS], "assistant"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["tool", "function", "ipython", "observation", "toolresponse"], "tool"),
    "functionresponse": "tool",
    **dict.fromkeys(["system", "developer"], "system"),
}


class Place(NamedTuple):
    """What says where a message belongs."""

    time: Any = None  # as written
    id: str = ""
    parent: str = ""
    grounding: str = ""  # for the dialogue that this message opens


NOWHERE = Place()


@dataclass(slots=True)
class Message:
    """Each step of the reader changes it in place, which is several times as fast as making another."""

    line: int
    text: str
    speaker: str | None = None  # folded
    role: str | None = None  # user, assistant, tool or system, if the file says so
    learnt: bool = True  # false keeps it from being a response, whoever says it
    place: Place = NOWHERE
    turn: float = 0.0  # its number, where rows have one
    group: str = ""  # of its row, for the dialogue that this message opens


class Conversation(NamedTuple):
    line: int
    messages: list[Message]
    grounding: str = ""
    is_pair: bool = False
    has_id: bool = False  # the file itself says that these messages are one dialogue
    is_tree: bool = False  # each message answers its parent
    is_whole_file: bool = False  # rows with no dialogue ids, which parents or pauses have yet to divide
    group: str = ""


def spoken(
    line: int, text: str, speaker: str, role: str = "", learnt: bool = True, place: Place = NOWHERE
) -> Message:
    """A message, from its speaker and role as the file spells them."""
    name, known_role, is_call = _who(speaker, role)
    return Message(line, text, name, known_role, learnt and not is_call, place)


def fold_speaker(speaker: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", repaired(speaker)).split()).casefold().rstrip(".:")


def role_of(speaker: str) -> str | None:
    return _ROLES.get(fold_name(fold_speaker(speaker)))


@lru_cache(maxsize=4096)
def _who(speaker: str, role: str) -> tuple[str | None, str | None, bool]:
    name = fold_speaker(speaker) or fold_speaker(role) or None
    is_call = fold_name(role or speaker) in _CALLS
    return name, role_of(role) or role_of(speaker), is_call
