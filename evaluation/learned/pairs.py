"""Metrics in which a network compares a reply with a reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from evaluation.learned.pretrained import by_length
from evaluation.metric import Metric, Replies
from retort_core.errors import require


class PairMetric(Metric):
    """It goes by the corpus's own reference, and scores a pair once however many systems share it."""

    def __init__(self, batch_size: int) -> None:
        require(batch_size > 0, f"The batch size of {self.title}", batch_size, "at least 1")
        self.batch_size = batch_size
        self._known: dict[tuple[str, str], float] = {}

    def pair_scores(self, references: Sequence[str], predictions: Sequence[str]) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def values(self, replies: Replies) -> list[float]:
        pairs = [(row.reference, row.prediction) for row in replies]
        new = [pair for pair in dict.fromkeys(pairs) if pair not in self._known]
        for rows in by_length([len(one) + len(other) for one, other in new], self.batch_size):
            batch = [new[row] for row in rows]
            self._known.update(zip(batch, self.pair_scores(*zip(*batch, strict=True)).tolist(), strict=True))
        return [self._known[pair] for pair in pairs]
