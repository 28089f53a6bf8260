"""What ends a run in the terminal: the findings, and one small table with a row for each task."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from statistics import fmean

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from evaluation.scores.baselines import BASELINES
from evaluation.scores.catalogue import METRICS
from retort.reports.comparison import Group, compare_runs
from retort.reports.display import plain, score_text, visible
from retort.reports.findings import (
    RELEVANCE,
    Finding,
    findings,
    findings_across_tasks,
    findings_legend,
    findings_title,
    headline_metrics,
    shown_subsets,
)
from retort.run.folder import RunFolder
from retort.run.opening import open_run

_FURTHER_METRICS = ("bleu2", "perplexity", "bleu4", "dist2", "f1_word", "bleu1", "dist1")
_MOST_FINDING_LINES = 12  # beyond these, the findings leave their figures to the report
_GAP = "   "  # between two metrics

Block = tuple[list[str], list[str]]  # the lines of some columns' heading, and of their rows
TableRow = tuple[Group, str]  # a task and one of its subsets


def print_findings(groups: Sequence[Group], console: Console) -> None:
    """Each task's findings in full."""
    found = [findings(group) for group in groups]
    for group, of_group in zip(groups, found, strict=True):
        console.print()
        _print(console, plain(findings_title(group), "bold cyan"))
        for line in _finding_lines(of_group, console):
            console.print(line)
    console.print()
    _print(console, plain(findings_legend(groups, list(chain(*found))), "dim"))


def print_summary(folder: RunFolder, console: Console) -> None:
    """Print a finished run's findings and main scores. The report and `retort compare` have the rest."""
    results = open_run(folder.path).results
    groups = compare_runs([results], subsets=())
    found = findings_across_tasks(groups)
    if len(_finding_lines(found, console)) > _MOST_FINDING_LINES:
        found = [finding._replace(figures="") for finding in found]
    title = findings_title(groups[0]) if len(groups) == 1 else f"{groups[0].corpus}, {len(groups)} tasks"
    rows = [(group, subset) for group in groups for subset in shown_subsets(group)]
    quoted = [finding.baseline for finding in found if finding.baseline]
    baselines = list(dict.fromkeys(quoted)) or _best_baseline(rows)
    legend = [findings_legend(groups, found)]
    for name in baselines:
        is_labelled = BASELINES[name].reads_labels and results.metrics.get("labelled_baselines")
        scope = " among those with the reference's labels" if is_labelled else ""
        legend.append(f"{name}: {BASELINES[name].meaning}{scope}.")

    console.print()
    _print(console, plain(title, "bold cyan"))
    for line in _finding_lines(found, console):
        console.print(line)
    console.print()
    for line in _table(rows, [*results.trained_systems, *baselines], console.width):
        console.print(line, soft_wrap=True)
    console.print()
    _print(console, plain(" ".join(legend), "dim"))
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


def _score(row: TableRow, system: str, metric: str) -> float | None:
    group, subset = row
    for method, scores in group.scores(subset).items():
        if method.system == system and metric in scores:
            return scores[metric].value
    return None


def _best_baseline(rows: Sequence[TableRow]) -> list[str]:
    """Return the most relevant baseline, if the run has any, for a summary whose findings quote none."""
    names = [method.system for method in rows[0][0].methods if not method.is_trained]
    return sorted(names, key=lambda name: -fmean(_score(row, name, RELEVANCE) or 0 for row in rows))[:1]


def _table(rows: Sequence[TableRow], systems: Sequence[str], width: int) -> list[Text]:
    """The systems side by side under each metric, for as many metrics as fit."""
    labels = [("task", "examples")]
    labels += [(group.task, f"{group.sizes[subset]:,} {subset}") for group, subset in rows]
    left, right = (max(map(cell_len, column)) for column in zip(*labels, strict=True))
    heading, *names = (f"{task:<{left}}  {examples:>{right}}" for task, examples in labels)
    blocks: list[Block] = [([heading], names)]
    room = free = width - cell_len(heading) - len(_GAP)
    group = rows[0][0]
    added = [
        name
        for name, metric in group.metrics.items()
        if name not in METRICS and metric.higher_is_better is None
    ]
    for metric in (*headline_metrics(group), *added, *_FURTHER_METRICS):
        scored = [
            system for system in systems if any(_score(row, system, metric) is not None for row in rows)
        ]
        if not scored:
            continue
        block = _metric_block(rows, scored, metric, room)
        if len(blocks) == 1 or cell_len(block[1][0]) <= free:
            blocks.append(block)
            free -= cell_len(block[1][0]) + len(_GAP)
    height = max(len(lines) for lines, _ in blocks)
    columns = [[" " * cell_len(body[0])] * (height - len(lines)) + lines + body for lines, body in blocks]
    return [
        Text(_GAP.join(cells).rstrip(), style="bold" * (number < height))
        for number, cells in enumerate(zip(*columns, strict=True))
    ]


def _metric_block(rows: Sequence[TableRow], systems: Sequence[str], metric: str, room: int) -> Block:
    """A system's name breaks before each of its parts, and within them if the columns would not fit."""
    cells = [[score_text(_score(row, system, metric)) for system in systems] for row in rows]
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
    lines.insert(0, f"{visible(rows[0][0].metrics[metric].title)} ")
    total = max(map(cell_len, lines))
    lines[0] += "─" * (total - cell_len(lines[0]))
    lines = [line + " " * (total - cell_len(line)) for line in lines]
    return lines[: -len(rows)], lines[-len(rows) :]
