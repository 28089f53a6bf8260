"""`chat_quality`: how coherent a system's turns in a conversation are, from 0 to 100."""

from collections.abc import Collection

from evaluation.conversations.metric import ConversationMetric, Conversations, TurnValues
from evaluation.judge.judge import Judge
from evaluation.pretrained import best_device

_REVISION = 1  # raise it when the formula changes, so that old and new scores are not compared


class ChatQuality(ConversationMetric):
    """The mean coherence of the system's turns.

    Args:
        judge: The model that scores each turn's coherence.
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
        turns = [
            [(chat.utterances_before(position), chat.messages[position]["content"]) for position in positions]
            for chat in conversations
            for positions in [chat.scored_positions]
        ]
        with_context = [(context, reply) for of_chat in turns for context, reply in of_chat if context]
        contexts, replies = [turn[0] for turn in with_context], [turn[1] for turn in with_context]
        scores = iter(self.judge.to(best_device()).scores(contexts, replies) if replies else ())
        return [[next(scores) if context else None for context, _ in of_chat] for of_chat in turns]
