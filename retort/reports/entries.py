"""The entries of a comparison: each system with all of its seeds, and its baselines.

A system is a way of replying within a run: the model, the model with kNN, or a baseline. Its score record
holds its statistics for each test dialogue.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from evaluation.scores.baselines import BASELINES
from evaluation.statistics.significance import FEWEST_PAIRED_SEEDS
from retort.run.score_record import ConversationScores, ConversationSetup, ScoreRecord, TaskRecord


@dataclass(frozen=True)
class ScoredRun:
    """The score record of one system of one run.

    Attributes:
        record: The system's record.
        baselines: The records of the same run's baselines, by name.
        path: The run folder or the study's score file that the record came from.
    """

    record: ScoreRecord
    baselines: Mapping[str, ScoreRecord]
    path: Path

    @property
    def system(self) -> str:
        return self.record.system

    def sort_key(self, task: str) -> tuple[bool, Any, str, str]:
        """Order runs by seed, and then by content, so that the order of the input never matters."""
        seed = self.record.seed or 0
        return isinstance(seed, str), seed, self.record.tasks[task].replies, self.record.model or ""


@dataclass(eq=False)
class Entry:
    """One system on one task, with a run for each of its seeds. An entry is a row of that task's tables.

    Attributes:
        name: The system's name for readers, such as `gpt + knn`.
        task: The task.
        runs: The runs, which differ in nothing but their seed.
        settings: The settings that the replies depend on, by dotted key.
        details: The settings that distinguish entries of the same name, such as `optim.lr=0.001`.
        baselines: The baselines from the entry's own training data, by name. `add_baselines` fills this in.
    """

    name: str
    task: str
    runs: list[ScoredRun]
    settings: dict[str, Any] = field(default_factory=dict)
    details: str = ""
    baselines: dict[str, "Entry"] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.name} {self.details}" if self.details else self.name

    @property
    def system(self) -> str:
        return self.runs[0].system

    @property
    def is_trained(self) -> bool:
        """Whether the system is anything but a baseline. Imported replies count as trained."""
        return self.system not in BASELINES

    @cached_property
    def distinct_runs(self) -> list[ScoredRun]:
        """The runs in order of seed. A checkpoint that was evaluated twice counts once."""
        distinct: list[ScoredRun] = []
        for run in sorted(self.runs, key=lambda run: run.sort_key(self.task)):
            if not any(self._is_retest(run.record, other.record) for other in distinct):
                distinct.append(run)
        return distinct

    @property
    def records(self) -> list[ScoreRecord]:
        return [run.record for run in self.distinct_runs]

    @property
    def results(self) -> list[TaskRecord]:
        """Each distinct run's results on the task."""
        return [record.tasks[self.task] for record in self.records]

    @property
    def conversations(self) -> list[ConversationScores]:
        """The scores of whole conversations, for each distinct run that held any."""
        return [results.conversations for results in self.results if results.conversations]

    @property
    def seeds(self) -> list[Hashable]:
        """Each distinct run's seed. A baseline has none."""
        return [record.seed for record in self.records if self.is_trained]

    @property
    def warnings(self) -> list[str]:
        """The warnings about this entry's scores. Each kind appears once, with the first run's text."""
        by_kind: dict[str, list[str]] = {}
        for record in self.records:
            texts = {
                warning.kind: warning.text for warning in record.warnings if warning.task in (None, self.task)
            }
            for kind, text in texts.items():
                by_kind.setdefault(kind, []).append(text)
        total = len(self.records)
        return [
            texts[0] if len(texts) == total else f"{texts[0].rstrip('.')} ({len(texts)} of {total} runs)."
            for texts in by_kind.values()
        ]

    def is_paired_with(self, other: "Entry") -> bool:
        """Return whether a significance test of the two entries pairs their runs by seed.

        The rule never looks at the scores, since choosing the test that gives the lower p-value would
        inflate the rate of false positives.
        """
        has_same_seeds = set(self.seeds) == set(other.seeds)
        has_enough_seeds = len(set(self.seeds)) >= FEWEST_PAIRED_SEEDS
        return self.shares_checkpoints_with(other) or (has_same_seeds and has_enough_seeds)

    def shares_checkpoints_with(self, other: "Entry") -> bool:
        """Return whether the entries use the same trained models, as a model does with and without kNN."""
        models, other_models = (
            {(record.seed, record.model) for record in entry.records} for entry in (self, other)
        )
        return models == other_models and all(model for _, model in models)

    def _is_retest(self, record: ScoreRecord, other: ScoreRecord) -> bool:
        # Equal weights are enough, because floating-point rounding can change one checkpoint's replies.
        has_same_weights = record.model is not None and record.model == other.model
        has_same_replies = record.tasks[self.task].replies == other.tasks[self.task].replies
        return record.seed == other.seed and (has_same_weights or has_same_replies)


def add_baselines(entries: Sequence[Entry]) -> list[Entry]:
    """Fill in each entry's `baselines`, and return the distinct baselines. The entries share one task.

    The `random` baseline depends on the seed, so entries with the same training data all use the baselines of
    the run with the lowest seed.
    """
    task = entries[0].task
    by_seed = sorted(entries, key=lambda entry: entry.distinct_runs[0].sort_key(task))
    for name in BASELINES:
        by_training_data: dict[Hashable, ScoredRun] = {}
        by_replies: dict[str, list[tuple[Entry, ScoredRun]]] = {}
        for entry in by_seed:
            first = entry.distinct_runs[0]
            if (record := first.baselines.get(name)) is None:
                continue
            data = record.training_data or record.tasks[task].replies, record.knows_labels
            run = by_training_data.setdefault(data, ScoredRun(record, {}, first.path))
            by_replies.setdefault(run.record.tasks[task].replies, []).append((entry, run))
        for sharing in by_replies.values():
            # Score records from an earlier release lack the newer metrics.
            most_complete = max((run for _, run in sharing), key=lambda run: _metric_count(run, task))
            baseline = Entry(name, task, [most_complete])
            for entry, _ in sharing:
                entry.baselines[name] = baseline
    in_order = [entry.baselines[name] for name in BASELINES for entry in entries if name in entry.baselines]
    return list(dict.fromkeys(in_order))


def entries_by_setup(entries: Sequence[Entry]) -> dict[ConversationSetup, list[Entry]]:
    """Regroup one task's entries by how their conversations were held. Runs without any are left out.

    An entry's runs may have different setups, as when `retort eval` gave one model several partners. So each
    setup gets a copy of the entry, with only the runs that have that setup, and with those runs' baselines.
    """
    by_setup: dict[ConversationSetup, list[tuple[Entry, Entry]]] = {}
    for entry in (entry for entry in entries if entry.is_trained):
        runs: dict[ConversationSetup, list[ScoredRun]] = {}
        for run in entry.runs:
            if scores := run.record.tasks[entry.task].conversations:
                runs.setdefault(scores.setup, []).append(run)
        for setup in runs:
            by_setup.setdefault(setup, []).append((entry, replace(entry, runs=runs[setup], baselines={})))
    regrouped = {}
    for setup in sorted(by_setup, key=lambda s: (s.partner or "", s.turns, s.count, s.openings)):
        copies = [copy for _, copy in by_setup[setup]]
        regrouped[setup] = [*copies, *add_baselines(copies)]
        for original, copy in by_setup[setup]:
            for name in copy.baselines.keys() & original.baselines.keys():
                labelled = original.baselines[name]
                copy.baselines[name].name, copy.baselines[name].details = labelled.name, labelled.details
    return regrouped


def _metric_count(run: ScoredRun, task: str) -> int:
    return len(run.record.tasks[task].packed_statistics)
