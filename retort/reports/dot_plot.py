"""The report's dot plots of scores. Positions are percentages, so that the HTML plot fits any width."""

from typing import NamedTuple

from matplotlib.ticker import MaxNLocator

from retort.reports.comparison import Comparison, TableRow


class Dot(NamedTuple):
    row: TableRow
    value: float
    at: float  # the score's position along the axis, from 0 to 100
    low: float  # `low` and `high` are the positions of the confidence interval's ends
    high: float


class Panel(NamedTuple):
    """A plot of one test subset. Each has its own axis, since scores on leaked data would dwarf the rest."""

    subset: str
    dots: list[Dot]
    ticks: list[tuple[float, str]]  # each tick's position and label


def dot_plots(comparison: Comparison) -> dict[str, list[Panel]]:
    """Return each metric's panels, with the least leaked subset first."""
    subsets = [name for name in ("novel", "clean", "all", "leaked") if name in comparison.tables]
    plots = {
        name: [panel for subset in subsets if (panel := _panel(comparison.tables[subset], subset, name))]
        for name in comparison.shown
        if name in comparison.metrics and comparison.metrics[name].tested
    }
    return {name: panels for name, panels in plots.items() if panels}


def _panel(rows: list[TableRow], subset: str, metric: str) -> Panel | None:
    scores = [(row, row.scores[metric]) for row in rows if row.entry and metric in row.scores]
    if not scores:
        return None
    # Each span is a score, followed by the two ends of its confidence interval.
    spans = [(score.value, *(score.interval or (score.value, score.value))) for _, score in scores]
    ticks = list(
        map(float, MaxNLocator(4).tick_values(min(0, *map(min, spans)), max(0.01, *map(max, spans))))
    )

    def axis_position(value: float) -> float:
        return round(100 * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    dots = [
        Dot(row, score.value, *map(axis_position, span))
        for (row, score), span in zip(scores, spans, strict=True)
    ]
    return Panel(subset, dots, [(axis_position(tick), f"{tick:g}") for tick in ticks])
