"""A table for a paper: a row for each system, with the tasks as groups of rows."""

from collections.abc import Sequence

from evaluation.metric import Metric
from retort.reports.comparison import Group, Row, Score
from retort.reports.display import score_text
from retort.reports.layout import Grid, Line, explanation, marks_of, measured_metrics


def compact_grids(groups: Sequence[Group], subsets: Sequence[str]) -> list[Grid]:
    """One for each subset. A task whose subset is all of a wider one shows that one's rows."""
    grids = []
    for subset in (name for name in subsets if any(name in group.tables for group in groups)):
        tables = [(group, rows_of(group, subset)) for group in groups if subset in group.sizes]
        metrics = {
            name: group.metrics[name] for group, rows in tables for name in measured_metrics(group, rows)
        }
        lines: list[Line] = []
        for group, rows in tables:
            if len(groups) > 1:
                heading = f"{group.title}, {group.sizes[subset]:,} examples"
                lines.append(Line([heading], starts_block=bool(lines), is_heading=True))
            lines += [_line(row, rows, metrics) for row in rows]
        title = (
            f"{subset} examples".capitalize()
            if len(groups) > 1
            else f"{groups[0].title}, {groups[0].sizes[subset]:,} {subset} examples".replace(" all ", " ")
        )
        header = ["System", *(metric.title for metric in metrics.values())]
        grids.append(Grid(title, header, lines, legend=_legend([group for group, _ in tables])))
    return grids


def rows_of(group: Group, subset: str) -> list[Row]:
    shown = (
        subset
        if subset in group.tables
        else next(name for name in group.tables if group.sizes[name] == group.sizes[subset])
    )
    kinds = ("trained", "baseline", *["published"] * (subset == "all"))
    return [row for row in group.tables[shown] if row.kind in kinds]


def _line(row: Row, rows: Sequence[Row], metrics: dict[str, Metric]) -> Line:
    cells, bold = [row.label], []
    for place, (name, metric) in enumerate(metrics.items(), start=1):
        score = row.scores.get(name)
        cells.append(_cell(score))
        if score and row.method and metric.higher_is_better is not None:
            measured = [own.scores[name].value for own in rows if own.method and name in own.scores]
            if score_text(score.value) == score_text((max if metric.higher_is_better else min)(measured)):
                bold.append(place)
    return Line(cells, bold=bold, marks=marks_of(row, metrics))


def _cell(score: Score | None) -> str:
    return (
        ""
        if score is None
        else " ± ".join(score_text(own) for own in (score.value, score.spread) if own is not None)
    )


def _legend(groups: Sequence[Group]) -> str:
    seeds = sorted({len(method.runs) for group in groups for method in group.methods} - {1})
    spread = f" ± is the standard deviation over {' or '.join(map(str, seeds))} runs." * bool(seeds)
    return f"Bold marks the best measured score.{spread} {explanation(groups)}".strip()
