"""The rules for a study's claims and searches that use scores of whole conversations.

A row is a named set of settings. A row's search runs each candidate (a combination of values from a grid) on
the validation split, and ranks the candidates by one score.
"""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean

from conf.schema import ConversationSettings
from retort.config.values import Values
from retort.pipeline.stages.measure import conversation_scores
from retort.run.fingerprint import read_settings
from retort.run.score_record import ScoreRecord
from retort.studies.runs import StudyRun
from retort.studies.schema import Claim
from retort_core.errors import UserError


def require_same_conversations(number: int, claim: Claim, runs: Sequence[StudyRun]) -> None:
    """Refuse a claim about conversations unless its rows hold them with the same settings."""
    first_by_table: dict[tuple[str, str], tuple[Values, StudyRun]] = {}
    for run in (run for run in runs if run.row.name in (claim.better, *claim.than)):
        if conversation_scores(run.values).keys().isdisjoint(claim.metrics):
            continue
        if claim.than_task:
            raise UserError(f"Claim {number} cannot be tested: each task has its own conversations.")
        settings = read_settings(run.values, ["conversations"]) | {"conversations.tasks": None}
        for table in (table for table in run.tables if claim.covers(*table)):
            expected, other = first_by_table.setdefault(table, (settings, run))
            if settings != expected:
                raise UserError(
                    f"Claim {number} cannot be tested: {other.title} and {run.title} differ in their "
                    "`conversations` settings. They need the same openings, turns and partner."
                )


def candidate_conversations(values: Values, ranked_by: str | None) -> Values:
    """Return a candidate's `conversations` settings. It converses only if `ranked_by` needs that."""
    if ranked_by not in conversation_scores(values):
        return asdict(ConversationSettings())
    # The winner is tested on the file of openings, so the candidates start from validation dialogues.
    return {**values["conversations"], "openings": None}


def mean_conversation_score(seeds: Sequence[ScoreRecord], first: ScoreRecord, metric: str) -> float:
    """Return a candidate's mean score over its seeds and tasks. `first` is the first candidate's record."""
    means = []
    for task, results in first.tasks.items():
        if (expected := results.conversations) is None or metric not in expected.metrics:
            continue
        for scores in (record.tasks[task].conversations for record in seeds):
            if scores is None or scores.setup != expected.setup:
                raise UserError(
                    f"The candidates' {task} conversations differ in their openings, turns or partner, so "
                    f"{metric} cannot rank them. Remove that setting from the search."
                )
            if (mean := scores.means(scores.setup.subsets[-1]).get(metric)) is None:
                raise UserError(f"Some candidates have no {metric}. Choose another metric for `by`.")
            means.append(mean)
    return fmean(means)
