"""A compact table for a paper, with a block of rows for each task and a row for each system."""

from collections.abc import Sequence

from evaluation.metric import Metric
from retort.reports.comparison import Comparison, Score, TableRow
from retort.reports.display import examples_text, score_text
from retort.reports.layout import (
    Grid,
    Line,
    best_columns,
    bold_legend,
    directions,
    explanation,
    marks_of,
    measured_metrics,
    rows_with_scores,
    sentences,
    table_definition,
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
        if not metrics:
            continue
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
        grids.append(_grid(title, lines, metrics, [comparison for comparison, _ in tables], subset))
    return grids


def compact_conversation_grids(comparisons: Sequence[Comparison]) -> list[Grid]:
    """Return a table for each task's conversations, or several if those were held in different ways."""
    grids = []
    for comparison in (part for of_replies in comparisons for part in of_replies.conversations):
        ((subset, rows),) = comparison.tables.items()
        if metrics := measured_metrics(comparison, rows):
            lines = [_line(row, rows, metrics) for row in rows_with_scores(rows, metrics)]
            grids.append(_grid(comparison.table_title(subset), lines, metrics, [comparison], subset))
    return grids


def _grid(
    title: str, lines: list[Line], metrics: dict[str, Metric], comparisons: Sequence[Comparison], subset: str
) -> Grid:
    header = ["System", *(metric.title for metric in metrics.values())]
    definition = table_definition(comparisons[0], subset, metrics)
    legend = sentences(bold_legend(lines), _legend(comparisons), definition)
    return Grid(title, header, lines, legend=legend, higher_is_better=directions(metrics))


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
