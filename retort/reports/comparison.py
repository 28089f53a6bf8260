"""Runs side by side: one group per corpus and task, with intervals, paired tests and published figures."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from evaluation.counts import describe_replies
from evaluation.metric import Metric
from evaluation.predictions import Prediction
from evaluation.published import Setting, published_scores
from evaluation.significance import DialogueCounts, intervals, paired_test
from evaluation.subsets import SUBSETS, dialogue_positions
from retort.reports.comparability import comparable_predictions, group_runs, require_same_metrics
from retort.reports.methods import Method, find_methods
from retort.reports.results import REFERENCE, RunResults
from retort_core.text import word_tokens

_FEW_DIALOGUES = 30


@dataclass(frozen=True)
class Score:
    value: float
    spread: float | None = None  # the standard deviation over seeds
    interval: tuple[float, float] | None = None
    p_value: float | None = None


@dataclass(frozen=True)
class Row:
    label: str
    kind: str  # trained, baseline, reference or published
    scores: dict[str, Score]
    method: Method | None = None


@dataclass
class Group:
    """The methods that were tested on one task of one corpus."""

    corpus: str
    task: str
    methods: list[Method]
    against: Method  # the other side of every paired test
    examples: list[Prediction]
    leaked: set[str]  # dialogues
    replies: dict[Method, list[str]]  # of each method's first run
    metrics: dict[str, Metric]  # that any of the runs has
    tables: dict[str, list[Row]] = field(default_factory=dict)  # by subset
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.corpus} {self.task}"

    @property
    def sizes(self) -> dict[str, int]:
        return {subset: len(rows) for subset in SUBSETS if (rows := self.examples_of(subset))}

    def examples_of(self, subset: str) -> list[Prediction]:
        if subset == "all":
            return self.examples
        return [row for row in self.examples if (row.dialogue in self.leaked) == (subset == "leaked")]


def compare_runs(
    runs: Sequence[RunResults],
    baseline: RunResults | None = None,
    subsets: Sequence[str] = SUBSETS,
    swept_key: str | None = None,
) -> list[Group]:
    """Tests are against the baseline run's `model` or, in a group without that run, the first row."""
    return [
        _compare_group(corpus, task, members, baseline, subsets, swept_key)
        for (corpus, task), members in group_runs(runs).items()
    ]


def _compare_group(
    corpus: str,
    task: str,
    runs: list[RunResults],
    baseline: RunResults | None,
    subsets: Sequence[str],
    swept_key: str | None,
) -> Group:
    require_same_metrics(runs)
    tested = [comparable_predictions(run, run.systems[0], task, like=runs[0]) for run in runs]
    leaked_in_each = [{row.dialogue for row in examples if row.leaked} for examples in tested]

    methods = find_methods(runs, task, swept_key)
    against = next((method for method in methods if baseline and method.stands_for(baseline)), methods[0])
    metrics = {name: metric for run in runs for name, metric in run.metrics_of("model").items()}
    group = Group(corpus, task, methods, against, tested[0], set().union(*leaked_in_each), {}, metrics)
    counts: dict[Method, list[DialogueCounts]] = {}
    for method in methods:
        for run in method.runs:
            predictions = comparable_predictions(run, method.system, task, like=runs[0])
            counts.setdefault(method, []).append(
                DialogueCounts.of(predictions, run.metrics_of(method.system))
            )
            group.replies.setdefault(method, [row.prediction for row in predictions])

    sizes = group.sizes
    for subset in subsets:
        repeats_all = "all" in group.tables and sizes.get(subset) == sizes["all"]
        if subset in sizes and not repeats_all:
            group.tables[subset] = _rows(group, subset, counts)
    if "all" in group.tables:
        group.tables["all"] += _published_rows(group, runs)
    group.notes += _notes(group, runs, flags_differ=any(leaked != group.leaked for leaked in leaked_in_each))
    return group


def _rows(group: Group, subset: str, counts: dict[Method, list[DialogueCounts]]) -> list[Row]:
    examples = group.examples_of(subset)
    positions = dialogue_positions(group.examples, examples)
    systems = {method: [run.select(positions) for run in runs] for method, runs in counts.items()}

    rows = []
    for method, system in systems.items():
        by_seed = [
            _stored_scores(run, method.system, group.task, subset, len(examples)) | run_counts.scores()
            for run, run_counts in zip(method.runs, system, strict=True)
        ]
        bounds = intervals(system)
        p_values = {} if method is group.against else paired_test(system, systems[group.against])
        scores = {}
        for metric in group.metrics:
            if all(metric in seed for seed in by_seed):
                values = [seed[metric] for seed in by_seed]
                spread = stdev(values) if len(values) > 1 else None
                scores[metric] = Score(fmean(values), spread, bounds.get(metric), p_values.get(metric))
        rows.append(Row(method.label, "trained" if method.is_trained else "baseline", scores, method))
    figures = describe_replies([word_tokens(row.reference) for row in examples])
    own_scores = {name: Score(value) for name, value in figures.items() if name in group.metrics}
    return [*rows, Row(REFERENCE, "reference", own_scores)]


def _stored_scores(run: RunResults, system: str, task: str, subset: str, size: int) -> dict[str, float]:
    """For the scores that the predictions alone do not give, if the run has them for this very subset."""
    stored = run.scores(system, task).get(subset, {})
    return stored if stored.get("n") == size else {}


def _published_rows(group: Group, runs: Sequence[RunResults]) -> list[Row]:
    rows: dict[str, Row] = {}
    for run in runs:
        other_data = any(run.settings.get(f"data.{key}") for key in ("limit", "dedupe", "test_examples"))
        if other_data or run.record.get("data", {}).get("added_dialogues"):
            continue
        setting = Setting(
            corpus=group.corpus,
            trained_tasks=run.tasks,
            turns=str(run.settings.get("data.turns")),
            test_dialogues=run.record.get("data", {}).get("dialogues", {}).get("test", 0),
            test_examples=len(group.examples),
        )
        mix = " multilingual" if len(run.tasks) > 1 else ""
        for entry in published_scores(setting, group.task):
            label = f"{entry.system}{mix} (published)"
            rows[label] = Row(
                label, "published", {name: Score(value) for name, value in entry.scores.items()}
            )
            group.notes.append(
                f"Published rows are as printed by {entry.paper}, from their own training and scorer; "
                "they were not measured here, and no clean figures were published."
            )
    return list(rows.values())


def _notes(group: Group, runs: Sequence[RunResults], flags_differ: bool) -> list[str]:
    notes = [note for run in runs for note in run.notes]
    for run in runs:
        for name, description in run.own_metrics.items():
            if description["tested"] and not description["is_mean"] and name not in run.code:
                notes.append(
                    f"{description['title']} has a formula of its own, so its intervals need --config-dir."
                )
    if flags_differ:
        notes.append("The runs flag different dialogues as leaked; clean means clean in every run.")
    if any(len({row.dialogue for row in group.examples_of(name)}) < _FEW_DIALOGUES for name in group.tables):
        notes.append(f"Intervals on fewer than {_FEW_DIALOGUES} dialogues are rough.")
    return notes
