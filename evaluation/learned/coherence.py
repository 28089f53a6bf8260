"""`coherence`: a judge's belief, from 0 to 100, that a reply is the true one and not a wrong one."""

from dataclasses import dataclass
from pathlib import Path

import torch

from evaluation.learned.judge import Contexts, Judge, evened
from evaluation.learned.pretrained import best_device
from evaluation.metric import Metric, Replies
from retort_core.errors import UserError

_REPLIES_AT_ONCE = 512
_MOST_TURNS = 40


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
        self._vectors: dict[str, torch.Tensor] = {}  # all systems share the contexts

    def applies(self, replies: Replies) -> bool:
        return replies[0].task in self.tasks

    @torch.no_grad()
    def values(self, replies: Replies) -> list[float]:
        judge, values = self.judge.to(best_device()), []
        texts = dict.fromkeys(text for row in replies for text in (*row.context, row.prediction))
        if new := [text for text in texts if text not in self._vectors]:
            self._vectors.update(zip(new, judge.embed(list(map(evened, new))).cpu(), strict=True))
        places = {text: place for place, text in enumerate(texts)}
        vectors = torch.stack([self._vectors[text] for text in texts]).to(best_device())
        for start in range(0, len(replies), _REPLIES_AT_ONCE):
            rows = replies[start : start + _REPLIES_AT_ONCE]
            contexts = Contexts.of(
                [[places[text] for text in row.context[-_MOST_TURNS:]] for row in rows], vectors.device
            )
            logits = judge.logits(
                vectors, contexts, vectors[[places[row.prediction] for row in rows]][:, None]
            )
            values += (100 * logits[:, 0].sigmoid()).tolist()
        # Training never shows the judge an empty reply.
        return [value if row.prediction.strip() else 0.0 for row, value in zip(replies, values, strict=True)]
