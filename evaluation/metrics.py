"""The reply scores as one torchmetrics metric."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from evaluation.counts import COLUMNS, References, corpus_scores, count_replies, gram_ids
from evaluation.protocols import find_protocol, signature

__all__ = ["ReplyScores", "signature"]


class ReplyScores(Metric):
    """BLEU-1..4, Dist-1/2, both F1s and sacreBLEU from 0 to 100, with `n` and the mean `length`.

    Ranks exchange hashes of their n-grams, so Distinct is that of the whole corpus.
    """

    is_differentiable = False
    full_state_update = False

    totals: Tensor
    unigrams: list[Tensor]
    bigrams: list[Tensor]

    def __init__(self, language: str, protocol: str = "words", **metric_kwargs: Any) -> None:
        super().__init__(**metric_kwargs)
        self.language = language
        self.protocol = protocol
        self.smoothing = find_protocol(protocol, language).smoothing
        self.add_state("totals", torch.zeros(COLUMNS, dtype=torch.int64), dist_reduce_fx="sum")
        self.add_state("unigrams", [], dist_reduce_fx="cat")
        self.add_state("bigrams", [], dist_reduce_fx="cat")
        self.reset()

    def reset(self) -> None:
        super().reset()
        # For a rank without replies torchmetrics would send floats where the others send integers.
        for state in (self.unigrams, self.bigrams):
            state.append(self.totals.new_empty(0))

    def update(self, predictions: Sequence[str], references: References) -> None:
        counts = count_replies(predictions, references, self.language, self.protocol)
        self.totals = self.totals + self.totals.new_tensor(counts.rows.sum(0))
        self.unigrams.append(self.totals.new_tensor(gram_ids(counts.tokens, 1)))
        self.bigrams.append(self.totals.new_tensor(gram_ids(counts.tokens, 2)))

    def compute(self) -> dict[str, Tensor]:
        distinct_grams = [len(dim_zero_cat(ids).cpu().unique()) for ids in (self.unigrams, self.bigrams)]
        scores = corpus_scores(self.totals.cpu().numpy(), distinct_grams, self.smoothing)
        return {
            name: torch.tensor(value, dtype=torch.int64 if name == "n" else torch.float64)
            for name, value in scores.items()
        }
