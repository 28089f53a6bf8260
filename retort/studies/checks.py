"""Checks that find a mistake in a study before its first job starts.

A study's rows are named sets of settings, and its claims are hypotheses that compare rows. A row's search
ranks its candidates (the combinations of settings in its grid) on the validation split.
"""

import json
from collections.abc import Sequence

from datamodules.audit.audited import AuditedCorpus
from datamodules.examples import DividedCorpus, Examples, cut_splits
from evaluation.scores.baselines import BASELINES
from evaluation.scores.catalogue import METRICS
from evaluation.scores.perplexity import LIKELIHOODS
from retort.config.targets import make_metrics
from retort.config.typed import typed_config
from retort.config.values import is_under
from retort.pipeline.runner import Runner
from retort.pipeline.stages.plan import plan
from retort.pipeline.stages.prepare import Corpora
from retort.pipeline.systems.plan import planned_systems
from retort.run.ancestry import with_ancestry
from retort.run.run import calls_server
from retort.studies.conversations import require_same_conversations
from retort.studies.fingerprints import unstarted_run
from retort.studies.runs import StudyRun, errors_in_row
from retort.studies.search import RANKED_SUBSET, Search, SearchCandidate, too_few_examples_error
from retort.studies.spec import Study
from retort_core.errors import UserError, require_choice
from retort_core.files import text_hash

# A study's tables may list these metrics even if no row measures them, since their models may be unavailable.
_LEARNED_METRICS = ("bertscore", "bleurt", "coherence", "llm_judge", "chat_quality", "chat_llm_judge")


def check_claims(study: Study, runs: Sequence[StudyRun]) -> None:
    """Check that the study's metrics exist, and that each claim's rows share its metrics and tasks."""
    extra_metrics = dict.fromkeys(name for run in runs for name in run.metrics)
    for name in study.metrics:
        require_choice(
            "Each of the study's metrics",
            name,
            dict.fromkeys([*METRICS, *LIKELIHOODS, *extra_metrics, *_LEARNED_METRICS]),
        )
    testable = [*(name for name, metric in METRICS.items() if metric.tested), *LIKELIHOODS, *extra_metrics]
    # The command line may switch metrics off. A claim in such a metric then stays undecided, and is no error.
    if study.has_metrics_override:
        testable += [name for name in _LEARNED_METRICS if name not in extra_metrics]
    all_tables = {table for run in runs for table in run.tables}
    tables = {row.name: set[tuple[str, str]]() for row in study.rows}
    for run in runs:
        tables[run.row.name].update(run.tables)
    tables |= dict.fromkeys(BASELINES, all_tables)
    for number, claim in enumerate(study.claims, start=1):
        for name in claim.metrics:
            require_choice(f"The metric of claim {number}", name, testable)
            lacking = [run.row.name for run in runs if name in extra_metrics and name not in run.metrics]
            if row := next((row for row in lacking if row in (claim.better, *claim.than)), None):
                raise UserError(f"Claim {number} needs {name}, which the row {row} does not measure.")
            if name in LIKELIHOODS and (named := BASELINES.keys() & {claim.better, *claim.than}):
                raise UserError(f"Claim {number} cannot be tested: the baseline {min(named)} has no {name}.")
        require_same_conversations(number, claim, runs)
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


def check_splits(runs: Sequence[StudyRun]) -> None:
    """Refuse a study in which some rows are scored on the validation split, and others on the test split."""
    row_by_split = {run.values["data"]["evaluate_on"]: run.row.name for run in runs}
    if len(row_by_split) > 1:
        raise UserError(
            f"the row {row_by_split['valid']} has data.evaluate_on=valid, but {row_by_split['test']} is "
            "scored on the test split. Give all rows the same value."
        )


def check_searches(searches: Sequence[Search], test_runs: Sequence[StudyRun]) -> None:
    """Check that each search's metric exists, and that it can tell the candidates apart."""
    rankable = [name for name, metric in METRICS.items() if metric.higher_is_better is not None]
    for search in searches:
        row = search.row
        extra_metrics = [name for run in test_runs if run.row is row for name in run.planned.scores]
        with errors_in_row(row):
            require_choice(
                "the search's `by`", row.ranked_by, dict.fromkeys([*LIKELIHOODS, *rankable, *extra_metrics])
            )
            if row.ranked_by in LIKELIHOODS and any(calls_server(run.values) for run in search.runs):
                raise UserError(
                    f"model=api has no {row.ranked_by}. Add a metric of the replies to the search, such as "
                    "`by: f1_gain`."
                )
            for key, values in row.grid.items():
                if row.ranked_by in LIKELIHOODS and len(values) > 1 and is_under(key, ("decode", "rerank")):
                    raise UserError(
                        f"{key} changes only the replies, so {row.ranked_by} cannot rank its values. Add a "
                        "metric of the replies to the search, such as `by: f1_gain`."
                    )
            _check_candidates(search)


def _check_candidates(search: Search) -> None:
    """Refuse candidates that would give the same run, or that would be scored on different tasks."""
    first, by_settings = search.candidates[0], dict[str, SearchCandidate]()
    for candidate in search.candidates:
        run = candidate.runs[0]
        other = by_settings.setdefault(
            json.dumps(run.planned.fingerprint.settings, sort_keys=True), candidate
        )
        if other is not candidate:
            raise UserError(
                f"the candidates {other.title} and {candidate.title} would give the same results. Remove "
                "one of them from the search."
            )
        if run.tables != first.runs[0].tables:
            raise UserError(
                f"the candidates {first.title} and {candidate.title} have different corpora or tasks, so "
                "they cannot be ranked. Use `each` to vary those."
            )


def check_novel_examples(candidate_runs: Sequence[StudyRun], corpora: Corpora) -> None:
    """Check that enough validation examples are novel to rank candidates on.

    A novel example is not a copy or a paraphrase of training data. This check is too slow for `--plan`.
    """
    checked = set()
    for run in candidate_runs:
        config = typed_config(run.values)
        data, model = config.data, config.model
        selection = data.dedupe, data.leak_threshold, data.test_examples
        key = corpora.hash(run.values), *data.tasks, *selection, model.pretrained
        if key not in checked:
            checked.add(key)
            with errors_in_row(run.row):
                corpus = with_ancestry(corpora.read(run.values), model.pretrained, model.revision)
                divided = DividedCorpus(AuditedCorpus.audit(corpus, data), data)
                # A candidate's `test` split is its validation split, limited by `data.test_examples`.
                if not divided.can_choose_on(RANKED_SUBSET, "test"):
                    raise too_few_examples_error()


def check_runs(runs: Sequence[StudyRun], corpora: Corpora) -> None:
    """Check each run's corpus and settings as its job would.

    Also check that the rows of a table have the same test set and the same metric settings, and likewise the
    candidates of a search.
    """
    # These hold the first test set for each (corpus, task, row), and the first metric settings for each
    # (corpus, task, metric), with the run that had them. The row is "" except for a search's candidates.
    test_sets: dict[tuple[str, str, str], tuple[str, StudyRun]] = {}
    metric_identities: dict[tuple[str, str, str], tuple[str | None, StudyRun]] = {}
    checked, metrics, test_hashes = set(), {}, {}
    for run in sorted(runs, key=lambda run: corpora.key(run.values)):
        if (
            variant := json.dumps([run.row.name, run.overrides, str(run.replies), run.is_candidate])
        ) in checked:
            continue
        checked.add(variant)
        with errors_in_row(run.row):
            opened = unstarted_run(run.values)
            settings = opened.config.data
            if (
                corpus_key := (corpora.key(run.values), settings.evaluate_on, settings.references)
            ) not in test_hashes:
                test = cut_splits(corpora.read(run.values).splits, settings)["test"]
                test_hashes[corpus_key] = _test_hashes(test)
            if (metrics_key := json.dumps(run.values["metrics"])) not in metrics:
                metrics[metrics_key] = make_metrics(run.values)
            # These checks read the model that training starts from. If a parent has yet to train that
            # model, they are left to the job.
            if not run.parents or run.can_start:
                Runner(opened, plan(opened, planned_systems(opened), metrics[metrics_key])).check()
        for task, test_set in test_hashes[corpus_key].items():
            test_set = (
                f"{test_set} {settings.test_examples} {run.planned.fingerprint.files.get('data.references')}"
            )
            table = settings.name, task, run.row.name if run.is_candidate else ""
            expected, other = test_sets.setdefault(table, (test_set, run))
            if test_set != expected:
                raise _different_examples_error(other, run, f"{settings.name} {task}")
            for name, metric in metrics[metrics_key].items():
                identity, other = metric_identities.setdefault(
                    (settings.name, task, name), (metric.identity, run)
                )
                if metric.identity != identity:
                    raise UserError(
                        f"The rows {other.row.name} and {run.row.name} measure {name} in different ways. "
                        "Give the metric the same settings in both rows."
                    )


def _different_examples_error(run: StudyRun, other: StudyRun, table: str) -> UserError:
    if run.is_candidate:
        return UserError(
            f"In the row {run.row.name}: the candidates {run.label} and {other.label} have different "
            f"validation examples of {table}, so they cannot be ranked. Remove that setting from the search."
        )
    return UserError(
        f"The rows {run.row.name} and {other.row.name} test on different examples of {table}, so they cannot "
        "share a table. Give them the same test split, or give one of them a different data.name."
    )


def _test_hashes(test: Examples) -> dict[str, str]:
    """Return a hash of each task's test contexts and references."""
    return {
        str(task): text_hash(json.dumps([(test.past(row), test.response(row)) for row in rows]))
        for task, rows in test.rows_by_task().items()
    }
