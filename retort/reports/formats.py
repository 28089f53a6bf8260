"""Tables for the terminal and Markdown, and scores as CSV. A `Grid` is a table of unescaped strings."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from evaluation.spreadsheets import csv_text
from retort.reports.comparison import DAGGER, STAR, Comparison, Score, TableRow, conversation_rows, table_rows
from retort.reports.display import plain
from retort.reports.layout import Grid
from retort_core.terminal import visible

_MIN_NAME_WIDTH = 13  # the narrowest that the first column may be, in terminal columns
_HEADING_WIDTH = 13  # a longer heading of a column of numbers is broken at its spaces
_MARKDOWN_MARKS = re.compile(r"[\\`*_\[\]|$~#@]")
_MARKDOWN_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_MARKDOWN_SIGNS = {STAR: r"\*", DAGGER: DAGGER}
_CSV_HEADER = (
    "corpus task subset examples system kind runs metric score sd low high p against "
    "gap gap_low gap_high p_uncorrected compares mark split slice"
)


@dataclass(frozen=True)
class TerminalTable:
    """A grid for the terminal. Columns that do not fit in its width continue below, under the same title."""

    grid: Grid

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        parts: list[list[int]] = [[]]
        for column in range(1, len(self.grid.header)):
            trial_table = _table(replace(self.grid.with_columns([*parts[-1], column]), title=""))
            trial_table.columns[0].width = _MIN_NAME_WIDTH
            width = console.measure(trial_table, options=options.update_width(10_000)).maximum
            if self.grid.is_numeric and parts[-1] and width > options.max_width:
                parts.append([])
            parts[-1].append(column)
        yield _table(self.grid.with_columns(parts[0]))
        for part in parts[1:]:
            yield ""
            yield _table(replace(self.grid.with_columns(part), title=""))


def _table(grid: Grid) -> Table:
    table = Table(
        title=plain(grid.title, "bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        padding=0,
        show_edge=False,
        min_width=min(cell_len(grid.title), 80),
    )
    table.add_column(plain(grid.header[0]), overflow="fold")
    for title in grid.header[1:]:
        if grid.is_numeric:
            table.add_column(_heading(title, grid), justify="right", min_width=5, no_wrap=True)
        else:
            table.add_column(plain(title), overflow="fold")
    marked = {column for line in grid.lines for column in line.marks}
    for line in grid.lines:
        if line.starts_block:
            table.add_section()
        cells = [plain(cell, "bold" if column in line.bold else "") for column, cell in enumerate(line.cells)]
        cells[0].pad_left(2 * line.is_detail)
        for column, mark in line.marks.items():
            cells[column].append(mark)
        # Pad a number that has no star or dagger, to align it with those that do. rich strips plain spaces.
        aligned = (
            Padding(cell, (0, 1, 0, 0)) if column in marked - line.marks.keys() else cell
            for column, cell in enumerate(cells)
        )
        table.add_row(*aligned, style="dim" if line.is_detail else "bold cyan" if line.is_heading else None)
    return table


def _heading(title: str, grid: Grid) -> Text:
    """Break the heading of a column of numbers into lines, to keep the column narrow."""
    if grid.has_metric_columns:
        return Text(visible(title).replace("-", "\n"))
    lines = textwrap.fill(visible(title), _HEADING_WIDTH, break_long_words=False, break_on_hyphens=False)
    return Text(lines)


def markdown(grids: Sequence[Grid], notes: Sequence[str]) -> str:
    blocks = []
    for grid in grids:
        rows = [
            [_markdown_text(title) for title in grid.header],
            ["---", *["--:" if grid.is_numeric else "---"] * (len(grid.header) - 1)],
        ]
        for line in grid.lines:
            cells = line.formatted(_markdown_text, "**{}**", _MARKDOWN_SIGNS) + [""] * (
                len(grid.header) - len(line.cells)
            )
            rows.append(
                [f"*{cell}*" if cell and (line.is_detail or line.is_heading) else cell for cell in cells]
            )
        blocks += [f"### {_markdown_text(grid.title)}", "\n".join(f"| {' | '.join(row)} |" for row in rows)]
        if grid.legend:
            blocks.append(_markdown_text(grid.legend))
    return "\n\n".join([*blocks, *map(_markdown_text, notes)]) + "\n"


def scores_csv(comparisons: Sequence[Comparison]) -> str:
    """Return a CSV with one unrounded score per line: each comparison's subsets, slices and conversations."""
    lines: list[Sequence[str | float | None]] = [_CSV_HEADER.split()]
    for comparison in comparisons:
        for subset, rows in comparison.tables.items():
            lines += _csv_lines(comparison, subset, rows, slice_name=None)
        for (key, slices), subset in product(comparison.slices.items(), comparison.tables):
            for name, by_entry in comparison.slice_scores(key, subset).items():
                lines += _csv_lines(slices[name].comparison, subset, table_rows(by_entry), f"{key}={name}")
        for part in comparison.conversations:
            # As in metrics.json, a score of conversations is listed under each subset that holds them.
            subsets = [name for name in comparison.tables if part.setup and name in part.setup.subsets]
            setup_name = part.setup_name if len(comparison.conversations) > 1 else None
            for subset in subsets or [part.main_subset]:
                lines += _csv_lines(part, subset, conversation_rows(part, subset), setup_name)
    return csv_text(lines)


def _csv_lines(
    comparison: Comparison, subset: str, rows: Sequence[TableRow], slice_name: str | None
) -> Iterator[list[str | float | None]]:
    table: list[str | int] = [comparison.corpus, comparison.task, subset, comparison.sizes[subset]]
    for row in rows:
        system: list[str | int | None] = [row.label, row.kind, len(row.entry.records) if row.entry else None]
        for metric, score in ((name, row.scores[name]) for name in comparison.shown if name in row.scores):
            figures = [score.value, score.spread, *(score.interval or (None, None))]
            test = _significance_cells(score, comparison.against.label)
            yield [*table, *system, metric, *figures, *test, comparison.split, slice_name]


def _significance_cells(score: Score, against: str) -> list[str | float | None]:
    if (difference := score.difference) is None:
        return [None] * 8
    compares = "methods" if difference.of_methods else "checkpoints"
    return [
        score.p_value,
        against,
        difference.gap,
        *difference.interval,
        difference.p_value,
        compares,
        score.mark,
    ]


def replies_csv(grids: Sequence[Grid]) -> str:
    """Return a CSV of the example replies, with a `score` column if the grids show the replies' scores."""
    header = ["example", "source", "text"]
    lines: list[Sequence[str | float | None]] = []
    for grid in grids:
        for source, text, *scores in (line.cells for line in grid.lines):
            lines.append([grid.title, source, text, *(float(score) if score else None for score in scores)])
    if any(len(line) > len(header) for line in lines):
        header.append("score")
    return csv_text([header, *lines])


def _markdown_text(text: str) -> str:
    return _MARKDOWN_MARKS.sub(r"\\\g<0>", visible(text)).translate(_MARKDOWN_ENTITIES)
