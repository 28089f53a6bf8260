"""The tables of `retort ratings score`."""

from collections.abc import Mapping, Sequence

from evaluation.ratings.gaps import RatingGap
from evaluation.ratings.live_scoring import GradeResults, PickResults, WinRate
from evaluation.ratings.scoring import RatingResults
from evaluation.statistics.significance import FEWEST_DIALOGUES, SIGNIFICANT
from retort.reports.comparison import DAGGER, STAR
from retort.reports.display import gap_text, p_value_text, score_text
from retort.reports.layout import Grid, Line


def rating_grids(results: RatingResults, criteria: Sequence[str]) -> list[Grid]:
    """Lay out each task's mean ratings and the gaps between systems, and then inter-rater agreement."""
    grids = []
    for task, gaps in results.gaps.items():
        grids.append(_means_grid(results, task, criteria))
        if any(gaps.values()):
            grids.append(_gaps_grid(task, gaps))
    if results.kappa:
        lines = [Line([name, score_text(value)]) for name, value in results.kappa.items()]
        grids.append(Grid("Inter-rater agreement", ["Criterion", "weighted kappa"], lines))
    return grids


def win_rate_grids(results: PickResults) -> list[Grid]:
    """Lay out how often each system's reply was picked over each other system's."""
    header, grids = ["Systems", "wins", "ties", "losses", "win rate", "95% CI", "p"], []
    for task, rates in results.win_rates.items():
        legend = f"A tie counts as half a win. {_significance_legend(rates, 'win rate', 'across the rows')}"
        grids.append(
            Grid(f"{task}, picks between two replies", header, list(map(_win_line, rates)), legend=legend)
        )
    return grids


def _means_grid(results: RatingResults, task: str, criteria: Sequence[str]) -> Grid:
    lines = []
    for system, means in results.means[task].items():
        lines.append(Line([system, f"{means['n']:,}", *(score_text(means.get(name)) for name in criteria)]))
        intervals = results.intervals[task][system] if isinstance(results, GradeResults) else {}
        if any(intervals.values()):
            cells = [_interval_text(*intervals[name] or (None, None)) for name in criteria]
            lines.append(Line(["95% CI", "", *cells], is_detail=True))
    legend = ""
    for place, row in enumerate(results.published[task]):
        cells = [f"{row.system} (published)", "", *(score_text(row.scores[name]) for name in criteria)]
        lines.append(Line(cells, starts_block=place == 0))
        legend = f"Published rows are quoted from {row.paper}, who used different raters and examples."
    return Grid(f"{task}, mean ratings from 0 to 2", ["System", "rated", *criteria], lines, legend=legend)


def _gaps_grid(task: str, gaps: Mapping[str, Sequence[RatingGap]]) -> Grid:
    lines: list[Line] = []
    for criterion, pairs in gaps.items():
        if pairs:
            lines.append(Line([criterion, "", "", ""], starts_block=bool(lines), bold=[0]))
            lines += map(_gap_line, pairs)
    every_gap = [gap for pairs in gaps.values() for gap in pairs]
    legend = _significance_legend(every_gap, "gap", "within each criterion")
    return Grid(f"{task}, gaps in mean ratings", ["Systems", "gap", "95% CI", "p"], lines, legend=legend)


def _significance_legend(tests: Sequence[RatingGap | WinRate], quantity: str, corrected_over: str) -> str:
    sentences = []
    if any(test.p is not None and test.raters > 1 for test in tests):
        sentences.append(
            "Confidence intervals (CI) include the variation between examples and between raters. A star "
            f"marks a significant {quantity}: p < {SIGNIFICANT}, after Holm's correction {corrected_over}."
        )
    if any(test.p is not None and test.raters == 1 for test in tests):
        sentences.append(
            "With one rater, a confidence interval (CI) includes only the variation between examples. "
            f"A dagger ({DAGGER}) marks p < {SIGNIFICANT} for that rater. Another rater may disagree."
        )
    if any(test.p is None for test in tests):
        sentences.append(
            f"A confidence interval needs ratings of {FEWEST_DIALOGUES} dialogues, "
            "and raters who saw both systems."
        )
    return " ".join(sentences)


def _gap_line(gap: RatingGap) -> Line:
    return _significance_line([f"{gap.system} minus {gap.against}", gap_text(gap.gap)], gap)


def _win_line(rate: WinRate) -> Line:
    counts = [f"{count:,}" for count in (rate.wins, rate.ties, rate.losses)]
    return _significance_line(
        [f"{rate.system} against {rate.against}", *counts, score_text(rate.win_rate)], rate
    )


def _significance_line(cells: list[str], test: RatingGap | WinRate) -> Line:
    """Follow `cells` with a confidence interval and a p-value. Mark the last of `cells` if significant."""
    is_significant = test.p is not None and test.p < SIGNIFICANT
    marks = {len(cells) - 1: STAR if test.raters > 1 else DAGGER} if is_significant else {}
    return Line([*cells, _interval_text(test.low, test.high), p_value_text(test.p)], marks=marks)


def _interval_text(low: float | None, high: float | None) -> str:
    return "" if low is None else f"{low:z.2f} to {high:z.2f}"
