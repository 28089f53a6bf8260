"""Collection of live ratings, in which people chat with systems without knowing which one replies.

A system is a way of replying, such as a model or a baseline. A rater either grades whole conversations, each
with one system, or picks the better of two systems' replies after each message. The rater's page gets only a
`RaterView`, so it never learns which system wrote a reply and cannot change the transcript.
"""

import random
import secrets
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Literal, NamedTuple

from pydantic import BaseModel

from evaluation.ratings.criteria import CRITERIA, MAX_REPLIES, Criterion
from evaluation.ratings.live_folder import (
    Answer,
    Conversation,
    GradedConversation,
    LiveFolder,
    Message,
    Pick,
    Reply,
    Tie,
)
from evaluation.ratings.sheets import blind_reply, usual_capitals
from retort_core.errors import UserError

MAX_MESSAGE_CHARACTERS = 1_000


class Refused(UserError):
    """A request that the rater's conversation does not allow. The message names no system."""


class Position(NamedTuple):
    """The point in a conversation at which a request was made. It lets a repeated request be recognised."""

    rater: str
    conversation_id: str
    turn: int  # the number of messages on the rater's page


class RaterView(BaseModel):
    """Everything that a rater's page is told."""

    rater: str
    conversation_id: str
    messages: list[Message]
    offered: list[str]  # two replies to pick from, or none
    answers: int  # the number of answers that this rater has given
    criteria: list[Criterion]  # empty if the rater picks between replies
    task: str
    min_replies: int
    max_replies: int = MAX_REPLIES
    max_message_characters: int = MAX_MESSAGE_CHARACTERS


class Collection:
    """The state of a live rating, which continues from what is in `folder`.

    Every change is written before it takes effect in memory, so a failed write changes nothing. The methods
    must be called from one thread.

    Args:
        folder: The rating's folder. The caller must hold its lock.
        min_replies: The number of replies that a conversation needs before it can be graded.
        generator: The source of the random assignments. By default, they cannot be predicted.
    """

    def __init__(self, folder: LiveFolder, min_replies: int, generator: random.Random | None = None) -> None:
        self.folder, self.setup, self.min_replies = folder, folder.read_setup(), min_replies
        self._random = generator or random.SystemRandom()
        # The keys are (conversation id, turn) for a pick or a tie, and (conversation id, None) for grades.
        self._answers = {answer.question: answer for answer in folder.read_answers(self.setup)}
        self._conversations = {current.rater: current for current in folder.read_conversations()}

    def view(self, rater: str) -> RaterView:
        """Return what the rater's page shows. A new rater gets an empty conversation."""
        conversation = self._current(rater)
        messages = conversation.messages
        return RaterView(
            rater=conversation.rater,
            conversation_id=conversation.id,
            messages=shown_messages(messages, self.setup.task),
            offered=self._shown_offer(conversation),
            answers=sum(
                answer.rater == conversation.rater and not (isinstance(answer, Tie) and answer.identical)
                for answer in self._answers.values()
            ),
            criteria=list(CRITERIA[self.setup.criteria]) if self.setup.criteria else [],
            task=self.setup.task,
            min_replies=self.min_replies,
        )

    def context_for(self, position: Position, text: str) -> list[Message] | None:
        """Return the conversation with the rater's new message appended, or None for a repeated request."""
        message, conversation = Message(role="user", content=text), self._current(position.rater)
        messages_since = conversation.messages[position.turn :]
        if conversation.id == position.conversation_id and messages_since[:1] == [message]:
            return None
        self._require_current(position)
        if conversation.offered:
            raise Refused("Pick one of the two replies first.")
        if len(conversation.messages) >= 2 * MAX_REPLIES:
            raise Refused(f"A conversation can have at most {MAX_REPLIES} replies.")
        return [*conversation.messages, message]

    def add_message(self, position: Position, text: str, replies: Mapping[str, str]) -> None:
        """Add the rater's message, with the reply of the assigned system or the replies of the assigned pair.

        `replies` holds every system's reply to the message.
        """
        if (context := self.context_for(position, text)) is None:
            return
        conversation = self._current(position.rater).model_copy(update={"messages": context})
        if self.setup.criteria:
            conversation.system = conversation.system or self._assign(conversation.rater, count=1)[0]
            conversation.messages.append(_bot_message(replies[conversation.system]))
        else:
            pair = self._assign(conversation.rater, count=2)
            conversation.offered = [Reply(system=system, text=replies[system]) for system in pair]
        self._store(conversation)

    def grade(self, position: Position, grades: Mapping[str, int]) -> None:
        """Save the grades of the rater's conversation, which ends it."""
        if not (names := self.setup.criterion_names) or grades.keys() != set(names):
            raise Refused("These are not the grades that the page asks for.")
        saved = self._answers.get((position.conversation_id, None))
        if isinstance(saved, GradedConversation) and saved.grades == grades:
            return
        conversation = self._require_current(position)
        if conversation.system is None or len(conversation.messages) < 2 * self.min_replies:
            raise Refused(f"The conversation needs {self.min_replies} replies before you can grade it.")
        self._save(
            GradedConversation(
                conversation_id=conversation.id,
                rater=conversation.rater,
                system=conversation.system,
                rating=fmean(grades.values()),
                grades={name: grades[name] for name in names},
                messages=conversation.messages,
            )
        )

    def pick(self, position: Position, choice: Literal[0, 1] | None) -> None:
        """Save the index of the better one of the offered replies. None means that neither is better."""
        saved = self._answers.get((position.conversation_id, position.turn))
        if saved and choice == (saved.chosen_position if isinstance(saved, Pick) else None):
            return
        conversation = self._require_current(position)
        if not conversation.offered:
            raise Refused("There are no replies to pick from.")
        self._save(_tie(conversation, identical=False) if choice is None else _pick(conversation, choice))

    def start_again(self, position: Position) -> None:
        """Start a new conversation. Refuse while a grade or pick is due, as skipping could bias results."""
        conversation = self._current(position.rater)
        if conversation.id != position.conversation_id:  # the request is a repeat
            return
        if conversation.system or conversation.offered:
            raise Refused("Give your answer before you start a new conversation.")
        self._store(_new_conversation(conversation.rater))

    def _current(self, rater: str) -> Conversation:
        """Return the rater's conversation, updated for any answer that has been saved since it was stored.

        Saved grades start a new conversation, and a saved pick or tie appends a reply. Because the update
        happens here, saving an answer takes one write, and a crash right after that write loses nothing.
        """
        # Raters who type their name in two ways must still count as one person.
        rater = " ".join(unicodedata.normalize("NFKC", rater).casefold().split())
        conversation = self._conversations.get(rater)
        if conversation is None or (conversation.id, None) in self._answers:
            return self._store(_new_conversation(rater))
        if not conversation.offered:
            return conversation
        question = (conversation.id, len(conversation.messages))
        if question not in self._answers and len(set(self._shown_offer(conversation))) == 1:
            self._save(_tie(conversation, identical=True))
        if (answer := self._answers.get(question)) is None:
            return conversation
        # After a tie, the first reply is kept. This favours no system, since the replies are in random order.
        reply = answer.chosen[0] if isinstance(answer, Pick) else _bot_message(conversation.offered[0].text)
        continued = {"messages": [*conversation.messages, reply], "offered": []}
        return self._store(conversation.model_copy(update=continued))

    def _require_current(self, position: Position) -> Conversation:
        conversation = self._current(position.rater)
        if (conversation.id, len(conversation.messages)) != (position.conversation_id, position.turn):
            raise Refused("That was not saved, because the conversation had already moved on.")
        return conversation

    def _assign(self, rater: str, count: int) -> list[str]:
        """Draw `count` systems, in random order.

        Choose the set of systems that this rater has had least often, so that a lenient rater favours no
        system. Break ties by how often all raters together have had each set, and then at random.
        """
        assignments = list(self._assignments())
        overall = Counter(systems for _, systems in assignments)
        for_rater = Counter(systems for assignee, systems in assignments if assignee == rater)
        options = [frozenset(systems) for systems in combinations(self.setup.systems, count)]
        drawn = min(
            options, key=lambda systems: (for_rater[systems], overall[systems], self._random.random())
        )
        return self._random.sample(sorted(drawn), count)

    def _assignments(self) -> Iterator[tuple[str, frozenset[str]]]:
        """Yield the rater and the systems of each assignment so far, whether or not it has been answered."""
        for answer in self._answers.values():
            yield answer.rater, answer.rated_systems
        for current in self._conversations.values():
            if current.system and (current.id, None) not in self._answers:
                yield current.rater, frozenset([current.system])
            if current.offered and (current.id, len(current.messages)) not in self._answers:
                yield current.rater, frozenset(reply.system for reply in current.offered)

    def _shown_offer(self, conversation: Conversation) -> list[str]:
        return [_shown(reply.text, conversation.messages, self.setup.task) for reply in conversation.offered]

    def _save(self, answer: Answer) -> None:
        self.folder.add_answer(answer)
        self._answers[answer.question] = answer

    def _store(self, conversation: Conversation) -> Conversation:
        self.folder.write_conversation(conversation)
        self._conversations[conversation.rater] = conversation
        return conversation


def shown_messages(messages: Sequence[Message], task: str) -> list[Message]:
    """Return a conversation as a rater sees it."""
    return [
        message if message.role == "user" else _bot_message(_shown(message.content, messages[:turn], task))
        for turn, message in enumerate(messages)
    ]


def _shown(reply: str, context: Sequence[Message], task: str) -> str:
    """Normalise a reply's spacing and capitals. Names are capitalised as the rater has written them."""
    capitals = usual_capitals(message.content for message in context if message.role == "user")
    if task.endswith("-en"):
        capitals["i"] = "I"
    return blind_reply(reply, capitals)


def _new_conversation(rater: str) -> Conversation:
    return Conversation(id=f"c{secrets.token_hex(8)}", rater=rater)


def _bot_message(text: str) -> Message:
    return Message(role="assistant", content=text)


def _pick(conversation: Conversation, choice: Literal[0, 1]) -> Pick:
    chosen, rejected = conversation.offered[choice], conversation.offered[1 - choice]
    return Pick(
        conversation_id=conversation.id,
        rater=conversation.rater,
        prompt=conversation.messages,
        chosen=(_bot_message(chosen.text),),
        rejected=(_bot_message(rejected.text),),
        chosen_system=chosen.system,
        rejected_system=rejected.system,
        chosen_position=choice,
    )


def _tie(conversation: Conversation, identical: bool) -> Tie:
    first, second = conversation.offered
    return Tie(
        conversation_id=conversation.id,
        rater=conversation.rater,
        prompt=conversation.messages,
        replies=(first, second),
        identical=identical,
    )
