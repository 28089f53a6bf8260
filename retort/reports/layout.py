"""Results as grids of plain strings, before any format's escaping."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from evaluation.predictions import Prediction
from evaluation.scores.subsets import SUBSETS
from evaluation.statistics.significance import SIGNIFICANT
from retort.reports.comparison import DAGGER, Comparison, TableRow
from retort.reports.display import gap_text, p_value_text, score_text, spaced_positions, subset_title
from retort.reports.replies import read_replies
from retort.run.results import Results

if TYPE_CHECKING:
    from evaluation.ratings.agreement import Correlation

MORE_SEEDS = "To compare methods, give retort compare the runs of -m seed=0,1,2, or give a study more seeds."


@dataclass(frozen=True)
class Line:
    cells: list[str]
    is_detail: bool = False  # belongs to the line above
    starts_block: bool = False
    is_heading: bool = False  # its one cell spans the table
    bold: Collection[int] = ()  # positions of cells
    marks: Mapping[int, str] = field(default_factory=dict)  # a star or a dagger, by position


@dataclass(frozen=True)
class Grid:
    title: str
    header: list[str]
    lines: list[Line]
    is_numeric: bool = True  # in every column but the first
    legend: str = ""


def measured_metrics(comparison: Comparison, rows: Sequence[TableRow]) -> list[str]:
    """Return the metrics that get a column. Published figures alone do not earn one."""
    measured = {name for row in rows if row.kind != "published" for name in row.scores}
    return [name for name in comparison.shown if name in measured]


def marks_of(row: TableRow, metrics: Iterable[str]) -> dict[int, str]:
    marks = (row.scores[name].mark if name in row.scores else "" for name in metrics)
    return {place: mark for place, mark in enumerate(marks, start=1) if mark}


def score_grids(comparison: Comparison, narrow: bool = False) -> list[Grid]:
    """Return a grid for each subset. A narrow one has no minor metrics, and two lines for an interval."""
    grids = []
    for subset, rows in comparison.tables.items():
        metrics = [
            name
            for name in measured_metrics(comparison, rows)
            if not (narrow and comparison.metrics[name].minor)
        ]
        lines = []
        for position, row in enumerate(rows):
            values = [score_text(row.scores[name].value) if name in row.scores else "" for name in metrics]
            is_first = position > 0 and rows[position - 1].kind != row.kind
            lines.append(Line([row.label, *values], starts_block=is_first, marks=marks_of(row, metrics)))
            lines += _details(row, metrics, narrow)
        header = ["System", *(comparison.metrics[name].title for name in metrics)]
        title = f"{comparison.title}, {subset_title(subset, comparison.sizes)}"
        grids.append(Grid(title, header, lines, legend=explanation([comparison])))
    return grids


def context_lines(example: Prediction) -> list[Line]:
    return [
        Line(["grounding" if message["role"] == "system" else "context", message["content"]])
        for message in example.messages
    ]


def reply_grids(comparison: Comparison, runs: Sequence[Results], subset: str, count: int) -> list[Grid]:
    """Return a grid of every entry's reply for each of `count` evenly spaced examples of a subset."""
    examples, replies = read_replies(comparison.entries, runs)
    positions = [position for position, example in enumerate(examples) if example.is_in(subset)]
    grids = []
    for position in (positions[index] for index in spaced_positions(len(positions), count)):
        example = examples[position]
        lines = context_lines(example)
        lines.append(Line(["reference", example.reference], starts_block=True))
        lines += [Line([entry.label, rows[position].prediction]) for entry, rows in replies.items()]
        title = f"{comparison.title}, example {example.id}, {example.subset}"
        grids.append(Grid(title, ["Source", "Text"], lines, is_numeric=False))
    return grids


def metric_grid(run: Results, metric: str) -> Grid:
    """Return a grid of one stored metric of a run, with a column for each subset."""
    lines = []
    for task in run.tasks:
        for system in run.systems:
            scores = [run.scores(system, task).get(subset, {}).get(metric) for subset in SUBSETS]
            if scores[0] is not None:
                lines.append(Line([f"{task} {system}", *map(score_text, scores)]))
    return Grid(f"{run.name}, {run.records['model'].metrics[metric].title}", ["System", *SUBSETS], lines)


def agreement_grid(
    name: str, replies: int, found: Mapping[str, "Correlation"], titles: Mapping[str, str]
) -> Grid:
    lines = [
        Line(
            [
                titles.get(key, "A rater and the others"),
                score_text(one.spearman) or "none",
                "" if one.low is None else f"{one.low:z.2f} to {one.high:z.2f}",
                f"{one.n:,}",
            ],
            starts_block=key not in titles,
        )
        for key, one in found.items()
    ]
    return Grid(f"{name}, {replies:,} rated replies", ["Score", "Spearman", "95% interval", "scored"], lines)


def explanation(comparisons: Sequence[Comparison]) -> str:
    """Explain the tables' stars and daggers."""
    tested: dict[str, list[str]] = {}
    for comparison in comparisons:
        tested.setdefault(comparison.against.label, []).append(comparison.title)
    against = "; ".join(
        label if len(tested) == 1 else f"{label} ({', '.join(titles)})" for label, titles in tested.items()
    )
    differences = [
        score.difference
        for comparison in comparisons
        for rows in comparison.tables.values()
        for row in rows
        for score in row.scores.values()
        if score.difference
    ]
    level = f"at p < {SIGNIFICANT}, with Holm's correction in each column"
    meanings = {
        True: f"A star marks a row that differs from {against}, over test dialogues and seeds, {level}.",
        False: f"A dagger ({DAGGER}) marks a difference from {against} over test dialogues alone, {level}. "
        f"One side is a single checkpoint, so another seed may undo it. {MORE_SEEDS}",
    }
    kinds = {difference.of_methods for difference in differences}
    sentences = [meaning for kind, meaning in meanings.items() if kind in kinds]
    if any(difference.extremes for difference in differences):
        sentences.append(
            "Where replies are ungraded, a gap uses the examples that are graded for both rows. "
            "Its p is 1 if the missing grades could reverse it."
        )
    return " ".join(sentences)


def _details(row: TableRow, metrics: Sequence[str], narrow: bool) -> list[Line]:
    """Return the lines under a row: its spread over seeds, its intervals, and its gaps with their tests."""
    scores = [row.scores.get(name) for name in metrics]
    differences = [score.difference if score else None for score in scores]
    intervals = [score.interval if score else None for score in scores]
    gap_intervals = [difference.interval if difference else None for difference in differences]
    seeds = len(row.entry.records) if row.entry else 0
    details = {f"sd of {seeds} runs": [score_text(score.spread) if score else "" for score in scores]}
    if narrow:
        details["95% from"], details["95% to"] = _ends(intervals, score_text)
    else:
        details["95% interval"] = ["–".join(map(score_text, interval or ())) for interval in intervals]
    details["gap"] = [gap_text(difference.gap) if difference else "" for difference in differences]
    details["gap from"], details["gap to"] = _ends(gap_intervals, gap_text)
    details["p"] = [p_value_text(score.p_value) if score else "" for score in scores]
    return [Line([name, *cells], is_detail=True) for name, cells in details.items() if any(cells)]


def _ends(intervals: Sequence[tuple[float, float] | None], text: Callable[[float], str]) -> list[list[str]]:
    """Return the cells of the intervals' lower ends, and those of their upper ends."""
    return [[text(interval[end]) if interval else "" for interval in intervals] for end in (0, 1)]
