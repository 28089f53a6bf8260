"""Runs side by side: one group per corpus and task, with intervals, paired tests and published figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev

from evaluation.counts import describe_replies
from evaluation.metric import Metric
from evaluation.predictions import Prediction
from evaluation.scores.published import Setting, published_scores
from evaluation.scores.subsets import SUBSETS, select_subset
from evaluation.statistics.significance import (
    FEWEST_DIALOGUES,
    SIGNIFICANT,
    DialogueCounts,
    Difference,
    Estimate,
    compare_estimates,
    estimates,
    holm,
)
from evaluation.statistics.units import Seen, resampling_units, seen_in_any, with_seen
from retort.reports.comparability import (
    comparable_predictions,
    group_runs,
    require_same_metrics,
    shared_examples,
)
from retort.reports.display import distinct_subsets
from retort.reports.methods import Method, find_methods, rename
from retort.run.reference_tokens import incomparable_likelihoods
from retort.run.results import REFERENCE, Results
from retort_core.text import word_tokens

STAR, DAGGER = "*", "†"  # two methods differ; two sets of checkpoints do


@dataclass(frozen=True)
class Score:
    value: float
    spread: float | None = None  # the standard deviation over seeds
    interval: tuple[float, float] | None = None
    difference: Difference | None = None  # from the row that the others are tested against
    p_value: float | None = None  # the difference's, corrected for the column's other rows

    @property
    def mark(self) -> str:
        if self.difference is None or self.p_value is None or self.p_value >= SIGNIFICANT:
            return ""
        return STAR if self.difference.of_methods else DAGGER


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
    metrics: dict[str, Metric]  # that any of the runs has
    shown: list[str]  # the metrics that get a column if they were measured
    replies: dict[Method, list[Prediction]] = field(default_factory=dict)  # of each method's first run
    counts: dict[Method, list[DialogueCounts]] = field(default_factory=dict)  # of each of its runs
    tables: dict[str, list[Row]] = field(default_factory=dict)  # by subset
    notes: list[str] = field(default_factory=list)
    seen: Mapping[str, Seen] = field(default_factory=dict)  # by learned metric, what it was trained on
    named_metrics: list[str] = field(default_factory=list)  # the user's choice for tables and plots
    named_subset: str | None = None  # the user's choice for the findings
    _scores: dict[str, dict[Method, dict[str, Score]]] = field(default_factory=dict, init=False)

    @property
    def title(self) -> str:
        return f"{self.corpus} {self.task}"

    @property
    def main_subset(self) -> str:
        """The subset that the findings are about. Only the user may choose one that includes leaks."""
        return self.named_subset or "novel"

    @property
    def sizes(self) -> dict[str, int]:
        return {subset: len(rows) for subset in SUBSETS if (rows := self.examples_of(subset))}

    def examples_of(self, subset: str) -> list[Prediction]:
        return [row for row in self.examples if row.is_in(subset)]

    def is_testable(self, subset: str) -> bool:
        return self.dialogues_in(subset) >= FEWEST_DIALOGUES

    def dialogues_in(self, subset: str) -> int:
        """Count the subset's dialogues, with each group of dialogues as one."""
        return len(resampling_units(self.examples, subset))

    def units(self, subset: str, metric: str) -> list[list[int]]:
        """Return what a test of this metric resamples, as positions of dialogues."""
        return resampling_units(with_seen(self.examples, self.seen.get(metric, {})), subset)

    def distinct_subsets(self, wanted: Sequence[str]) -> list[str]:
        """Return those that get a table. Subsets of equal examples may still differ for a learned metric."""
        sizes = self.sizes
        return [name for name in wanted if name in sizes] if self.seen else distinct_subsets(sizes, wanted)

    def scores(self, subset: str) -> dict[Method, dict[str, Score]]:
        """By metric. Every table and finding takes its figures from here."""
        if subset not in self._scores:
            self._scores[subset] = _tested_scores(self, subset)
        return self._scores[subset]

    def counts_of(self, method: Method, subset: str) -> list[DialogueCounts]:
        return [select_subset(run, self.examples, subset, self.seen) for run in self.counts[method]]


def compare_runs(
    runs: Sequence[Results],
    baseline: Results | None = None,
    subsets: Sequence[str] = SUBSETS,
    swept_key: str | None = None,
    names: Mapping[str, str] | None = None,
    baseline_system: str = "model",
) -> list[Group]:
    """Tests are against that system of the baseline run or, in a group without that run, the first row.

    `names` replace the labels of rows, or of the rows of run folders.
    """
    grouped = group_runs(runs)
    methods = {key: find_methods(members, key[1], swept_key) for key, members in grouped.items()}
    rename([method for own in methods.values() for method in own], names or {})
    against = {
        key: next((own for own in rows if baseline and own.stands_for(baseline, baseline_system)), rows[0])
        for key, rows in methods.items()
    }
    return [
        _compare_group(*key, members, methods[key], against[key], subsets) for key, members in grouped.items()
    ]


def _compare_group(
    corpus: str,
    task: str,
    runs: list[Results],
    methods: list[Method],
    against: Method,
    subsets: Sequence[str],
) -> Group:
    require_same_metrics(runs)
    metrics = {name: metric for run in runs for name, metric in run.metrics_of("model").items()}
    left_out = incomparable_likelihoods([run.token_hashes(task) for run in runs])
    metrics = {name: metric for name, metric in metrics.items() if name not in left_out}
    group = Group(corpus, task, methods, against, shared_examples(runs, task), metrics, list(metrics))
    group.seen = seen_in_any(run.seen_by_metrics for run in runs)
    group.notes += left_out.values()
    for method in methods:
        for run in method.runs:
            replies = comparable_predictions(run, method.system, task, like=runs[0])
            pairs = zip(group.examples, replies, strict=True)
            rows = [replace(row, prediction=reply.prediction) for row, reply in pairs]
            measured = {name: one for name, one in run.metrics_of(method.system).items() if name in metrics}
            counts = DialogueCounts.of(rows, measured, None)
            group.counts.setdefault(method, []).append(counts)
            group.replies.setdefault(method, replies)

    for subset in group.distinct_subsets(subsets):
        group.tables[subset] = [*method_rows(group, subset), _reference_row(group, subset)]
    add_published_rows(group, [published_setting(run, task) for run in runs])
    group.notes += _notes(group, runs, subsets)
    return group


def _tested_scores(group: Group, subset: str) -> dict[Method, dict[str, Score]]:
    counts = {method: group.counts_of(method, subset) for method in group.methods}
    estimated = {method: estimates(runs, method.seeds) for method, runs in counts.items()}
    scores = {method: _scores(group, method, subset, counts[method], estimated[method]) for method in counts}
    paired = {
        method: method.shares_checkpoints(group.against) for method in counts if method is not group.against
    }
    for name, theirs in estimated[group.against].items():
        value_range = group.metrics[name].value_range
        column = {
            method: difference
            for method, is_paired in paired.items()
            if (ours := estimated[method].get(name))
            and (difference := compare_estimates(ours, theirs, is_paired, value_range))
        }
        for method, p_value in zip(column, holm([own.p_value for own in column.values()]), strict=True):
            scores[method][name] = replace(scores[method][name], difference=column[method], p_value=p_value)
    return scores


def _scores(
    group: Group, method: Method, subset: str, counts: list[DialogueCounts], estimated: dict[str, Estimate]
) -> dict[str, Score]:
    by_run = [
        _stored_scores(group, run, method.system, subset, int(own.sizes.sum())) | own.scores()
        for run, own in zip(method.runs, counts, strict=True)
    ]
    scores = {}
    for name in (name for name in group.metrics if all(name in run for run in by_run)):
        values, interval = (
            [run[name] for run in by_run],
            estimated[name].interval if name in estimated else None,
        )
        if interval:
            lowest, highest = group.metrics[name].value_range
            interval = max(interval[0], lowest), min(interval[1], highest)
        scores[name] = Score(fmean(values), stdev(values) if len(values) > 1 else None, interval)
    return scores


def method_rows(group: Group, subset: str) -> list[Row]:
    return [
        Row(method.label, "trained" if method.is_trained else "baseline", scores, method)
        for method, scores in group.scores(subset).items()
    ]


def _reference_row(group: Group, subset: str) -> Row:
    figures = describe_replies([word_tokens(row.reference) for row in group.examples_of(subset)])
    own_scores = {name: Score(value) for name, value in figures.items() if name in group.metrics}
    return Row(REFERENCE, "reference", own_scores)


def _stored_scores(group: Group, run: Results, system: str, subset: str, size: int) -> dict[str, float]:
    """For the scores that the predictions alone do not give, if the run has them for this very subset."""
    stored = run.scores(system, group.task).get(subset, {})
    return (
        {name: stored[name] for name in stored if name not in group.seen} if stored.get("n") == size else {}
    )


def published_setting(run: Results, task: str) -> Setting | None:
    """What decides whether a paper's figures apply. None for a run that changes its corpus."""
    data = run.record.get("data", {})
    other_data = any(run.settings.get(f"data.{key}") for key in ("limit", "dedupe", "test_examples"))
    if other_data or data.get("added_dialogues"):
        return None
    return Setting(
        corpus=str(run.settings.get("data.name")),
        trained_tasks=run.tasks,
        turns=str(run.settings.get("data.turns")),
        test_dialogues=data.get("dialogues", {}).get("test", 0),
        test_examples=sum(row.task == task for row in run.predictions(run.systems[0])),
    )


def add_published_rows(group: Group, settings: Sequence[Setting | None]) -> None:
    rows: dict[str, Row] = {}
    for setting in filter(None, settings) if "all" in group.tables else ():
        mix = " multilingual" if len(setting.trained_tasks) > 1 else ""
        for entry in published_scores(setting, group.task):
            label = f"{entry.system}{mix} (published)"
            rows[label] = Row(
                label, "published", {name: Score(value) for name, value in entry.scores.items()}
            )
            group.notes.append(
                f"Published rows are as printed by {entry.paper}, from their own training and scorer; "
                "they were not measured here, and no clean figures were published."
            )
    if rows:
        group.tables["all"] += rows.values()


def _notes(group: Group, runs: Sequence[Results], subsets: Sequence[str]) -> list[str]:
    names = {note: [run.name for run in runs if note in run.notes] for run in runs for note in run.notes}
    notes = [note if len(of) == len(runs) else f"{', '.join(of)}: {note}" for note, of in names.items()]
    for run in runs:
        for name, description in run.extra_metrics.items():
            if description["tested"] and not description["is_mean"] and name not in run.code:
                notes.append(
                    f"{description['title']} has a formula of its own, so its intervals need --config-dir."
                )
    flags = [row.subset for row in group.examples]
    if any(
        [row.subset for row in run.predictions("model") if row.task == group.task] != flags for run in runs
    ):
        notes.append("The runs flag different dialogues; clean and novel mean clean and novel in every run.")
    if several := sum(bool(row.other_references) for row in group.examples):
        notes.append(
            f"{several:,} of the {len(group.examples):,} {group.task} examples have several references, and "
            "every system's BLEU and F1 use them all."
        )
    if not all(map(group.is_testable, group.tables)):
        notes.append(f"A subset with fewer than {FEWEST_DIALOGUES} dialogues gets no intervals and no tests.")
    if subsets and not group.tables:
        notes.append(f"{group.title} has no {subsets[0]} test examples.")
    return notes
