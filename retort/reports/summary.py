"""The summary at the end of a run: its findings, and a small table with a row for each task.

A finding is a sentence that answers a standard question, such as whether kNN helps.
"""

from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from statistics import fmean

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from evaluation.scores.baselines import BASELINES
from evaluation.scores.catalogue import METRICS
from retort.messages import claim_notice
from retort.reports.comparison import Comparison
from retort.reports.display import plain, score_text, visible, with_split
from retort.reports.findings import (
    Finding,
    findings,
    findings_across_tasks,
    findings_legend,
    findings_title,
)
from retort.reports.headlines import RELEVANCE, headline_metrics, shown_subsets
from retort.reports.layout import CONVERSATION_MEANINGS
from retort.reports.runs import compare_runs
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.run.results import Results

# These follow the main metrics in this order, as far as the terminal's width allows.
_FURTHER_METRICS = ("bleu2", "perplexity", "bleu4", "dist2", "f1_word", "bleu1", "dist1")
_MAX_FINDING_LINES = 12  # if the findings need more lines, their supporting numbers are left out
_COLUMN_GAP = "   "  # between two metrics

Block = tuple[list[str], list[str]]  # the heading lines and the body lines of a group of columns
TaskSubset = tuple[Comparison, str]  # a row of the summary's table


def print_findings(comparisons: Sequence[Comparison], console: Console) -> None:
    """Print each task's findings in full."""
    by_task = [findings(comparison) for comparison in comparisons]
    for comparison, task_findings in zip(comparisons, by_task, strict=True):
        console.print()
        _print(console, plain(f"Findings on {findings_title(comparison)}", "bold cyan"))
        for line in _finding_lines(task_findings, console):
            console.print(line)
    console.print()
    _print_legend(console, findings_legend(comparisons, list(chain(*by_task))))


def print_summary(folder: RunFolder, console: Console) -> None:
    """Print a finished run's findings and main scores. The report and `retort compare` have the rest."""
    results = Results(open_run(folder.path))
    comparisons = compare_runs([results], subsets=())
    merged = findings_across_tasks(comparisons)
    if len(_finding_lines(merged, console)) > _MAX_FINDING_LINES:
        merged = [finding._replace(figures="") for finding in merged]
    title = (
        findings_title(comparisons[0])
        if len(comparisons) == 1
        else f"{with_split(comparisons[0].corpus, results.split)}, {len(comparisons)} tasks"
    )
    rows = [(comparison, subset) for comparison in comparisons for subset in shown_subsets(comparison)]
    quoted_baselines = [finding.baseline for finding in merged if finding.baseline]
    baselines = list(dict.fromkeys(quoted_baselines)) or _best_baseline(rows)
    legend = findings_legend(comparisons, merged)
    for name in baselines:
        legend[name] = f"A baseline that gives {BASELINES[name].meaning}."
        if results.records[name].knows_labels:
            legend[name] += " It uses only training examples with the reference's labels."

    console.print()
    _print(console, plain(f"Findings for the model {comparisons[0].against.label} on {title}", "bold cyan"))
    for line in _finding_lines(merged, console):
        console.print(line)
    console.print()
    systems = [*results.trained_systems, *baselines]
    lines = _table(rows, systems, console.width)
    if of_conversations := [
        (part, part.main_subset) for whole in comparisons for part in whole.conversations
    ]:
        lines += [Text(), *_table(of_conversations, systems, console.width)]
        shown = " ".join(line.plain for line in lines)
        legend |= {
            title: f"{text.capitalize()}." for title, text in CONVERSATION_MEANINGS.items() if title in shown
        }
    for line in lines:
        console.print(line, soft_wrap=True)
    _print_legend(console, legend | {"scored by": results.signature})
    # Notes on the corpus and settings recur across a sweep. Only the first job to claim one prints it.
    shared_notes = results.run.notes
    for note in results.notes:
        if note not in shared_notes or claim_notice(f"Note: {note}"):
            _print(console, plain(f"Note: {note}", "yellow"))


def _wrapped(text: Text, console: Console, indent: int = 0) -> list[Text]:
    """Wrap the text, without the trailing spaces that rich leaves where it breaks a line."""
    lines = text.wrap(console, console.width - indent)
    for line in lines:
        line.rstrip()
        line.pad_left(indent)
    return list(lines)


def _print(console: Console, text: Text) -> None:
    for line in _wrapped(text, console):
        console.print(line)


def _print_legend(console: Console, legend: Mapping[str, str]) -> None:
    """Print each term beside its meaning, in two columns."""
    indent = max(map(cell_len, legend)) + 2
    for term, meaning in legend.items():
        first, *others = _wrapped(plain(meaning), console, indent)
        for line in (Text(term) + first[cell_len(term) :], *others):
            console.print(line, style="dim")


def _finding_lines(findings: Sequence[Finding], console: Console) -> list[Text]:
    """Return each finding's sentence, with its supporting numbers indented below it."""
    lines = []
    for finding in findings:
        ending = finding.scope + (":" if finding.figures else ".")
        lines += _wrapped(Text.assemble(plain(finding.claim, "bold"), plain(ending)), console, indent=2)
        if finding.figures:
            lines += _wrapped(plain(f"{finding.figures}."), console, indent=4)
    return lines


def _score(row: TaskSubset, system: str, metric: str) -> float | None:
    comparison, subset = row
    for entry, scores in comparison.scores(subset).items():
        if entry.system == system and metric in scores:
            return scores[metric].value
    return None


def _best_baseline(rows: Sequence[TaskSubset]) -> list[str]:
    """Return a list with the name of the baseline that has the best F1-gain, or [] without baselines."""
    names = list(rows[0][0].against.baselines)
    return sorted(names, key=lambda name: -fmean(_score(row, name, RELEVANCE) or 0 for row in rows))[:1]


def _table(rows: Sequence[TaskSubset], systems: Sequence[str], width: int) -> list[Text]:
    """Return a table with the systems side by side under each metric, for as many metrics as fit."""
    labels = [("task", "conversations" if rows[0][0].setup else "examples")]
    for comparison, subset in rows:
        size = f"{comparison.sizes[subset]:,}"
        labels.append((comparison.task, size if comparison.setup else f"{size} {subset}"))
    task_width, examples_width = (max(map(cell_len, column)) for column in zip(*labels, strict=True))
    heading, *row_labels = (
        f"{task:<{task_width}}  {examples:>{examples_width}}" for task, examples in labels
    )
    blocks: list[Block] = [([heading], row_labels)]
    max_width = width_left = width - cell_len(heading) - len(_COLUMN_GAP)
    comparison = rows[0][0]
    descriptive_metrics = [
        name
        for name, metric in comparison.metrics.items()
        if name not in METRICS and metric.higher_is_better is None
    ]
    for metric in (*headline_metrics(comparison), *descriptive_metrics, *_FURTHER_METRICS):
        scored = [
            system for system in systems if any(_score(row, system, metric) is not None for row in rows)
        ]
        if not scored:
            continue
        block = _metric_block(rows, scored, metric, max_width)
        if len(blocks) == 1 or cell_len(block[1][0]) <= width_left:
            blocks.append(block)
            width_left -= cell_len(block[1][0]) + len(_COLUMN_GAP)
    height = max(len(lines) for lines, _ in blocks)
    columns = [[" " * cell_len(body[0])] * (height - len(lines)) + lines + body for lines, body in blocks]
    return [
        Text(_COLUMN_GAP.join(cells).rstrip(), style="bold" if number < height else "")
        for number, cells in enumerate(zip(*columns, strict=True))
    ]


def _metric_block(rows: Sequence[TaskSubset], systems: Sequence[str], metric: str, max_width: int) -> Block:
    """Return one metric's columns. A system's name breaks at each "+", and further if it does not fit."""
    cells = [[score_text(_score(row, system, metric)) for system in systems] for row in rows]
    widest = max((max_width + 1) // len(systems) - 1, *(len(cell) for row in cells for cell in row))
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
