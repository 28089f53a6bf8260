"""The tables of `retort ratings score`."""

from collections.abc import Mapping, Sequence

from evaluation.ratings.gaps import RatingGap
from evaluation.ratings.scoring import RatingResults
from evaluation.statistics.significance import FEWEST_DIALOGUES, SIGNIFICANT
from retort.reports.comparison import DAGGER, STAR
from retort.reports.display import gap_text, p_value_text, score_text
from retort.reports.layout import Grid, Line


def rating_grids(results: RatingResults, criteria: Sequence[str]) -> list[Grid]:
    """Lay out each task's mean ratings and gaps, and then the raters' agreement."""
    grids = []
    for task, gaps in results.gaps.items():
        grids.append(_means_grid(results, task, criteria))
        if any(gaps.values()):
            grids.append(_gaps_grid(task, gaps))
    if results.kappa:
        lines = [Line([name, score_text(value)]) for name, value in results.kappa.items()]
        grids.append(Grid("Inter-rater agreement", ["Criterion", "weighted kappa"], lines))
    return grids


def _means_grid(results: RatingResults, task: str, criteria: Sequence[str]) -> Grid:
    lines = [
        Line([system, f"{means['n']:,}", *(score_text(means.get(name)) for name in criteria)])
        for system, means in results.means[task].items()
    ]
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
    sentences = []
    if any(gap.p is not None and gap.raters > 1 for gap in every_gap):
        sentences.append(
            "Confidence intervals (CI) include the variation between examples and between raters. A star "
            f"marks a significant gap: p < {SIGNIFICANT}, after Holm's correction within each criterion."
        )
    if any(gap.p is not None and gap.raters == 1 for gap in every_gap):
        sentences.append(
            "With one rater, a confidence interval (CI) includes only the variation between examples. "
            f"A dagger ({DAGGER}) marks p < {SIGNIFICANT} for that rater. Another rater may disagree."
        )
    if any(gap.p is None for gap in every_gap):
        sentences.append(
            f"A confidence interval needs ratings of {FEWEST_DIALOGUES} dialogues, "
            "and raters who saw both systems."
        )
    header = ["Systems", "gap", "95% CI", "p"]
    return Grid(f"{task}, gaps in mean ratings", header, lines, legend=" ".join(sentences))


def _gap_line(gap: RatingGap) -> Line:
    interval = "" if gap.low is None else f"{gap.low:z.2f} to {gap.high:z.2f}"
    cells = [f"{gap.system} minus {gap.against}", gap_text(gap.gap), interval, p_value_text(gap.p)]
    if gap.p is None or gap.p >= SIGNIFICANT:
        return Line(cells)
    return Line(cells, marks={1: STAR if gap.raters > 1 else DAGGER})
