"""A conversation that a system held, and the JSON Lines files of such conversations.

A system is a way of replying, such as a model alone, a model with kNN retrieval, or a baseline.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from retort_core.errors import UserError
from retort_core.files import write_text

CHAT_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Conversation:
    """An opening, and the turns that a system and its partner added to it.

    Attributes:
        id: The opening's name, which is the same for every system. It is the test dialogue's index in its
            split, or the opening's position in its file. Both count from 0.
        task: The language that the system reads and the one that it writes, such as `zh-en`.
        messages: The whole conversation as chat messages, with `role` and `content`. After the opening, the
            system speaks as the `assistant` and its partner as the `user`. A message with the chat role
            `system` is grounding, such as a persona, which nobody speaks.
        opening: How many of the first messages were given, including any grounding.
        self_chat: Whether the system was its own partner, and so also wrote the `user`'s turns.
        dialogue: The test dialogue that the opening comes from, or None for an opening from elsewhere.
    """

    id: str
    task: str
    messages: list[dict[str, str]]
    opening: int = 0
    self_chat: bool = False
    dialogue: str | None = None

    def __post_init__(self) -> None:
        if not all(message.get("role") in CHAT_ROLES and "content" in message for message in self.messages):
            raise ValueError(f"each message needs content and a role ({', '.join(CHAT_ROLES)})")
        if not 0 <= self.opening <= len(self.messages):
            raise ValueError(f"opening must be from 0 to {len(self.messages)}, the number of messages")

    @property
    def language(self) -> str:
        """The language that the system should write."""
        return self.task.partition("-")[2]

    @property
    def scored_positions(self) -> list[int]:
        """The positions in `messages` of the turns that the system wrote. Only those turns are scored."""
        roles = ("assistant", "user") if self.self_chat else ("assistant",)
        after_opening = range(self.opening, len(self.messages))
        return [position for position in after_opening if self.messages[position]["role"] in roles]

    @property
    def replies(self) -> list[str]:
        """The texts that the system wrote, in order."""
        return [self.messages[position]["content"] for position in self.scored_positions]

    def utterances_before(self, position: int) -> list[str]:
        """Return what both speakers said before the message at `position`, without any grounding."""
        return [message["content"] for message in self.messages[:position] if message["role"] != "system"]

    def to_line(self) -> str:
        """Return the conversation as a line of a JSON Lines file, with its line end."""
        return json.dumps(asdict(self), ensure_ascii=False) + "\n"


_CONVERSATION = TypeAdapter(Conversation)


def write_conversations(path: Path, conversations: Iterable[Conversation]) -> None:
    write_text(path, "".join(conversation.to_line() for conversation in conversations))


def read_conversations(path: Path) -> list[Conversation]:
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    conversations = []
    for number, line in enumerate(lines, start=1):
        try:
            conversations.append(_CONVERSATION.validate_json(line))
        except ValidationError as error:
            first = error.errors()[0]
            reason = ": ".join([*map(str, first["loc"][:1]), first["msg"]])
            raise UserError(f"{path}, line {number} is not a conversation. {reason}.") from error
    return conversations
