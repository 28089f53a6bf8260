"""Results as grids: tables of plain strings, which the terminal, Markdown and LaTeX formats then escape."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from evaluation.metric import Metric
from evaluation.predictions import Prediction
from evaluation.scores.subsets import SUBSETS
from evaluation.statistics.significance import SIGNIFICANT, Difference
from retort.reports.comparison import DAGGER, Comparison, TableRow
from retort.reports.display import (
    gap_text,
    interval_text,
    p_value_text,
    score_text,
    subset_definition,
    with_split,
)
from retort.run.results import Results

MORE_SEEDS = (
    "To test across seeds, train one run per seed (python train.py -m seed=0,1,2), or add seeds to the study."
)
CONVERSATION_MEANINGS = {
    "Chat-repetition": "the percentage of a turn's word bigrams that its speaker has already used",
    "Chat-echo": "the percentage of a turn's word bigrams that come from the other speaker's latest turn",
    "Turns to loop": "the number of turns before the first that is empty or repeats a whole earlier turn",
}
BOLD_MEANING = "Bold marks the best trained system. Baselines such as copy are never bold."


@dataclass(frozen=True)
class Line:
    """One row of a grid."""

    cells: list[str]
    is_detail: bool = False  # details of the line above, such as its confidence intervals
    starts_block: bool = False  # drawn with a rule above it
    is_heading: bool = False  # its one cell spans the table
    bold: Collection[int] = ()  # positions of cells
    marks: Mapping[int, str] = field(default_factory=dict)  # a significance mark (* or †), by position

    def formatted(self, escaped: Callable[[str], str], bold: str, marks: Mapping[str, str]) -> list[str]:
        """Return the cells in an output format.

        `bold` is a template such as `**{}**`, and `marks` maps each significance mark to the format's text.
        """
        return [
            (bold if column in self.bold else "{}").format(escaped(cell))
            + marks.get(self.marks.get(column, ""), "")
            for column, cell in enumerate(self.cells)
        ]


@dataclass(frozen=True)
class Grid:
    title: str
    header: list[str]
    lines: list[Line]
    is_numeric: bool = True  # in every column but the first
    legend: str = ""
    higher_is_better: Mapping[int, bool] = field(default_factory=dict)  # by column, from `directions`
    has_metric_columns: bool = True  # if so, the terminal wraps a heading such as BLEU-2 at its hyphen

    def with_columns(self, columns: Sequence[int]) -> "Grid":
        """Return a grid of the first column and the given columns."""
        kept = list(enumerate([0, *columns]))
        lines = [
            replace(
                line,
                cells=[line.cells[old] for _, old in kept if old < len(line.cells)],
                bold=[new for new, old in kept if old in line.bold],
                marks={new: line.marks[old] for new, old in kept if old in line.marks},
            )
            for line in self.lines
        ]
        higher_is_better = {
            new: self.higher_is_better[old] for new, old in kept if old in self.higher_is_better
        }
        header = [self.header[old] for _, old in kept]
        return replace(self, header=header, lines=lines, higher_is_better=higher_is_better)


def measured_metrics(comparison: Comparison, rows: Sequence[TableRow]) -> dict[str, Metric]:
    """Return the metrics that get a column. A metric that has only published scores gets none."""
    measured = {name for row in rows if row.kind != "published" for name in row.scores}
    return {name: comparison.metrics[name] for name in comparison.shown if name in measured}


def rows_with_scores(rows: Sequence[TableRow], metrics: Collection[str]) -> list[TableRow]:
    """Drop reference and published rows with no score in `metrics`. For example, references have no BLEU."""
    return [row for row in rows if row.entry or any(name in row.scores for name in metrics)]


def directions(metrics: Mapping[str, Metric]) -> dict[int, bool]:
    """Return whether higher is better in each metric's column. A metric such as length has no direction."""
    return {
        column: metric.higher_is_better
        for column, metric in enumerate(metrics.values(), start=1)
        if metric.higher_is_better is not None
    }


def best_columns(row: TableRow, rows: Sequence[TableRow], metrics: Mapping[str, Metric]) -> list[int]:
    """Return the columns in which the row is bold, because it is the best of two or more trained systems.

    Baselines, references and published rows do not compete. Scores that are printed alike are tied.
    """
    if row.kind != "trained":
        return []
    columns = []
    for column, (name, metric) in enumerate(metrics.items(), start=1):
        values = [
            other.scores[name].value for other in rows if other.kind == "trained" and name in other.scores
        ]
        if name in row.scores and len(values) > 1 and metric.higher_is_better is not None:
            best = max(values) if metric.higher_is_better else min(values)
            if score_text(row.scores[name].value) == score_text(best):
                columns.append(column)
    return columns


def bold_legend(lines: Sequence[Line]) -> str:
    return BOLD_MEANING if any(line.bold for line in lines) else ""


def marks_of(row: TableRow, metrics: Iterable[str]) -> dict[int, str]:
    marks = (row.scores[name].mark if name in row.scores else "" for name in metrics)
    return {column: mark for column, mark in enumerate(marks, start=1) if mark}


def score_grids(comparison: Comparison, narrow: bool = False) -> list[Grid]:
    """Return a grid for each subset. A narrow grid omits minor metrics, and puts each CI on two lines."""
    grids = []
    for subset, rows in comparison.tables.items():
        metrics = {
            name: metric
            for name, metric in measured_metrics(comparison, rows).items()
            if not (narrow and metric.minor)
        }
        if not metrics:
            continue
        lines, rows = [], rows_with_scores(rows, metrics)
        for position, row in enumerate(rows):
            values = [score_text(row.scores[name].value) if name in row.scores else "" for name in metrics]
            is_new_kind = position > 0 and rows[position - 1].kind != row.kind
            bold, marks = best_columns(row, rows, metrics), marks_of(row, metrics)
            lines.append(Line([row.label, *values], starts_block=is_new_kind, bold=bold, marks=marks))
            lines += detail_lines(row, metrics, narrow)
        header = ["System", *(metric.title for metric in metrics.values())]
        title = comparison.table_title(subset)
        legend = sentences(
            bold_legend(lines),
            details_legend([comparison]),
            explanation([comparison]),
            table_definition(comparison, subset, metrics),
        )
        grids.append(Grid(title, header, lines, legend=legend, higher_is_better=directions(metrics)))
    return grids


def table_definition(comparison: Comparison, subset: str, metrics: Mapping[str, Metric]) -> str:
    """Return the legend's sentences on what a table covers: its subset, or the terms for conversations."""
    if comparison.setup is None:
        return subset_definition(subset, comparison.split)
    titles = [metric.title for metric in metrics.values() if metric.title in CONVERSATION_MEANINGS]
    has_people = any(row.kind == "people" for row in rows_with_scores(comparison.tables[subset], metrics))
    return sentences(
        *(f"{title} is {CONVERSATION_MEANINGS[title]}." for title in titles),
        "The people row scores the corpus's own continuations, which are often shorter."
        if has_people
        else "",
    )


def context_lines(example: Prediction) -> list[Line]:
    """Return a line for each context turn. A persona or system prompt is labelled "grounding"."""
    return [
        Line(["grounding" if message["role"] == "system" else "context", message["content"]])
        for message in example.messages
    ]


def metric_grid(run: Results, metric: str) -> Grid:
    """Return a grid of one stored metric of a run, with a column for each subset."""
    lines = []
    for task in run.tasks:
        for system in run.systems:
            scores = [run.scores(system, task).get(subset, {}).get(metric) for subset in SUBSETS]
            if scores[0] is not None:
                lines.append(Line([f"{task} {system}", *map(score_text, scores)]))
    title = f"{with_split(run.name, run.split)}, {run.metrics['metrics'][metric]['title']}"
    return Grid(title, ["System", *SUBSETS], lines)


def sentences(*parts: str) -> str:
    """Join the parts of a legend, some of which may be empty."""
    return " ".join(filter(None, parts))


def merged_legends(grids: Iterable[Grid]) -> list[str]:
    """Return the sentences of the grids' legends. The legends share most of them, so each appears once."""
    legends = (grid.legend for grid in grids if grid.legend)
    return list(dict.fromkeys(sentence for legend in legends for sentence in re.split(r"(?<=\.) ", legend)))


def _against_text(comparisons: Sequence[Comparison]) -> str:
    """Name the row that the others are tested against. If it varies by table, name the tables too."""
    titles: dict[str, list[str]] = {}
    for comparison in comparisons:
        titles.setdefault(comparison.against.label, []).append(comparison.title)
    if len(titles) == 1:
        return next(iter(titles))
    return "; ".join(f"{label} ({', '.join(tables)})" for label, tables in titles.items())


def details_legend(comparisons: Sequence[Comparison]) -> str:
    """Explain the labels of the lines that `detail_lines` puts under a row."""
    has_seeds = any(len(entry.records) > 1 for comparison in comparisons for entry in comparison.entries)
    return sentences(
        "SD is the standard deviation over runs." if has_seeds else "",
        "CI is the 95% confidence interval.",
        f"A gap is the row's score minus the score of {_against_text(comparisons)}.",
    )


def explanation(comparisons: Sequence[Comparison]) -> str:
    """Explain the tables' stars and daggers."""
    differences = [
        score.difference
        for comparison in comparisons
        for rows in comparison.tables.values()
        for row in rows
        for score in row.scores.values()
        if score.difference
    ]
    return marks_legend(differences, _against_text(comparisons), "within each column")


def marks_legend(differences: Sequence[Difference], against: str, holm_scope: str) -> str:
    """Explain the stars and daggers on gaps from the row `against`.

    `holm_scope` says which tests are corrected together, such as "within each column".
    """
    parts = []
    if any(difference.of_methods for difference in differences):
        parts.append(
            f"A star marks a significant difference from {against}. "
            "The test includes the variation between test dialogues and between training seeds."
        )
    if not all(difference.of_methods for difference in differences):
        parts.append(
            f"A dagger ({DAGGER}) marks a significant difference from {against} that is based on one "
            f"training seed, so another seed may reverse it. {MORE_SEEDS}"
        )
    if differences:
        parts.append(f"Significant means p < {SIGNIFICANT}, after Holm's correction {holm_scope}.")
    if any(difference.extremes for difference in differences):
        parts.append(
            "Where replies are ungraded, a gap uses the examples that are graded for both rows. "
            "The p-value is 1 if the missing grades could reverse the gap."
        )
    return sentences(*parts)


def detail_lines(row: TableRow, metrics: Iterable[str], narrow: bool = False) -> list[Line]:
    """Return the lines under a row: its standard deviation, confidence intervals, gaps and p-values."""
    scores = [row.scores.get(name) for name in metrics]
    differences = [score.difference if score else None for score in scores]
    intervals = [score.interval if score else None for score in scores]
    gap_intervals = [difference.interval if difference else None for difference in differences]
    runs = len(row.entry.records) if row.entry else 0
    details = {f"SD ({runs} runs)": [score_text(score.spread) if score else "" for score in scores]}
    details |= _interval_cells("CI", intervals, score_text, narrow)
    details["gap"] = [gap_text(difference.gap) if difference else "" for difference in differences]
    details |= _interval_cells("gap CI", gap_intervals, gap_text, narrow)
    details["p-value"] = [p_value_text(score.p_value) if score else "" for score in scores]
    return [Line([name, *cells], is_detail=True) for name, cells in details.items() if any(cells)]


def _interval_cells(
    name: str, intervals: Sequence[tuple[float, float] | None], end_text: Callable[[float], str], narrow: bool
) -> dict[str, list[str]]:
    """Return the intervals' cells by the name of their line. A narrow table has a line for each end."""
    if not narrow:
        return {name: [interval_text(interval, end_text) if interval else "" for interval in intervals]}
    return {
        f"{name} {end_name}": [end_text(interval[end]) if interval else "" for interval in intervals]
        for end, end_name in enumerate(("low", "high"))
    }
