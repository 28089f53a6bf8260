"""The statistics of single replies, for slicing a comparison and for sorting its examples.

To stay small, a system's saved statistics (its score record) are sums over whole dialogues. This module
therefore recomputes the built-in metrics from the saved predictions, and reads each reference's saved loss.
An optional metric is never recomputed, because it may be slow or cost money. It is available only if it is a
mean over replies, for which the score record also keeps each reply's value.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np

from evaluation.metric import Replies
from evaluation.scores.catalogue import METRICS
from evaluation.scores.perplexity import LIKELIHOODS, likelihood_statistics
from evaluation.scores.subsets import DialogueCounts
from evaluation.statistics.per_dialogue import Means, Statistic, Sums
from retort.reports.comparison import Comparison
from retort.reports.entries import Entry, ScoredRun
from retort.reports.replies import load_matching_predictions, runs_behind, shared_examples
from retort.run.results import Results
from retort_core.errors import UserError


class _SeparateReplies(Replies):
    """Replies that each count as a whole dialogue, so that a metric does not add up their statistics."""

    @cached_property
    def dialogues(self) -> list[list[int]]:
        return [[position] for position in range(len(self))]


class ReplyStatistics:
    """The statistics of each reply in one comparison.

    Attributes:
        runs: The runs that the comparison's entries (its rows) come from.
        examples: The examples that every entry replied to.
        dialogues: The positions in `examples` of each dialogue's examples.
    """

    def __init__(self, comparison: Comparison, runs: Sequence[Results]) -> None:
        self._task, self.runs = comparison.task, runs_behind(comparison.entries, runs)
        self._run_by_path = {run.folder.path: run for run in self.runs}
        self.examples = shared_examples(self.runs, self._task)
        self.dialogues = Replies(self.examples).dialogues
        self._sizes = list(map(len, self.dialogues))
        if self._sizes != comparison.dialogues.sizes:
            file = self.runs[0].folder.predictions(self.runs[0].systems[0])
            raise UserError(f"{file} is damaged: it does not hold the examples that were scored.")

    def counts(self, scored: ScoredRun, metrics: Collection[str]) -> DialogueCounts:
        """Return one run's statistics for each example. Metrics without such statistics are left out."""
        run, stored = self._run_by_path[scored.path], scored.record.tasks[self._task].packed_statistics
        predictions = load_matching_predictions(run, scored.system, self._task, self.runs[0])
        replies = _SeparateReplies(
            replace(row, other_references=example.other_references)
            for row, example in zip(predictions, self.examples, strict=True)
        )
        statistics: dict[str, Statistic | None] = {}
        for name in (name for name in metrics if name in stored):
            if name in METRICS:
                statistics[name] = (
                    METRICS[name].statistic(replies) if METRICS[name].applies(replies) else None
                )
            elif name in LIKELIHOODS:
                statistics[name] = self._likelihoods(run, scored.system, replies).get(name)
            elif list(stored[name]) == ["values"]:  # a mean that kept each reply's exact value
                statistics[name] = self._separate_values(stored[name]["values"])
        found = {name: statistic for name, statistic in statistics.items() if statistic is not None}
        described = scored.record.described({})
        tested = [name for name in found if described[name].tested]
        return DialogueCounts(np.ones(len(replies), dtype=int), found, tested)

    def scores(self, entry: Entry, metrics: Collection[str]) -> dict[str, np.ndarray]:
        """Return the score of each reply of the entry's first seed, by metric. An unscored reply gets NaN.

        Distinct-n is left out, because it describes a set of replies.
        """
        return {
            name: np.apply_along_axis(statistic.formula, 1, statistic.counts)
            for name, statistic in self.counts(entry.distinct_runs[0], metrics).statistics.items()
            if isinstance(statistic, Sums)
        }

    def _likelihoods(self, run: Results, system: str, replies: Replies) -> dict[str, Sums]:
        # A reranked system has the losses of the system that it reranks.
        stage = f"perplexity {run.metrics.get('perplexity_of', {}).get(system, system)}"
        if not run.folder.result(stage).is_file():  # a copy of a run may lack it
            return {}
        losses = run.run.result(stage).get(self._task, [])
        if len(losses) != len(replies):
            raise UserError(f"{run.folder.result(stage)} is damaged: it needs a loss for each example.")
        return likelihood_statistics(replies, losses, is_lossless=True)

    def _separate_values(self, by_dialogue: Sequence[Sequence[float | None]]) -> Means | None:
        """Convert the values of each dialogue's replies to one value per example.

        Return None if the metric scored only some examples, since the record does not say which ones.
        """
        if list(map(len, by_dialogue)) != self._sizes:
            return None
        by_position = dict(zip(chain(*self.dialogues), chain(*by_dialogue), strict=True))
        return Means.of([[by_position[position]] for position in range(len(self.examples))])
