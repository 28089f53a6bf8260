"""Results as grids of plain strings, before any format's escaping."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from evaluation.predictions import Prediction
from evaluation.scores.subsets import SUBSETS
from evaluation.statistics.significance import SIGNIFICANT
from retort.reports.comparison import DAGGER, Group, Row
from retort.reports.display import gap_text, p_value_text, score_text, spaced_positions, subset_title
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


def measured_metrics(group: Group, rows: Sequence[Row]) -> list[str]:
    """Published figures alone do not earn a column."""
    measured = {name for row in rows if row.kind != "published" for name in row.scores}
    return [name for name in group.shown if name in measured]


def marks_of(row: Row, metrics: Iterable[str]) -> dict[int, str]:
    marks = (row.scores[name].mark if name in row.scores else "" for name in metrics)
    return {place: mark for place, mark in enumerate(marks, start=1) if mark}


def score_grids(group: Group, narrow: bool = False) -> list[Grid]:
    """One grid per subset. A narrow one leaves out the minor metrics, and has each interval on two lines."""
    grids = []
    for subset, rows in group.tables.items():
        metrics = [
            name for name in measured_metrics(group, rows) if not (narrow and group.metrics[name].minor)
        ]
        lines = []
        for position, row in enumerate(rows):
            values = [score_text(row.scores[name].value) if name in row.scores else "" for name in metrics]
            is_first = position > 0 and rows[position - 1].kind != row.kind
            lines.append(Line([row.label, *values], starts_block=is_first, marks=marks_of(row, metrics)))
            lines += _details(row, metrics, narrow)
        header = ["System", *(group.metrics[name].title for name in metrics)]
        title = f"{group.title}, {subset_title(subset, group.sizes)}"
        grids.append(Grid(title, header, lines, legend=explanation([group])))
    return grids


def context_lines(example: Prediction) -> list[Line]:
    return [
        Line(["grounding" if message["role"] == "system" else "context", message["content"]])
        for message in example.messages
    ]


def reply_grids(group: Group, subset: str, count: int) -> list[Grid]:
    """One grid for each of `count` evenly spaced examples of a subset."""
    wanted = {row.id for row in group.examples_of(subset)}
    positions = [position for position, row in enumerate(group.examples) if row.id in wanted]
    grids = []
    for index in spaced_positions(len(positions), count):
        example = group.examples[positions[index]]
        lines = context_lines(example)
        lines.append(Line(["reference", example.reference], starts_block=True))
        lines += [
            Line([method.label, group.replies[method][positions[index]].prediction])
            for method in group.methods
        ]
        grids.append(
            Grid(f"{group.title}, example {example.id}, {example.subset}", ["Source", "Text"], lines, False)
        )
    return grids


def metric_grid(run: Results, metric: str) -> Grid:
    """One stored metric of a run, with a column per subset."""
    lines = []
    for task in run.tasks:
        for system in run.systems:
            scores = [run.scores(system, task).get(subset, {}).get(metric) for subset in SUBSETS]
            if scores[0] is not None:
                lines.append(Line([f"{task} {system}", *map(score_text, scores)]))
    return Grid(f"{run.name}, {run.metrics_of('model')[metric].title}", ["System", *SUBSETS], lines)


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


def explanation(groups: Sequence[Group]) -> str:
    """What the tables' stars and daggers mean."""
    tested: dict[str, list[str]] = {}
    for group in groups:
        tested.setdefault(group.against.label, []).append(group.title)
    against = "; ".join(
        label if len(tested) == 1 else f"{label} ({', '.join(titles)})" for label, titles in tested.items()
    )
    differences = [
        score.difference
        for group in groups
        for rows in group.tables.values()
        for row in rows
        for score in row.scores.values()
        if score.difference
    ]
    level = f"at p < {SIGNIFICANT}, with Holm's correction in each column"
    meanings = {
        True: f"A star marks a method that differs from {against}, over test dialogues and seeds, {level}.",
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


def _details(row: Row, metrics: Sequence[str], narrow: bool) -> list[Line]:
    scores = [row.scores.get(name) for name in metrics]
    bounds = [list(map(score_text, score.interval)) if score and score.interval else [] for score in scores]
    differences = [score.difference if score else None for score in scores]
    seeds = len(row.method.runs) if row.method else 0
    details = {f"sd of {seeds} runs": [score_text(score.spread) if score else "" for score in scores]}
    if narrow:
        details["95% from"] = [ends[0] if ends else "" for ends in bounds]
        details["95% to"] = [ends[1] if ends else "" for ends in bounds]
    else:
        details["95% interval"] = ["–".join(ends) for ends in bounds]
    details["gap"] = [gap_text(own.gap) if own else "" for own in differences]
    details["± (95%)"] = [score_text(own.margin) if own else "" for own in differences]
    details["p"] = [p_value_text(score.p_value) if score else "" for score in scores]
    return [Line([name, *cells], is_detail=True) for name, cells in details.items() if any(cells)]
