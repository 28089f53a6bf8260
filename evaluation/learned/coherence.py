"""`coherence`: how well a judge finds that a reply continues its context, from 0 to 100."""

from dataclasses import dataclass
from pathlib import Path

from evaluation.judge.judge import Judge
from evaluation.learned.pretrained import best_device
from evaluation.metric import Metric, Replies
from retort_core.errors import UserError


@dataclass
class CoherenceOptions:
    judge: str | None = None  # a folder that `retort judge` wrote


class Coherence(Metric):
    title, heading = "Coherence", "coher-\nence"

    def __init__(self, options: CoherenceOptions) -> None:
        if options.judge is None:
            raise UserError("Set metrics.coherence.judge to a folder that `retort judge` has written.")
        self.judge, record = Judge.open(Path(options.judge).expanduser())
        self.identity, self.tasks = f"judge {record['fingerprint']}", record["tasks"]

    def applies(self, replies: Replies) -> bool:
        return replies[0].task in self.tasks

    def values(self, replies: Replies) -> list[float]:
        judge = self.judge.to(best_device())
        return judge.scores([row.context for row in replies], [row.prediction for row in replies])
