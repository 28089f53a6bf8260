"""What ends a run in the terminal: the findings, and one small table with a row for each task."""

from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from evaluation.baselines import BASELINES
from evaluation.catalogue import METRICS
from retort.reports.comparison import Group, compare_runs
from retort.reports.display import plain, score_text, visible
from retort.reports.findings import (
    Finding,
    fairest_subset,
    findings,
    findings_across_tasks,
    findings_legend,
    findings_title,
    short_legend,
)
from retort.run.folder import RunFolder
from retort.run.run import Run

_MAIN_METRIC = "bleu2"
_FURTHER_METRICS = ("bleu4", "dist2", "f1_word", "bleu1", "dist1")  # after the run's extra ones
_MOST_FINDING_LINES = 12  # beyond these, the findings leave their figures to the report
_GAP = "   "  # between two metrics

Block = tuple[list[str], list[str]]  # the lines of some columns' heading, and of their rows


def print_findings(groups: Sequence[Group], console: Console) -> None:
    """Each task's findings in full."""
    for group in groups:
        console.print()
        _print(console, plain(findings_title(group), "bold cyan"))
        for line in _finding_lines(findings(group), console):
            console.print(line)
    console.print()
    _print(console, plain(findings_legend(groups), "dim"))


def print_summary(folder: RunFolder, console: Console) -> None:
    """Print a finished run's findings and main scores. The report and `retort compare` have the rest."""
    results = Run.open(folder.path).results
    groups = compare_runs([results], subsets=())
    found = findings_across_tasks(groups)
    if len(_finding_lines(found, console)) > _MOST_FINDING_LINES:
        found = [finding._replace(figures="") for finding in found]
    title = findings_title(groups[0]) if len(groups) == 1 else f"{groups[0].corpus}, {len(groups)} tasks"
    baseline = _best_baseline(groups)
    legend = short_legend(groups, found)
    if baseline:
        legend += f" The best baseline is {baseline}: {BASELINES[baseline].meaning}."

    console.print()
    _print(console, plain(title, "bold cyan"))
    for line in _finding_lines(found, console):
        console.print(line)
    console.print()
    for line in _table(groups, [*results.trained_systems, *filter(None, [baseline])], console.width):
        console.print(line, soft_wrap=True)
    console.print()
    _print(console, plain(legend.strip(), "dim"))
    _print(console, plain(results.signature, "dim"))
    for note in results.notes:
        _print(console, plain(f"Note: {note}", "yellow"))


def _wrapped(text: Text, console: Console, indent: int = 0) -> list[Text]:
    """Without the trailing spaces that rich leaves where it breaks a line."""
    lines = text.wrap(console, console.width - indent)
    for line in lines:
        line.rstrip()
        line.pad_left(indent)
    return list(lines)


def _print(console: Console, text: Text) -> None:
    for line in _wrapped(text, console):
        console.print(line)


def _finding_lines(found: Sequence[Finding], console: Console) -> list[Text]:
    sentences = (Text.assemble(plain(finding.claim, "bold"), plain(finding.ending)) for finding in found)
    return [line for sentence in sentences for line in _wrapped(sentence, console, indent=2)]


def _shown_subset(group: Group) -> str:
    """Where no subset is large enough for a verdict, leaked examples are still left out if any remain."""
    return fairest_subset(group) or ("clean" if "clean" in group.sizes else "leaked")


def _score(group: Group, system: str, metric: str) -> float | None:
    for method, scores in group.scores(_shown_subset(group)).items():
        if method.system == system and metric in scores:
            return scores[metric].value
    return None


def _best_baseline(groups: Sequence[Group]) -> str | None:
    baselines = [method.system for method in groups[0].methods if not method.is_trained]
    means = {name: fmean(_score(group, name, _MAIN_METRIC) or 0 for group in groups) for name in baselines}
    return max(means, key=means.__getitem__, default=None)


def _table(groups: Sequence[Group], systems: Sequence[str], width: int) -> list[Text]:
    """The systems side by side under each metric, for as many metrics as fit."""
    labels = [("task", "examples")]
    labels += [
        (group.task, f"{group.sizes[_shown_subset(group)]:,} {_shown_subset(group)}") for group in groups
    ]
    left, right = (max(map(cell_len, column)) for column in zip(*labels, strict=True))
    heading, *rows = (f"{task:<{left}}  {examples:>{right}}" for task, examples in labels)
    blocks: list[Block] = [([heading], rows)]
    room = free = width - cell_len(heading) - len(_GAP)
    extra = [name for name in groups[0].metrics if name not in METRICS]
    for metric in (_MAIN_METRIC, *extra, *_FURTHER_METRICS):
        block = _metric_block(groups, systems, metric, room)
        if len(blocks) == 1 or cell_len(block[1][0]) <= free:
            blocks.append(block)
            free -= cell_len(block[1][0]) + len(_GAP)
    height = max(len(lines) for lines, _ in blocks)
    columns = [[" " * cell_len(rows[0])] * (height - len(lines)) + lines + rows for lines, rows in blocks]
    return [
        Text(_GAP.join(cells).rstrip(), style="bold" * (number < height))
        for number, cells in enumerate(zip(*columns, strict=True))
    ]


def _metric_block(groups: Sequence[Group], systems: Sequence[str], metric: str, room: int) -> Block:
    """A system's name breaks before each of its parts, and within them if the columns would not fit."""
    cells = [[score_text(_score(group, system, metric)) for system in systems] for group in groups]
    widest = max((room + 1) // len(systems) - 1, *(len(cell) for row in cells for cell in row))
    names = [
        [
            piece
            for part in visible(system).replace("+", "\n+").split("\n")
            for piece in chop_cells(part, widest)
        ]
        for system in systems
    ]
    headings = list(zip_longest(*names, fillvalue=""))
    widths = [max(map(cell_len, column)) for column in zip(*headings, *cells, strict=True)]
    lines = [
        " ".join(" " * (width - cell_len(cell)) + cell for cell, width in zip(row, widths, strict=True))
        for row in (*headings, *cells)
    ]
    lines.insert(0, f"{visible(groups[0].metrics[metric].title)} ")
    total = max(map(cell_len, lines))
    lines[0] += "─" * (total - cell_len(lines[0]))
    lines = [line + " " * (total - cell_len(line)) for line in lines]
    return lines[: -len(groups)], lines[-len(groups) :]
