"""`coherence`: how well a reply continues its context, from 0 to 100, as scored by a trained judge model."""

from dataclasses import dataclass
from pathlib import Path

from evaluation.conversations.metric import ConversationMetric
from evaluation.conversations.quality import ChatQuality
from evaluation.judge.judge import CORPUS, Judge
from evaluation.metric import Replies
from evaluation.pretrained import best_device
from retort_core.errors import UserError


@dataclass
class CoherenceOptions:
    judge: str | None = None  # a folder that `retort judge` wrote


class Coherence(ConversationMetric):
    """Scores single replies. Its judge also gives conversations their `chat_quality`."""

    title, heading = "Coherence", "coher-\nence"
    value_range = (0, 100)

    def __init__(self, options: CoherenceOptions) -> None:
        if options.judge is None:
            raise UserError("Set metrics.coherence.judge to a folder that `retort judge` has written.")
        folder = Path(options.judge).expanduser()
        self.judge, record = Judge.open(folder)
        self.judge_data = str(record.get("train_hash")), folder / CORPUS
        self.identity, self.tasks = f"judge {record['fingerprint']}", record["tasks"]

    @classmethod
    def conversation_name(cls, name: str) -> str:
        return "chat_quality" if name == "coherence" else super().conversation_name(name)

    def for_conversations(self) -> ChatQuality:
        return ChatQuality(self.judge, self.tasks, str(self.identity))

    def applies(self, replies: Replies) -> bool:
        return replies[0].task in self.tasks

    def values(self, replies: Replies) -> list[float | None]:
        """Score each reply against the utterances before it. A reply that opens its dialogue gets None."""
        judge, with_context = self.judge.to(best_device()), [row for row in replies if row.utterances]
        contexts, texts = [row.utterances for row in with_context], [row.prediction for row in with_context]
        scores = iter(judge.cached_scores(contexts, texts) if with_context else ())
        return [next(scores) if row.utterances else None for row in replies]

    def counts(self, replies: Replies) -> list[tuple[float, int]]:
        """Return a (score, 1) pair for each reply, or (0, 0) for a reply that opens its dialogue.

        This repeats `Metric.counts` on purpose: without an override, the unscored openings would count as
        missing values. A difference between two models is not significant if missing values could reverse it,
        so the openings would hide real differences.
        """
        return [(0, 0) if value is None else (value, 1) for value in self.values(replies)]
