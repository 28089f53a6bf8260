"""The table printed after a sweep, which ranks each combination of settings by validation scores alone.

A run with `data.evaluate_on=valid` is ranked by its main system, which is the model with all of its add-ons,
such as kNN. Any other run has only the scores that training measured when it chose the checkpoint.
"""

import shlex
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from rich.console import Console

from evaluation.metric import Metric
from evaluation.scores.perplexity import incomparable_likelihoods
from lightning_modules.settings import PAIR_MONITORS
from retort.reports.display import plain, score_text
from retort.reports.formats import TerminalTable
from retort.reports.headlines import RELEVANCE
from retort.reports.layout import Grid, Line
from retort.reports.runs import open_results
from retort.run.results import Results
from retort.run.system import main_system


class ValidationScores(NamedTuple):
    """One run's validation scores.

    Attributes:
        scores: The mean over the tasks, by metric.
        examples: A value that is equal for two runs only if they were scored on the same examples.
        tokens: The hashes of the scored tokens, which show whether two perplexities are comparable.
    """

    scores: dict[str, float]
    examples: Hashable
    tokens: Mapping[str, str]


@dataclass(frozen=True)
class RankedSettings:
    """One combination of a sweep's values, with a run for each seed."""

    label: str  # empty in a sweep over seeds alone
    runs: Sequence[Results]
    by_seed: Sequence[ValidationScores]

    def mean(self, metric: str) -> float | None:
        """Return the mean score over the seeds, or None if a seed lacks that score."""
        if any(metric not in seed.scores for seed in self.by_seed):
            return None
        # Rounded, so that floating-point noise from different batch sizes cannot decide a rank.
        return round(fmean(seed.scores[metric] for seed in self.by_seed), 4)


class Ranking:
    """A sweep's settings from best to worst, by `trainer.monitor` on `trainer.monitor_subset`.

    Attributes:
        metrics: The metrics that decide the order. A later metric only breaks ties.
        groups: The settings that were scored on the same examples, each with its rank. Ties share a rank.
    """

    def __init__(self, folders_by_label: Mapping[str, Sequence[Path]]) -> None:
        """Rank finished runs. The runs under one label, such as `optim.lr=0.01`, differ only in seed."""
        runs_by_label = {label: open_results(sorted(paths)) for label, paths in folders_by_label.items()}
        runs = [run for seeds in runs_by_label.values() for run in seeds]
        self.subset = runs[0].run.config.trainer.monitor_subset
        self.uses_system_scores = all(run.split == "valid" for run in runs)
        read = _system_scores if self.uses_system_scores else _checkpoint_scores
        by_examples: dict[Hashable, list[RankedSettings]] = {}
        for label, seeds in runs_by_label.items():
            settings = RankedSettings(label, seeds, [read(run, self.subset) for run in seeds])
            examples = frozenset(seed.examples for seed in settings.by_seed)
            by_examples.setdefault(examples, []).append(settings)
        self.metrics = _ranking_metrics(runs[0], list(by_examples.values()))
        self.groups = [self._ranked(group) for group in by_examples.values()]

    def _ranked(self, group: Sequence[RankedSettings]) -> list[tuple[int, RankedSettings]]:
        def sort_key(settings: RankedSettings) -> list[float]:
            return [
                (settings.mean(name) or 0) * (-1 if metric.higher_is_better else 1)
                for name, metric in self.metrics.items()
            ]

        ordered = sorted(group, key=sort_key)
        keys = list(map(sort_key, ordered))
        return [(1 + keys.index(key), settings) for key, settings in zip(keys, ordered, strict=True)]

    @property
    def winner(self) -> RankedSettings | None:
        """The settings that beat all others. None if there is a tie, a single entry or several groups."""
        best = [settings for group in self.groups for rank, settings in group if rank == 1]
        return best[0] if len(best) == 1 < len(self.groups[0]) else None

    def grid(self) -> Grid:
        lines = [
            Line(
                [
                    settings.label or settings.runs[0].settings["model.name"],
                    str(rank),
                    str(len(settings.runs)),
                    *(score_text(settings.mean(name)) for name in self.metrics),
                ],
                starts_block=position == 0 and group is not self.groups[0],
            )
            for group in self.groups
            for position, (rank, settings) in enumerate(group)
        ]
        header = ["Settings", "Rank", "Seeds", *(metric.title for metric in self.metrics.values())]
        return Grid(f"Ranked on {self.subset} validation examples", header, lines)


def print_ranking(folders_by_label: Mapping[str, Sequence[Path]], console: Console) -> None:
    """Print the ranking of a sweep's finished runs, and the command that tests the best of them."""
    ranking = Ranking(folders_by_label)
    console.print()
    if ranking.metrics:
        console.print(TerminalTable(ranking.grid()))
    for sentence in _legend(ranking):
        console.print(plain(sentence, "dim"))
    for line in _next_steps(ranking):
        console.print(plain(line), soft_wrap=True)


def _system_scores(results: Results, subset: str) -> ValidationScores:
    """Return the scores of the main system of a run that has `data.evaluate_on=valid`."""
    tasks = results.records[main_system(results.records)].tasks.values()
    by_task = [task.scores.get(subset, {}) for task in tasks]
    shared = [name for name in by_task[0] if all(name in scores for scores in by_task)]
    hashes = [task.diagnostics.get("reference_tokens", {}) for task in tasks]
    return ValidationScores(
        {name: fmean(scores[name] for scores in by_task) for name in shared},
        tuple((task.contexts, task.responses, *task.dialogues.subsets) for task in tasks),
        {key: repr([of_task.get(key) for of_task in hashes]) for key in hashes[0]},
    )


def _checkpoint_scores(results: Results, subset: str) -> ValidationScores:
    """Return the scores that training measured for the run's checkpoint."""
    figures, prefix = results.record.get("validation", {}), "" if subset == "all" else f"{subset}_"
    data, trainer = results.run.config.data, results.run.config.trainer
    sampling = (*data.tasks, trainer.val_examples, trainer.val_replies, trainer.monitor_subset)
    return ValidationScores(
        {name.removeprefix(prefix): score for name, score in figures.items() if name.startswith(prefix)},
        (results.run.split_hashes["valid"], sampling),
        {"pieces": results.record.get("validation_tokens", "")},
    )


def _ranking_metrics(first: Results, groups: Sequence[Sequence[RankedSettings]]) -> dict[str, Metric]:
    """Return `trainer.monitor` and then F1-gain, if every run has them and their scores are comparable."""
    incomparable = {
        name
        for group in groups
        for name in incomparable_likelihoods([seed.tokens for settings in group for seed in settings.by_seed])
    }
    monitor = first.run.config.trainer.monitor
    if monitor in incomparable:  # the models have different tokenizers
        monitor = "bits_per_byte"
    described = first.records["model"].described({})
    if monitor in PAIR_MONITORS:  # a preference loss depends on settings such as model.beta, unlike accuracy
        monitor, accuracy = "preference_accuracy", Metric()
        accuracy.title = "Preference accuracy"
        described = {monitor: accuracy, **described}
    return {
        name: described[name]
        for name in (monitor, RELEVANCE)
        if name not in incomparable
        and all(settings.mean(name) is not None for group in groups for settings in group)
    }


def _legend(ranking: Ranking) -> Iterable[str]:
    if not ranking.metrics:
        yield f"The runs share no score on {ranking.subset} validation examples, so they are not ranked."
    elif len(ranking.metrics) > 1:
        first, second = (metric.title for metric in ranking.metrics.values())
        yield f"{first} decides the rank, and {second} breaks ties."
    if ranking.metrics and len(ranking.groups) > 1:
        yield "Horizontal lines separate settings with different validation examples. Do not compare them."
    if not ranking.uses_system_scores and sum(map(len, ranking.groups)) > 1:
        yield (
            "These scores come from validation during training. To include the effect of kNN, a reranker or "
            "test-time settings, sweep with data.evaluate_on=valid."
        )


def _next_steps(ranking: Ranking) -> Iterable[str]:
    if ranking.winner is None:
        return
    folders = [shlex.quote(str(run.folder.path)) for run in ranking.winner.runs]
    if not ranking.winner.runs[0].run.has_model:  # `retort eval` needs a model
        yield f"To test the best settings, run {ranking.winner.label} with data.evaluate_on=test."
    elif any(run.split == "valid" for run in ranking.winner.runs):
        yield "To test the best settings:"
        yield from (f"  retort eval {folder} data.evaluate_on=test" for folder in folders)
    else:
        yield "For the test scores of the best settings:"
        yield f"  retort compare {' '.join(folders)}"
