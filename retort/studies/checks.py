"""Checks that find a mistake in a study before its first job starts.

A study's rows are named sets of settings, and its claims are hypotheses that compare rows.
"""

import json
from collections.abc import Sequence

from datamodules.examples import Examples, cut_splits
from evaluation.scores.baselines import BASELINES
from evaluation.scores.catalogue import METRICS
from evaluation.scores.perplexity import LIKELIHOODS
from retort.config.targets import make_metrics
from retort.config.typed import typed_config
from retort.pipeline.runner import Runner
from retort.pipeline.stages.plan import plan
from retort.pipeline.stages.prepare import Corpora
from retort.pipeline.systems.plan import planned_systems
from retort.studies.fingerprints import unstarted_run
from retort.studies.runs import StudyRun, errors_in_row
from retort.studies.spec import Study
from retort_core.errors import UserError, require_choice
from retort_core.files import text_hash

# A study's tables may list these metrics even if no row measures them, since their models may be unavailable.
_LEARNED_METRICS = ("bertscore", "bleurt", "coherence", "llm_judge")


def check_claims(study: Study, runs: Sequence[StudyRun]) -> None:
    """Check that the study's metrics exist, and that each claim's rows share its metrics and tasks."""
    extra = dict.fromkeys(name for run in runs for name in run.metrics)
    for name in study.metrics:
        require_choice(
            "Each of the study's metrics",
            name,
            dict.fromkeys([*METRICS, *LIKELIHOODS, *extra, *_LEARNED_METRICS]),
        )
    tested = [*(name for name, metric in METRICS.items() if metric.tested), *LIKELIHOODS, *extra]
    all_tables = {table for run in runs for table in run.tables}
    tables = {
        row.name: {table for run in runs if run.row is row for table in run.tables} for row in study.rows
    }
    tables |= dict.fromkeys(BASELINES, all_tables)
    for number, claim in enumerate(study.claims, start=1):
        for name in claim.metrics:
            require_choice(f"The metric of claim {number}", name, tested)
            lacking = [run.row.name for run in runs if name in extra and name not in run.metrics]
            if row := next((row for row in lacking if row in (claim.better, *claim.than)), None):
                raise UserError(f"Claim {number} needs {name}, which the row {row} does not measure.")
            if name in LIKELIHOODS and (named := BASELINES.keys() & {claim.better, *claim.than}):
                raise UserError(f"Claim {number} cannot be tested: the baseline {min(named)} has no {name}.")
        for other in claim.than:
            shared_tasks = [
                task
                for corpus, task in tables[claim.better]
                if claim.covers(corpus, task) and (corpus, claim.than_task or task) in tables[other]
            ]
            missing_tasks = [task for task in claim.tasks if task not in shared_tasks]
            if missing_tasks or not shared_tasks:
                raise UserError(
                    f"Claim {number} cannot be tested: {claim.better} and {other} are not both tested on "
                    f"{missing_tasks[0] if missing_tasks else 'any task'}."
                )


def check_runs(runs: Sequence[StudyRun], corpora: Corpora) -> None:
    """Check each run's corpus and settings as its job would.

    Also check that the rows of a table have the same test set and the same metric settings.
    """
    tested: dict[tuple[str, str], tuple[str, StudyRun]] = {}
    measured: dict[tuple[str, str, str], tuple[str | None, StudyRun]] = {}
    checked, metrics = set(), {}
    for run in sorted(runs, key=lambda run: corpora.key(run.values)):
        if (variant := json.dumps([run.row.name, run.overrides, str(run.replies)])) in checked:
            continue
        checked.add(variant)
        with errors_in_row(run.row):
            settings = typed_config(run.values).data
            test = cut_splits(corpora.read(run.values).splits, settings)["test"]
            if (metrics_key := json.dumps(run.values["metrics"])) not in metrics:
                metrics[metrics_key] = make_metrics(run.values)
            opened = unstarted_run(run.values)
            Runner(opened, plan(opened, planned_systems(opened), metrics[metrics_key])).check()
        for task, test_set in _test_hashes(test).items():
            test_set = (
                f"{test_set} {settings.test_examples} {run.planned.fingerprint.files.get('data.references')}"
            )
            expected, other = tested.setdefault((settings.name, task), (test_set, run))
            if test_set != expected:
                raise _different_examples_error(other.row.name, run.row.name, settings.name, task)
            for name, metric in metrics[metrics_key].items():
                identity, other = measured.setdefault((settings.name, task, name), (metric.identity, run))
                if metric.identity != identity:
                    raise UserError(
                        f"The rows {other.row.name} and {run.row.name} measure {name} in different ways. "
                        "Give the metric the same settings in both rows."
                    )


def _different_examples_error(row: str, other_row: str, corpus: str, task: str) -> UserError:
    return UserError(
        f"The rows {row} and {other_row} test on different examples of {corpus} {task}, so they cannot "
        "share a table. Give them the same test split, or give one of them a different data.name."
    )


def _test_hashes(test: Examples) -> dict[str, str]:
    """Return a hash of each task's test contexts and references."""
    return {
        str(task): text_hash(json.dumps([(test.past(row), test.response(row)) for row in rows]))
        for task, rows in test.rows_by_task().items()
    }
