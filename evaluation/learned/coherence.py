"""`coherence`: a trained judge's score for how well a reply continues its context, from 0 to 100."""

from dataclasses import dataclass
from pathlib import Path

from evaluation.judge.judge import CORPUS, Judge
from evaluation.metric import Metric, Replies
from evaluation.pretrained import best_device
from retort_core.errors import UserError


@dataclass
class CoherenceOptions:
    judge: str | None = None  # a folder that `retort judge` wrote


class Coherence(Metric):
    title, heading = "Coherence", "coher-\nence"
    value_range = (0, 100)

    def __init__(self, options: CoherenceOptions) -> None:
        if options.judge is None:
            raise UserError("Set metrics.coherence.judge to a folder that `retort judge` has written.")
        folder = Path(options.judge).expanduser()
        self.judge, record = Judge.open(folder)
        self.judge_data = str(record.get("train_hash")), folder / CORPUS
        self.identity, self.tasks = f"judge {record['fingerprint']}", record["tasks"]

    def applies(self, replies: Replies) -> bool:
        return replies[0].task in self.tasks

    def values(self, replies: Replies) -> list[float | None]:
        """Score each reply against the utterances before it. A dialogue's opening gets no score."""
        judge, answers = self.judge.to(best_device()), [row for row in replies if row.utterances]
        contexts, texts = [row.utterances for row in answers], [row.prediction for row in answers]
        scores = iter(judge.scores(contexts, texts) if answers else ())
        return [next(scores) if row.utterances else None for row in replies]

    def counts(self, replies: Replies) -> list[tuple[float, int]]:
        """Return a (score, 1) pair for each reply, or (0, 0) for a dialogue's opening.

        Overriding this method keeps openings from being treated as missing values. A difference between two
        models is not significant if missing values could reverse it, and openings could reverse any.
        """
        return [(0, 0) if value is None else (value, 1) for value in self.values(replies)]
