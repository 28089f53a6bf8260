"""Scoring the ratings that people give while they chat with systems in `retort serve --rate`.

Raters either grade whole conversations or pick the better of two replies. A system is a way of replying, such
as a model or a baseline. A gap is the difference of two systems' means.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

from evaluation.ratings.criteria import DIALOGUE_LEVEL, SCALE
from evaluation.ratings.gaps import RatingGap, Score, clustered_test, holm_corrected
from evaluation.ratings.live_folder import Answer, GradedConversation, LiveFolder, Pick, Setup
from evaluation.ratings.scoring import RatingResults, published_for
from evaluation.ratings.sheets import CONVERSATIONS
from retort_core.errors import UserError

_GRADE_RANGE = (SCALE[0], SCALE[-1])
_LOSS, _TIE, _WIN = 0.0, 0.5, 1.0


@dataclass(frozen=True)
class GradeResults(RatingResults):
    """Results of grading. Each conversation has only one rater, so `kappa` and `unrated` are empty."""

    # The 95% confidence interval of each mean, by task, system and criterion. Too few ratings give None.
    intervals: dict[str, dict[str, dict[str, tuple[float, float] | None]]]
    unfinished: dict[str, int]  # by system, the conversations that were begun and not graded


@dataclass(frozen=True)
class WinRate:
    """How often one system's reply was picked over another's. Too few picks give no interval or p-value."""

    system: str
    against: str
    wins: int
    ties: int
    losses: int
    win_rate: float  # from 0 to 1, with a tie as half a win
    raters: int
    low: float | None = None  # `low` and `high` bound the 95% confidence interval
    high: float | None = None
    p: float | None = None  # for the null hypothesis that the win rate is one half


@dataclass(frozen=True)
class PickResults:
    win_rates: dict[str, list[WinRate]]  # by task


def score_live(folder: LiveFolder) -> GradeResults | PickResults:
    setup = folder.read_setup()
    if not (answers := folder.read_answers(setup)):
        raise UserError(f"There are no ratings yet in {folder.path}.")
    title = f"{CONVERSATIONS} {setup.task}"
    if setup.criteria is None:
        return PickResults({title: win_rates(answers, list(setup.systems))})
    graded = {answer.conversation_id for answer in answers}
    unfinished = Counter(
        current.system
        for current in folder.read_conversations()
        if current.system and current.id not in graded
    )
    return _grade_results(title, setup, answers, dict(unfinished))


def _grade_results(
    title: str, setup: Setup, answers: Sequence[Answer], unfinished: dict[str, int]
) -> GradeResults:
    means: dict[str, dict[str, float]] = {}
    intervals: dict[str, dict[str, tuple[float, float] | None]] = {}
    gaps = {}
    for criterion in setup.criterion_names:
        by_system = _grades(answers, list(setup.systems), criterion)
        for system, scores in by_system.items():
            means.setdefault(system, {"n": len(scores)})[criterion] = _mean(scores)
            test = clustered_test(scores, 0, _GRADE_RANGE)
            intervals.setdefault(system, {})[criterion] = (
                _clipped(test.interval, *_GRADE_RANGE) if test else None
            )
        gaps[criterion] = holm_corrected(
            [_gap(by_system, system, against) for against, system in combinations(by_system, 2)]
        )
    # Published ratings under any other criteria are of single replies, so they are not comparable.
    published = published_for(title, setup.criterion_names) if setup.criteria == DIALOGUE_LEVEL else []
    return GradeResults(
        means={title: means},
        kappa={},
        unrated={},
        gaps={title: gaps},
        published={title: published},
        intervals={title: intervals},
        unfinished=unfinished,
    )


def _grades(answers: Sequence[Answer], systems: Sequence[str], criterion: str) -> dict[str, list[Score]]:
    """Return the grades under one criterion, for each system that has any."""
    grades: dict[str, list[Score]] = {system: [] for system in systems}
    for answer in answers:
        if isinstance(answer, GradedConversation):
            grades[answer.system].append(
                Score(answer.grades[criterion], answer.rater, answer.conversation_id)
            )
    return {system: scores for system, scores in grades.items() if scores}


def _gap(by_system: Mapping[str, Sequence[Score]], system: str, against: str) -> RatingGap:
    first, second = by_system[system], by_system[against]
    gap, raters = _mean(first) - _mean(second), _raters([*first, *second])
    if (test := clustered_test(first, second, _GRADE_RANGE)) is None:
        return RatingGap(system, against, gap, raters)
    largest = SCALE[-1] - SCALE[0]
    return RatingGap(system, against, gap, raters, *_clipped(test.interval, -largest, largest), test.p_value)


def win_rates(answers: Sequence[Answer], systems: Sequence[str]) -> list[WinRate]:
    """Return the win rate for each pair of systems that was compared, with Holm's correction over pairs."""
    rates = []
    for against, system in combinations(systems, 2):
        scores = [
            Score(_outcome(answer, system), answer.rater, answer.conversation_id)
            for answer in answers
            if answer.rated_systems == {system, against}
        ]
        if scores:
            rates.append(_win_rate(system, against, scores))
    return holm_corrected(rates)


def _outcome(answer: Answer, system: str) -> float:
    if not isinstance(answer, Pick):
        return _TIE
    return _WIN if answer.chosen_system == system else _LOSS


def _win_rate(system: str, against: str, scores: Sequence[Score]) -> WinRate:
    counts = Counter(score.value for score in scores)
    figures = (system, against, counts[_WIN], counts[_TIE], counts[_LOSS], _mean(scores), _raters(scores))
    if (test := clustered_test(scores, _TIE, (_LOSS, _WIN))) is None:
        return WinRate(*figures)
    low, high = test.interval  # the interval of the win rate minus one half
    return WinRate(*figures, *_clipped((_TIE + low, _TIE + high), _LOSS, _WIN), test.p_value)


def _mean(scores: Sequence[Score]) -> float:
    return fmean(score.value for score in scores)


def _raters(scores: Sequence[Score]) -> int:
    return len({score.rater for score in scores})


def _clipped(interval: tuple[float, float], lowest: float, highest: float) -> tuple[float, float]:
    return max(interval[0], lowest), min(interval[1], highest)
