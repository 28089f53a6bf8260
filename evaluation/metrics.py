"""torchmetrics classes that score generated replies."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from evaluation.counts import COLUMNS, References, corpus_scores, count_replies, gram_ids
from evaluation.metric import Metric as ReplyMetric
from evaluation.predictions import Prediction
from evaluation.protocols import find_protocol
from evaluation.scores.subsets import TaskScores, score_predictions
from evaluation.training_text import TrainingText


class ReplyScores(Metric):
    """BLEU-1..4, Dist-1/2, character F1, word F1 and sacreBLEU, each from 0 to 100.

    The result also has the number of replies, `n`, and their mean `length`. Processes exchange the hashes of
    their n-grams, so Distinct is computed over the whole corpus.

    Args:
        language: The replies' language, such as "en" or "zh", which chooses sacreBLEU's tokenizer.
        protocol: "words", or "released" to split tokens at spaces, as XDailyDialog's script does.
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
        # Without an empty integer tensor, a rank that has no replies would send floats to the other ranks.
        for state in (self.unigrams, self.bigrams):
            state.append(self.totals.new_empty(0))

    def update(self, predictions: Sequence[str], references: References) -> None:
        """Add a batch of replies.

        Args:
            predictions: The replies.
            references: For each reply, a text or a list of texts.
        """
        counts = count_replies(predictions, references, self.language, self.protocol)
        self.totals = self.totals + self.totals.new_tensor(counts.rows.sum(0))
        self.unigrams.append(self.totals.new_tensor(gram_ids(counts.tokens, 1)))
        self.bigrams.append(self.totals.new_tensor(gram_ids(counts.tokens, 2)))

    def compute(self) -> dict[str, Tensor]:
        """Score the replies of all ranks. Every rank must call this method.

        Returns:
            A scalar tensor for each key of `evaluation.counts.score_replies`.
        """
        distinct_grams = [len(dim_zero_cat(ids).cpu().unique()) for ids in (self.unigrams, self.bigrams)]
        scores = corpus_scores(self.totals.cpu().numpy(), distinct_grams, self.smoothing)
        return {
            name: torch.tensor(value, dtype=torch.int64 if name == "n" else torch.float64)
            for name, value in scores.items()
        }


class SubsetScores(Metric):
    """The scores of each task and subset, computed in the same way as a run's test scores.

    A task is a language pair, such as `zh-en`. The subsets (all, clean, novel and leaked) divide the examples
    by their overlap with training data.

    The state holds the replies themselves, since a metric may need all of a task's replies at once.

    Args:
        examples: The examples to score, by index. Their `prediction` field is ignored.
        metrics: The metrics to compute, by name.
        training: The training split's text. If it is None, the metrics that need it are left out.
        **metric_kwargs: Passed on to `torchmetrics.Metric`.
    """

    is_differentiable = False
    full_state_update = False

    lines: list[Tensor]  # one line of JSON for each update, as bytes

    def __init__(
        self,
        examples: Mapping[int, Prediction],
        metrics: Mapping[str, ReplyMetric],
        training: TrainingText | None = None,
        **metric_kwargs: Any,
    ) -> None:
        super().__init__(**metric_kwargs)
        self.examples, self.metrics, self.training_text = examples, metrics, training
        self.add_state("lines", [], dist_reduce_fx="cat")
        self.update([])  # even a rank without replies must have bytes to send

    def update(self, replies: Sequence[tuple[int, str]]) -> None:
        """Add (example index, reply) pairs. Indices that are not in `examples` are ignored."""
        line = json.dumps([(row, reply) for row, reply in replies if row in self.examples]) + "\n"
        self.lines.append(torch.frombuffer(bytearray(line, "ascii"), dtype=torch.uint8).to(self.device))

    def compute(self) -> TaskScores:
        """Score the replies of all ranks by task, subset and metric. Subsets with no reply are left out."""
        lines = dim_zero_cat(self.lines).cpu().numpy().tobytes().splitlines()
        replies = sorted(pair for line in lines for pair in json.loads(line))
        predictions = [replace(self.examples[row], prediction=reply) for row, reply in replies]
        return score_predictions(predictions, self.training_text, self.metrics)
