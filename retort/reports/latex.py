"""LaTeX tables for a paper. A wide table is split or wrapped, so that its font need not shrink much."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from retort.reports.comparison import DAGGER, STAR
from retort.reports.layout import Grid, Line, sentences
from retort_core.terminal import visible

# Widths are counted in characters of about 5 points. A line of 80 fits the text width of ACL and NeurIPS.
_LINE_WIDTH = 80
_COLUMN_GAP = 2
_WIDEST_NAME = 28  # in a table of scores, longer names wrap
_WIDEST_UNWRAPPED_TEXT = 14  # in a table of text, only columns that are wider than this may wrap
_ARROWS = {True: "↑", False: "↓"}
_ARROW_MEANINGS = {True: "↑ means that higher is better.", False: "↓ means that lower is better."}
_MARKS = {STAR: r"\rlap{$^{*}$}", DAGGER: r"\rlap{$^{\dagger}$}"}
_ESCAPES = str.maketrans(
    {
        **{mark: f"\\{mark}" for mark in "&%$#_{}"},
        # Without braces, the \\ that ends a row would read a [ or * that starts the next as its argument.
        **{mark: f"{{{mark}}}" for mark in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "–": "--",
        "±": r"$\pm$",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
        DAGGER: r"$\dagger$",
    }
)


def latex(grids: Sequence[Grid], notes: Sequence[str]) -> str:
    """Return the grids as `table*` floats with unique labels. The notes become comments."""
    lines = [r"% Needs \usepackage{booktabs,graphicx}.", *(f"% {visible(note)}" for note in notes)]
    labels: set[str] = set()
    for grid in grids:
        for part in _split(_with_arrows(grid)):
            label = _unused_label(part.title, labels)
            labels.add(label)
            lines += ["", *_table(part, label)]
    return "\n".join(lines) + "\n"


def _with_arrows(grid: Grid) -> Grid:
    header = [
        f"{title} {_ARROWS[grid.higher_is_better[column]]}" if column in grid.higher_is_better else title
        for column, title in enumerate(grid.header)
    ]
    return replace(grid, header=header)


def _unused_label(title: str, used: Collection[str]) -> str:
    # The number of examples is left out, so that a paper's \ref commands still work if the data changes.
    words = re.findall("[a-z0-9]+", re.sub(r"\d[\d,]* (\w+ )?examples", r"\1", title).lower())
    label = first_choice = f"tab:{'-'.join(words) or 'results'}"
    number = 1
    while label in used:
        number += 1
        label = f"{first_choice}-{number}"
    return label


def _column_widths(grid: Grid) -> list[int]:
    """Return the length of each column's longest cell."""
    rows = [grid.header, *(line.cells for line in grid.lines if not line.is_heading)]
    return [
        max(len(visible(row[column])) for row in rows if column < len(row))
        for column in range(len(grid.header))
    ]


def _split(grid: Grid) -> list[Grid]:
    """Split a grid of scores into parts that each fit a line. Every part repeats the first column."""
    if not grid.is_numeric:
        return [grid]
    name_width, *widths = _column_widths(grid)
    room = _LINE_WIDTH - min(name_width, _WIDEST_NAME) - _COLUMN_GAP
    parts: list[list[int]] = [[]]
    used = 0
    for column, width in enumerate(widths, start=1):
        if parts[-1] and used + width + _COLUMN_GAP > room:
            parts.append([])
            used = 0
        parts[-1].append(column)
        used += width + _COLUMN_GAP
    if len(parts) == 1:
        return [grid]
    return [
        replace(grid.with_columns(columns), title=f"{grid.title} (part {number} of {len(parts)})")
        for number, columns in enumerate(parts, start=1)
    ]


def _wrapped_widths(grid: Grid) -> dict[int, float]:
    """Return the width of each column whose text must wrap, by position."""
    widths = _column_widths(grid)
    room = _LINE_WIDTH - _COLUMN_GAP * len(widths)
    if sum(widths) <= room:
        return {}
    if grid.is_numeric:
        return {0: max(room - sum(widths[1:]), _WIDEST_NAME)} if widths[0] > _WIDEST_NAME else {}
    # With square roots, a column of long sentences gets the most room without squeezing the others.
    weights = {column: width**0.5 for column, width in enumerate(widths) if width > _WIDEST_UNWRAPPED_TEXT}
    room -= sum(width for column, width in enumerate(widths) if column not in weights)
    return {column: room * weight / sum(weights.values()) for column, weight in weights.items()}


def _table(grid: Grid, label: str) -> list[str]:
    wrapped = _wrapped_widths(grid)
    columns = ["l", *["r" if grid.is_numeric else "l"] * (len(grid.header) - 1)]
    for column, width in wrapped.items():
        columns[column] = rf"p{{{width / _LINE_WIDTH:.2f}\linewidth}}"
    rows = []
    for line in grid.lines:
        if line.starts_block:
            rows.append(r"\midrule")
        rows.append(_row(line, len(columns), wrapped))
    arrows = (
        meaning for is_up, meaning in _ARROW_MEANINGS.items() if is_up in grid.higher_is_better.values()
    )
    return [
        r"\begin{table*}",
        r"\centering\small\setlength{\tabcolsep}{4pt}",
        # The widths are estimates, so a table may still have to shrink a little on a narrow page.
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join(columns)}}}",
        r"\toprule",
        _row(Line(grid.header), len(columns), ()),
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\caption{{{_escaped(sentences(f'{grid.title}.', *arrows, grid.legend))}}}",
        rf"\label{{{label}}}",
        r"\end{table*}",
    ]


def _row(line: Line, column_count: int, wrapped: Collection[int]) -> str:
    cells = line.formatted(_escaped, r"\textbf{{{}}}", _MARKS)
    if line.is_heading:
        return rf"\multicolumn{{{column_count}}}{{l}}{{\emph{{{cells[0]}}}}} \\"
    if line.is_detail:
        cells[0] = rf"\quad {cells[0]}"
        cells = [rf"{{\footnotesize {cell}}}" if cell else "" for cell in cells]
    cells = [rf"\raggedright {cell}" if column in wrapped else cell for column, cell in enumerate(cells)]
    # \raggedright redefines \\, so a row whose last cell wraps must end in \tabularnewline.
    return " & ".join(cells) + (r" \tabularnewline" if len(cells) - 1 in wrapped else r" \\")


def _escaped(text: str) -> str:
    return visible(text).translate(_ESCAPES)
