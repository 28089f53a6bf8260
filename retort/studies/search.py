"""A row's hyperparameter search: its candidates, and their ranking on validation data.

A row is a named set of settings in a study. Its grid lists values for some further settings, and a candidate
is one combination of those values. Each candidate is run on the validation split, once per search seed. The
ranking is computed from those runs' score records whenever it is needed, so no winner is ever stored.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from datamodules.examples import MIN_SELECTION_EXAMPLES
from evaluation.metric import Metric
from evaluation.scores.perplexity import incomparable_likelihoods
from evaluation.scores.subsets import TaskDialogues
from retort.config.overrides import Overrides
from retort.config.targets import make_metrics
from retort.config.values import flatten
from retort.run.score_record import ScoreRecord
from retort.studies.conversations import mean_conversation_score
from retort.studies.runs import StudyRun
from retort.studies.spec import StudyRow
from retort_core.errors import UserError

# Rank only on dialogues that neither copy nor paraphrase training data, so that memorisation is not rewarded.
RANKED_SUBSET = "novel"


@dataclass(eq=False)
class SearchCandidate:
    """One point of a grid. `settings` maps each searched key to a value, and `runs` has one run per seed."""

    settings: Overrides
    runs: list[StudyRun]

    @property
    def title(self) -> str:
        return " ".join(map("=".join, self.settings.items()))


@dataclass(frozen=True)
class Ranking:
    """The state of a search at one moment.

    Attributes:
        records: The score records of each candidate whose runs have all ended.
        scores: The mean score of those candidates over seeds and tasks, the best first. A candidate whose
            training diverged has no score.
        metric: The metric of those scores, if there are any.
        winner: The best candidate. It is None until every candidate has ended.
        problem: The reason why the candidates cannot be ranked, if there is one.
    """

    records: dict[SearchCandidate, list[ScoreRecord]]
    scores: dict[SearchCandidate, float] = field(default_factory=dict)
    metric: Metric | None = None
    winner: SearchCandidate | None = None
    problem: str = ""


class Search:
    """The search of one variant of a row.

    A variant is one combination of the values under the study file's key `each`, such as one task.
    """

    def __init__(self, row: StudyRow, variant: str, candidates: Sequence[SearchCandidate]) -> None:
        self.row, self.variant, self.candidates = row, variant, candidates
        self.runs = [run for candidate in candidates for run in candidate.runs]
        self.ranking = Ranking({})

    @property
    def title(self) -> str:
        return f"{self.row.name} ({self.variant})" if self.variant else self.row.name

    def rank(self) -> None:
        """Update `ranking` from the results that are on disk now."""
        records = {}
        for candidate in self.candidates:
            finished = [record for run in candidate.runs if (record := run.stored_record())]
            if len(finished) == len(candidate.runs):
                records[candidate] = finished
        try:
            self.ranking = self._ranking(records)
        except UserError as error:
            self.ranking = Ranking(records, problem=str(error))

    def _ranking(self, records: dict[SearchCandidate, list[ScoreRecord]]) -> Ranking:
        name, is_complete = self.row.ranked_by, len(records) == len(self.candidates)
        # The record of a diverged training has no tasks.
        scored = {
            candidate: seeds for candidate, seeds in records.items() if all(record.tasks for record in seeds)
        }
        if not scored and is_complete:
            raise UserError("Every candidate's training diverged. Search lower values of optim.lr.")
        if not scored:
            return Ranking(records)
        all_records = [record for seeds in scored.values() for record in seeds]
        first = all_records[0]
        if name in first.conversation_metrics:
            metric = first.conversation_metrics[name].as_metric()
            scores = {
                candidate: mean_conversation_score(scored[candidate], first, name) for candidate in scored
            }
        else:
            _require_comparable(all_records, name)
            needs_formula = name in first.metrics and not first.metrics[name].is_mean
            implementations = make_metrics(self.runs[0].values, [name]) if needs_formula else {}
            metric = first.described(implementations)[name]
            scores = _mean_scores(scored, name, implementations)
        if metric.higher_is_better is None:
            raise UserError(
                f"{name} has no direction: neither higher nor lower is better. Choose another metric for the "
                "search's `by`."
            )
        # Sorting is stable, so the candidate that comes first in the grid wins a tie.
        best_first = sorted(scores, key=scores.__getitem__, reverse=metric.higher_is_better)
        winner = best_first[0] if is_complete else None
        return Ranking(records, {candidate: scores[candidate] for candidate in best_first}, metric, winner)

    def warnings(self) -> list[str]:
        """Return the reasons to doubt that the winner has the row's best settings."""
        winner, scores = self.ranking.winner, self.ranking.scores
        if winner is None:
            return []
        warnings = [
            f"The search chose {key}={winner.settings[key]}, the {edge} value in its grid, so a better value "
            "may lie beyond it."
            for key in winner.settings
            if (edge := self._edge(winner, key))
        ]
        if tied := [
            other.title for other in scores if other is not winner and scores[other] == scores[winner]
        ]:
            warnings.append(
                f"The search found the same {self.row.ranked_by} for {winner.title} and {tied[0]}, and chose "
                "the one that comes first in its grid."
            )
        return warnings

    def _edge(self, winner: SearchCandidate, key: str) -> str | None:
        """Return `lowest` or `highest` if the winner's value is at that end of the key's numeric values."""
        values = {candidate: flatten(candidate.runs[0].values).get(key) for candidate in self.candidates}
        numbers = [value for value in values.values() if value is not None and type(value) in (int, float)]
        if len(set(numbers)) < 2:
            return None
        if values[winner] == min(numbers):
            return "lowest"
        return "highest" if values[winner] == max(numbers) else None


def _require_comparable(records: Sequence[ScoreRecord], metric: str) -> None:
    """Refuse records that lack the metric, or whose scores are not comparable with each other."""
    for task in records[0].tasks:
        results = [record.tasks[task] for record in records]
        if len({(result.contexts, result.responses) for result in results}) > 1:
            raise UserError(
                f"The candidates were scored on different validation examples of {task}. Delete the outdated "
                "scores, and run the study again."
            )
        if not all(metric in result.packed_statistics for result in results):
            raise UserError(f"Some candidates have no {metric}. Choose another metric for the search's `by`.")
        tokens = [result.diagnostics.get("reference_tokens", {}) for result in results]
        if reason := incomparable_likelihoods(tokens).get(metric):
            other = "bits_per_byte" if metric == "perplexity" else "f1_gain"
            raise UserError(f"{reason} Choose another metric for the search's `by`, such as {other}.")


def _mean_scores(
    records: Mapping[SearchCandidate, Sequence[ScoreRecord]],
    metric: str,
    implementations: Mapping[str, Metric],
) -> dict[SearchCandidate, float]:
    """Return each candidate's mean score over its seeds and tasks.

    A record stores no formulas, so `implementations` must hold the metric unless it is a simple mean.
    """
    all_records = [record for seeds in records.values() for record in seeds]
    scores: dict[SearchCandidate, list[float]] = {candidate: [] for candidate in records}
    for task in all_records[0].tasks:
        # Candidates may train on different data, so only dialogues that are novel to all of them count.
        dialogues = TaskDialogues.shared([record.tasks[task].dialogues for record in all_records])
        units = dialogues.units(RANKED_SUBSET, metric)
        count = sum(dialogues.sizes[position] for unit in units for position in unit)
        if count < min(MIN_SELECTION_EXAMPLES, sum(dialogues.sizes)):
            raise too_few_examples_error()
        for candidate, seeds in records.items():
            for record in seeds:
                scores[candidate].append(
                    record.counts(task, implementations).statistics[metric].select(units).score()
                )
    means = {candidate: fmean(values) for candidate, values in scores.items()}
    if undefined := [candidate.title for candidate, mean in means.items() if math.isnan(mean)]:
        raise UserError(f"{undefined[0]} has no {metric} on novel examples. Choose another metric for `by`.")
    return means


def too_few_examples_error() -> UserError:
    return UserError(
        f"A search needs {MIN_SELECTION_EXAMPLES} novel validation examples in each task, and there are "
        "fewer. Use more validation dialogues, or raise data.test_examples if you have set it."
    )
