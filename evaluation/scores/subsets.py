"""Scores of each task on all its examples, and on the clean, novel and leaked ones.

A task is a language pair, such as `zh-en`. A leaked dialogue is a near copy of training data, and every other
dialogue is clean. A clean dialogue is novel if it is no paraphrase of training data either.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse import dok_matrix
from scipy.sparse.csgraph import connected_components

from evaluation.counts import describe_replies
from evaluation.metric import Metric, Replies, Seen
from evaluation.predictions import Prediction
from evaluation.scores.catalogue import METRICS
from evaluation.statistics.per_dialogue import Statistic, Units, unit_sums
from evaluation.statistics.significance import Estimate, estimate
from evaluation.training_text import TrainingText
from retort_core.text import word_tokens

SUBSETS = ("all", "clean", "novel", "leaked")  # the novel examples are some of the clean ones
_BY_OVERLAP = ("novel", "clean", "leaked")  # from the least overlap with training data to the most

TaskScores = dict[str, dict[str, dict[str, float]]]  # task, subset, metric


@dataclass(frozen=True)
class TaskDialogues:
    """The test dialogues of one task, without their text. Each list has an entry for each dialogue.

    Attributes:
        sizes: The dialogue's number of examples.
        subsets: `leaked`, `novel`, or `clean` for a clean dialogue that is not novel.
        groups: The number of the dialogue's group of related dialogues, if it has one. The bootstrap
            resamples whole groups.
        seen: The dialogues that overlap a learned metric's own training data, by metric and then by position
            in these lists. The value is `leaked` for a near copy, and `clean` for a paraphrase.
    """

    sizes: list[int]
    subsets: list[str]
    groups: list[int | None]
    seen: dict[str, dict[int, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, examples: Sequence[Prediction], seen: Mapping[str, Seen] | None = None) -> "TaskDialogues":
        """Describe one task's dialogues. `seen` is like the attribute, but keyed by dialogue id."""
        dialogues = Replies(examples).dialogues
        first_examples = [examples[rows[0]] for rows in dialogues]
        numbers: dict[str, int] = {}  # groups are numbered, since a group's name may identify a person
        groups = [
            None if row.group is None else numbers.setdefault(row.group, len(numbers))
            for row in first_examples
        ]
        by_position = {
            name: {
                position: subset_of[row.dialogue]
                for position, row in enumerate(first_examples)
                if row.dialogue in subset_of
            }
            for name, subset_of in (seen or {}).items()
        }
        return cls(list(map(len, dialogues)), [row.subset for row in first_examples], groups, by_position)

    @classmethod
    def shared(cls, runs: Sequence["TaskDialogues"]) -> "TaskDialogues":
        """Merge several runs' descriptions of the same dialogues. The order of the runs does not matter.

        A dialogue is clean or novel only if it is so in every run. Dialogues that share a group in any run
        share a group in the result.
        """
        subsets = [_most_overlap(*per_run) for per_run in zip(*(run.subsets for run in runs), strict=True)]
        links = dok_matrix((len(subsets), len(subsets)), dtype=bool)
        seen: dict[str, dict[int, str]] = {}
        for run in runs:
            for first, *others in run.units("all"):
                for other in others:
                    links[first, other] = True
            for name, subset_of in run.seen.items():
                combined = seen.setdefault(name, {})
                for position, assigned in subset_of.items():
                    combined[position] = _most_overlap(assigned, combined.get(position, assigned))
        return cls(runs[0].sizes, subsets, connected_components(links, directed=False)[1].tolist(), seen)

    def reduced_to(self, sizes: Mapping[int, int]) -> "TaskDialogues":
        """Keep some dialogues. `sizes` maps the position of each one to its new number of examples."""
        seen = {
            name: {new: subset_of[old] for new, old in enumerate(sizes) if old in subset_of}
            for name, subset_of in self.seen.items()
        }
        subsets, groups = [self.subsets[old] for old in sizes], [self.groups[old] for old in sizes]
        return TaskDialogues(list(sizes.values()), subsets, groups, seen)

    def units(self, subset: str, metric: str | None = None) -> list[list[int]]:
        """Return a subset's dialogues as units, which the bootstrap resamples whole.

        A unit lists the positions of one group's dialogues, or of one dialogue that has no group. With
        `metric`, overlap with that metric's training data counts as a leak too.
        """
        seen = self.seen.get(metric or "", {})
        units: dict[Hashable, list[int]] = {}
        for position, (assigned, group) in enumerate(zip(self.subsets, self.groups, strict=True)):
            narrowest = _most_overlap(assigned, seen[position]) if position in seen else assigned
            if subset in ("all", narrowest) or (subset, narrowest) == ("clean", "novel"):
                units.setdefault(("alone", position) if group is None else group, []).append(position)
        return list(units.values())

    def examples_in(self, subset: str) -> int:
        return sum(self.sizes[position] for unit in self.units(subset) for position in unit)


def _most_overlap(*subsets: str) -> str:
    return max(subsets, key=_BY_OVERLAP.index)


@dataclass(frozen=True)
class DialogueCounts:
    """One system's statistics for each dialogue of one task, under each metric that applies."""

    sizes: np.ndarray  # replies per dialogue
    statistics: dict[str, Statistic]
    tested: list[str]  # the metrics that get confidence intervals and significance tests

    @classmethod
    def of(
        cls,
        predictions: Sequence[Prediction],
        metrics: Mapping[str, Metric] = METRICS,
        training: TrainingText | None = None,
    ) -> "DialogueCounts":
        """Compute the statistics of one task's replies. Without `training`, skip metrics that need it."""
        replies = Replies(predictions, training)
        statistics = {
            name: metric.statistic(replies) for name, metric in metrics.items() if metric.applies(replies)
        }
        sizes = np.array(list(map(len, replies.dialogues)))
        return cls(sizes, statistics, [name for name in statistics if metrics[name].tested])

    def __len__(self) -> int:
        return len(self.sizes)

    def select(self, units: Units, by_metric: Mapping[str, Units] | None = None) -> "DialogueCounts":
        """Keep only these dialogues. A metric in `by_metric` keeps the dialogues listed there instead."""
        chosen = dict.fromkeys(self.statistics, units) | dict(by_metric or {})
        statistics = {
            name: selected
            for name, statistic in self.statistics.items()
            if len(chosen[name]) and len(selected := statistic.select(chosen[name]))
        }
        tested = [name for name in self.tested if name in statistics]
        return DialogueCounts(unit_sums(self.sizes, units), statistics, tested)

    def of_subset(self, dialogues: TaskDialogues, subset: str) -> "DialogueCounts":
        """Keep one subset. For a learned metric, overlap with its training data counts as a leak too."""
        by_metric = {name: dialogues.units(subset, name) for name in dialogues.seen}
        return self.select(dialogues.units(subset), by_metric)

    def scores(self) -> dict[str, float]:
        scores = {name: statistic.score() for name, statistic in self.statistics.items()}
        defined = {name: score for name, score in scores.items() if not math.isnan(score)}
        return {"n": int(self.sizes.sum())} | defined

    def subset_scores(self, dialogues: TaskDialogues) -> dict[str, dict[str, float]]:
        """Return the scores of each subset that has examples."""
        return {name: self.of_subset(dialogues, name).scores() for name in SUBSETS if dialogues.units(name)}


def estimates(runs: Sequence[DialogueCounts], seeds: Sequence[Hashable] = ()) -> dict[str, Estimate]:
    """Estimate each metric's score and uncertainty from one system's runs.

    A metric is left out if it is not in every run's `tested`, or if it has too few dialogues.
    """
    names = [name for name in runs[0].tested if all(name in run.tested for run in runs)]
    by_metric = {name: estimate([run.statistics[name] for run in runs], seeds) for name in names}
    return {name: result for name, result in by_metric.items() if result}


def by_task(predictions: Iterable[Prediction]) -> dict[str, list[Prediction]]:
    tasks: dict[str, list[Prediction]] = {}
    for row in predictions:
        tasks.setdefault(row.task, []).append(row)
    return tasks


def score_predictions(
    predictions: Sequence[Prediction],
    training: TrainingText | None = None,
    metrics: Mapping[str, Metric] = METRICS,
) -> TaskScores:
    seen = {name: metric.seen_dialogues for name, metric in metrics.items() if metric.seen_dialogues}
    return {
        task: DialogueCounts.of(rows, metrics, training).subset_scores(TaskDialogues.of(rows, seen))
        for task, rows in by_task(predictions).items()
    }


def describe_references(predictions: Sequence[Prediction]) -> TaskScores:
    """Return the `n`, `dist1`, `dist2` and `length` of the references, by task and subset."""
    return {
        task: {
            name: describe_replies(references)
            for name in SUBSETS
            if (references := [word_tokens(row.reference) for row in rows if row.is_in(name)])
        }
        for task, rows in by_task(predictions).items()
    }
