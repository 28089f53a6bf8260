"""The reply scores as torchmetrics metrics."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from evaluation.counts import COLUMNS, References, corpus_scores, count_replies, gram_ids
from evaluation.predictions import Prediction
from evaluation.protocols import find_protocol, scoring_language


class ReplyScores(Metric):
    """BLEU-1..4, Dist-1/2, both F1s and sacreBLEU from 0 to 100, with `n` and the mean `length`.

    Ranks exchange hashes of their n-grams, so Distinct is that of the whole corpus.

    Args:
        language: The replies' language, such as "en" or "zh", which chooses sacreBLEU's tokenizer.
        protocol: "words", or "released" for tokens that are split at spaces.
        **metric_kwargs: Passed on to `torchmetrics.Metric`.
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
        """Count some replies.

        Args:
            predictions: The replies.
            references: For each reply, a text or a list of texts.
        """
        counts = count_replies(predictions, references, self.language, self.protocol)
        self.totals = self.totals + self.totals.new_tensor(counts.rows.sum(0))
        self.unigrams.append(self.totals.new_tensor(gram_ids(counts.tokens, 1)))
        self.bigrams.append(self.totals.new_tensor(gram_ids(counts.tokens, 2)))

    def compute(self) -> dict[str, Tensor]:
        """Score the replies of all ranks, each of which must call this.

        Returns:
            A scalar tensor for each key of `evaluation.counts.score_replies`.
        """
        distinct_grams = [len(dim_zero_cat(ids).cpu().unique()) for ids in (self.unigrams, self.bigrams)]
        scores = corpus_scores(self.totals.cpu().numpy(), distinct_grams, self.smoothing)
        return {
            name: torch.tensor(value, dtype=torch.int64 if name == "n" else torch.float64)
            for name, value in scores.items()
        }


class SubsetScores:
    """A `ReplyScores` for each task and subset of some examples.

    Every rank is given all the examples, so all hold the same metrics whichever replies they get.

    Args:
        examples: By their numbers. Their `prediction` is not read.
        subsets: The numbers of each subset's examples.
        device: Where the ranks exchange tensors.
    """

    def __init__(
        self, examples: Mapping[int, Prediction], subsets: Mapping[str, Collection[int]], device: torch.device
    ) -> None:
        self.examples, self.subsets = examples, subsets
        self.metrics: dict[tuple[str, str], ReplyScores] = {}
        by_task: dict[str, list[Prediction]] = {}
        for example in examples.values():
            by_task.setdefault(example.task, []).append(example)
        for task, rows in by_task.items():
            language = scoring_language((row.reference for row in rows), rows[0].language)
            self.metrics |= {(task, subset): ReplyScores(language).to(device) for subset in subsets}
        for metric in self.metrics.values():
            metric.update([], [])  # torchmetrics would warn on a rank that gets no replies

    def update(self, replies: Sequence[tuple[int, str]]) -> None:
        """Count this rank's replies, each given after its example's number."""
        for (task, subset), metric in self.metrics.items():
            rows = self.subsets[subset]
            chosen = [
                (row, reply) for row, reply in replies if row in rows and self.examples[row].task == task
            ]
            if chosen:
                references = [self.examples[row].references for row, _ in chosen]
                metric.update([reply for _, reply in chosen], references)

    def compute(self) -> dict[str, dict[str, dict[str, float]]]:
        """The scores of all ranks' replies by task, subset and name, without subsets that have no reply."""
        scores: dict[str, dict[str, dict[str, float]]] = {}
        for (task, subset), metric in self.metrics.items():
            values = {name: value.item() for name, value in metric.compute().items()}
            if values["n"]:
                scores.setdefault(task, {})[subset] = values
        return scores
