"""`chat_quality`: whether a system's turns both follow from the conversation and add to it, from 0 to 100.

A turn's value is the geometric mean of its coherence and its lexical diversity, so a turn needs both to
score well. Neither part is fitted to human ratings.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection

from evaluation.conversations.conversation import Conversation
from evaluation.conversations.metric import ConversationMetric, Conversations, TurnValues
from evaluation.judge.judge import Judge
from evaluation.pretrained import best_device
from retort_core.text import letter_tokens

_REVISION = 2  # raise it when the formula changes, so that old and new scores are not compared
# How many of a speaker's latest words are searched for a repeat. Without such a limit, common words would
# lower the diversity of every long turn and every long conversation.
_RECENT_WORDS = 50


def lexical_diversity(conversation: Conversation) -> list[float]:
    """Return, for each of the system's turns, the percentage of words that the speaker has not just used.

    A turn without words gets 0. In a script without spaces, such as Chinese, each character is a word.
    """
    recent_words = defaultdict[str, deque[str]](lambda: deque(maxlen=_RECENT_WORDS))
    percentages = []
    for message in conversation.messages:
        words, of_speaker = letter_tokens(message["content"]), recent_words[message["role"]]
        new_words = 0
        for word in words:
            new_words += word not in of_speaker
            of_speaker.append(word)
        percentages.append(100 * new_words / max(1, len(words)))
    return [percentages[position] for position in conversation.scored_positions]


class ChatQuality(ConversationMetric):
    """The geometric mean of a turn's coherence and lexical diversity, averaged over the system's turns.

    Args:
        judge: The trained model that scores a turn's coherence with the turns before it, from 0 to 100.
        tasks: The tasks that the judge was trained for, such as `en-en`.
        identity: The judge's name and version.
    """

    title, heading = "Chat-quality", "chat\nquality"
    value_range = (0, 100)

    def __init__(self, judge: Judge, tasks: Collection[str], identity: str) -> None:
        self.judge, self.tasks = judge, tasks
        self.identity = f"{identity}, formula {_REVISION}"

    def applies_to_conversations(self, conversations: Conversations) -> bool:
        return conversations[0].task in self.tasks

    def turn_values(self, conversations: Conversations) -> TurnValues:
        """Score each of the system's turns. A turn that opens its conversation gets None."""
        return [
            [
                None if coherence is None else math.sqrt(coherence * diversity)
                for coherence, diversity in zip(coherences, lexical_diversity(chat), strict=True)
            ]
            for chat, coherences in zip(conversations, self._coherences(conversations), strict=True)
        ]

    def _coherences(self, conversations: Conversations) -> TurnValues:
        """Have the judge score all turns at once. It cannot score a turn that has no context."""
        contexts = [list(map(chat.utterances_before, chat.scored_positions)) for chat in conversations]
        judged_contexts, judged_replies = [], []
        for chat, of_chat in zip(conversations, contexts, strict=True):
            for context, reply in zip(of_chat, chat.replies, strict=True):
                if context:
                    judged_contexts.append(context)
                    judged_replies.append(reply)
        judge = self.judge.to(best_device())
        scores = iter(judge.cached_scores(judged_contexts, judged_replies) if judged_replies else ())
        return [[next(scores) if context else None for context in of_chat] for of_chat in contexts]
