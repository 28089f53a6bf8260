"""Scores of how much a system repeats itself and its partner in a conversation.

Turns are compared by their word bigrams, without case or punctuation. In a script without spaces, such as
Chinese, each character is a word. A turn with no words says nothing new, so it gets each score's worst value.
Otherwise a silent system would win all three scores.
"""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from evaluation.conversations.conversation import Conversation
from evaluation.conversations.metric import ConversationMetric, Conversations, TurnValues
from retort_core.text import letter_tokens

_LOOP_SIMILARITY = 0.8  # two turns count as the same if the Dice coefficient of their bigrams is this or more

Bigram = tuple[str, ...]


def bigrams(text: str) -> list[Bigram]:
    """Return the text's word bigrams. A text of one word has that word as its only entry."""
    words = letter_tokens(text)
    return [(words[0],)] if len(words) == 1 else list(pairwise(words))


class _Turn(NamedTuple):
    """The bigrams of a turn that the system wrote, and those of each speaker's earlier turns."""

    bigrams: list[Bigram]
    same_speaker: list[set[Bigram]]
    other_speaker: list[set[Bigram]]


def _scored_turns(conversation: Conversation) -> Iterator[_Turn]:
    said: dict[str, list[set[Bigram]]] = {"assistant": [], "user": []}
    scored = set(conversation.scored_positions)
    for position, message in enumerate(conversation.messages):
        if (speaker := message["role"]) in said:
            grams, other = bigrams(message["content"]), "user" if speaker == "assistant" else "assistant"
            if position in scored:
                yield _Turn(grams, list(said[speaker]), list(said[other]))
            said[speaker].append(set(grams))


class Repetition(ConversationMetric):
    """The percentage of a turn's bigrams that its speaker has already used, in that turn or before it."""

    title, higher_is_better, value_range = "Chat-repetition", False, (0, 100)

    def turn_values(self, conversations: Conversations) -> TurnValues:
        return [list(map(_repetition, _scored_turns(conversation))) for conversation in conversations]


def _repetition(turn: _Turn) -> float:
    new = set(turn.bigrams).difference(*turn.same_speaker)
    return 100 - 100 * len(new) / max(1, len(turn.bigrams))


class Echo(ConversationMetric):
    """The percentage of a turn's bigrams that come from the other speaker's latest turn."""

    title, higher_is_better, value_range = "Chat-echo", False, (0, 100)

    def turn_values(self, conversations: Conversations) -> TurnValues:
        return [list(map(_echo, _scored_turns(conversation))) for conversation in conversations]


def _echo(turn: _Turn) -> float:
    heard = turn.other_speaker[-1] if turn.other_speaker else set()
    unheard = [gram for gram in turn.bigrams if gram not in heard]
    return 100 - 100 * len(unheard) / max(1, len(turn.bigrams))


class TurnsToLoop(ConversationMetric):
    """The number of turns that the system writes before it first repeats a whole turn of either speaker.

    A conversation that never loops counts all of the system's turns.
    """

    title, value_range = "Turns to loop", (0, math.inf)
    turn_title, needs_equal_lengths = "Conversations without a loop (%)", True

    def turn_values(self, conversations: Conversations) -> TurnValues:
        """Give each turn 100 until the conversation's first loop, and 0 from that turn on."""
        by_conversation = (
            accumulate((0 if _loops(turn) else 100 for turn in _scored_turns(conversation)), min)
            for conversation in conversations
        )
        return [list(values) for values in by_conversation]

    def conversation_values(
        self, conversations: Conversations, turn_values: TurnValues | None
    ) -> list[float]:
        assert turn_values is not None
        return [sum(map(bool, of_turns)) for of_turns in turn_values]


def _loops(turn: _Turn) -> bool:
    grams = set(turn.bigrams)
    return not grams or any(
        2 * len(grams & earlier) / (len(grams) + len(earlier)) >= _LOOP_SIMILARITY
        for earlier in (*turn.same_speaker, *turn.other_speaker)
    )
