"""A compact table for a paper, with a block of rows for each task and a row for each system."""

from collections.abc import Sequence

from evaluation.metric import Metric
from retort.reports.comparison import Comparison, Score, TableRow
from retort.reports.display import examples_text, score_text, subset_definition
from retort.reports.layout import (
    Grid,
    Line,
    best_columns,
    bold_legend,
    directions,
    explanation,
    marks_of,
    measured_metrics,
    sentences,
)


def compact_grids(comparisons: Sequence[Comparison], subsets: Sequence[str]) -> list[Grid]:
    """Merge the tasks' comparisons into one table per subset, such as `novel`, that any of them shows."""
    grids = []
    for subset in (name for name in subsets if any(name in comparison.tables for comparison in comparisons)):
        tables = [
            (comparison, rows_of(comparison, subset))
            for comparison in comparisons
            if subset in comparison.sizes
        ]
        metrics = {
            name: comparison.metrics[name]
            for comparison, rows in tables
            for name in measured_metrics(comparison, rows)
        }
        lines: list[Line] = []
        for comparison, rows in tables:
            if len(comparisons) > 1:
                heading = f"{comparison.title}, {comparison.sizes[subset]:,} examples"
                lines.append(Line([heading], starts_block=bool(lines), is_heading=True))
            lines += [_line(row, rows, metrics) for row in rows]
        title = (
            f"{subset} examples".capitalize()
            if len(comparisons) > 1
            else f"{comparisons[0].title}, {examples_text(subset, comparisons[0].sizes)}"
        )
        header = ["System", *(metric.title for metric in metrics.values())]
        legend = sentences(
            bold_legend(lines),
            _legend([comparison for comparison, _ in tables]),
            subset_definition(subset, comparisons[0].split),
        )
        grids.append(Grid(title, header, lines, legend=legend, higher_is_better=directions(metrics)))
    return grids


def rows_of(comparison: Comparison, subset: str) -> list[TableRow]:
    """Return a subset's rows, without the row for the reference responses.

    A subset has no table of its own if a wider subset has the same examples. The rows then come from the
    wider subset's table.
    """
    table_name = (
        subset
        if subset in comparison.tables
        else next(name for name in comparison.tables if comparison.sizes[name] == comparison.sizes[subset])
    )
    kinds = ("trained", "baseline", "published") if subset == "all" else ("trained", "baseline")
    return [row for row in comparison.tables[table_name] if row.kind in kinds]


def _line(row: TableRow, rows: Sequence[TableRow], metrics: dict[str, Metric]) -> Line:
    cells = [row.label, *(_cell(row.scores.get(name)) for name in metrics)]
    return Line(cells, bold=best_columns(row, rows, metrics), marks=marks_of(row, metrics))


def _cell(score: Score | None) -> str:
    if score is None:
        return ""
    return " ± ".join(score_text(figure) for figure in (score.value, score.spread) if figure is not None)


def _legend(comparisons: Sequence[Comparison]) -> str:
    seeds = sorted({len(entry.records) for comparison in comparisons for entry in comparison.entries} - {1})
    spread = f"± is the standard deviation over {' or '.join(map(str, seeds))} runs." if seeds else ""
    return sentences(spread, explanation(comparisons))
