"""A study's tables, from its kept scores alone: one for each corpus and task, as in `retort compare`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from evaluation.metric import Metric
from evaluation.predictions import Prediction
from evaluation.scores.baselines import BASELINES
from evaluation.scores.published import Setting
from evaluation.scores.subsets import SUBSETS
from evaluation.statistics.units import seen_in_any
from retort.reports.comparison import Group, add_published_rows, method_rows
from retort.reports.methods import Method
from retort.run.reference_tokens import incomparable_likelihoods
from retort.studies.checks import other_examples
from retort.studies.kept import Kept
from retort.studies.runs import StudyRun
from retort.studies.spec import Study
from retort_core.errors import UserError


@dataclass(eq=False)
class KeptMethod(Method):
    runs: list[Any] = field(default_factory=list)  # of Kept

    @property
    def models(self) -> dict[Hashable, str | None]:
        return {run.seed: run.model for run in self.runs if self.is_trained}

    def shares_checkpoints(self, other: Method) -> bool:
        return isinstance(other, KeptMethod) and self.models == other.models and any(self.models.values())


def study_groups(study: Study, kept: Mapping[StudyRun, Kept], code: Mapping[str, Metric]) -> list[Group]:
    tables: dict[tuple[str, str], dict[StudyRun, Kept]] = {}
    for run, scores in kept.items():
        for table in run.tables:
            tables.setdefault(table, {})[run] = scores
    return [_group(study, *table, its_runs, code) for table, its_runs in tables.items()]


def _group(
    study: Study, corpus: str, task: str, kept: Mapping[StudyRun, Kept], code: Mapping[str, Metric]
) -> Group:
    rows: dict[str, list[Kept]] = {}
    for run, scores in kept.items():
        rows.setdefault(run.row.name, []).append(scores)
    _require_comparable(corpus, task, rows)
    runs = list(kept.values())
    methods: list[Method] = [KeptMethod(seeds[0].system, {}, seeds, name) for name, seeds in rows.items()]
    for name in BASELINES:
        if first := next((run for run in kept if name in kept[run].baselines), None):
            methods.append(KeptMethod(name, {}, [kept[first].baseline(name, first.all_scores)], name))
    metrics = {name: metric for run in runs for name, metric in run.described(code).items()}
    left_out = incomparable_likelihoods([run.tasks[task] for run in runs])
    against = next((method for method in methods if method.label == study.baseline), methods[0])
    shown = [name for name in study.metrics or metrics if name in metrics and name not in left_out]
    group = Group(corpus, task, methods, against, _examples(task, runs), metrics, shown)
    group.seen = seen_in_any(run.tasks[task].get("seen", {}) for run in runs)
    group.notes += left_out.values()
    for method in methods:
        counted: list[Any] = method.runs
        group.counts[method] = [run.counts(task, metrics) for run in counted]
    for subset in group.distinct_subsets(SUBSETS):
        group.tables[subset] = method_rows(group, subset)
    add_published_rows(group, [Setting(**one) for run in runs if (one := run.tasks[task]["published"])])
    return group


def _require_comparable(corpus: str, task: str, rows: dict[str, list[Kept]]) -> None:
    (first, (like, *_)), *_ = rows.items()
    measured: dict[str, tuple[str, str]] = {}
    for name, run in ((name, run) for name, seeds in rows.items() for run in seeds):
        if any(run.tasks[task][part] != like.tasks[task][part] for part in ("contexts", "responses")):
            raise other_examples(first, name, corpus, task)
        identities = {metric: one["identity"] for metric, one in run.metrics.items()}
        for metric, identity in (identities | {"BLEU and F1": "|".join(run.signature)}).items():
            expected, other = measured.setdefault(metric, (identity, name))
            if identity != expected:
                raise UserError(
                    f"The rows {other} and {name} measure {metric} in different ways. "
                    "Run `retort measure` on the folders of both."
                )


def _examples(task: str, runs: Sequence[Kept]) -> list[Prediction]:
    """With no text. A dialogue is clean or novel only if it is so in every run."""
    flags = zip(*(run.tasks[task]["subsets"] for run in runs), strict=True)
    grouped = (dict(enumerate(run.tasks[task].get("groups", ()))) for run in runs)
    groups = {number: str(group) for run in grouped for number, group in run.items() if group is not None}
    return [
        Prediction(
            f"{number}:{turn}",
            task,
            [],
            "",
            "",
            "leaked" in subsets,
            set(subsets) == {"novel"},
            group=groups.get(number),
        )
        for number, (size, subsets) in enumerate(zip(runs[0].tasks[task]["sizes"], flags, strict=True))
        for turn in range(size)
    ]
