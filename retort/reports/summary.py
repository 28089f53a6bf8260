"""The findings, sample replies and tables that end a run."""

from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from evaluation.baselines import BASELINES
from evaluation.metric import Metric
from evaluation.predictions import Prediction
from evaluation.subsets import SUBSETS
from retort.reports.comparison import Group, compare_runs
from retort.reports.display import (
    distinct_subsets,
    plain,
    score_text,
    spaced_positions,
    subset_title,
    visible,
)
from retort.reports.findings import findings, findings_legend, findings_title
from retort.reports.results import REFERENCE, RunResults
from retort.run.folder import RunFolder

_LEGEND = (
    "leaked: the dialogue nearly copies a training dialogue. clean: it does not. "
    "novel: it is no paraphrase of one either. "
    + "".join(f"{name}: {baseline.meaning}. " for name, baseline in BASELINES.items())
    + "verbatim: % of replies that repeat a training response."
)
_SAMPLES = 4
_CONTEXT_TURNS = 2


def print_findings(groups: Sequence[Group], console: Console) -> None:
    for group in groups:
        console.print()
        console.print(plain(findings_title(group), "bold cyan"))
        for finding in findings(group):
            sentence = Text.assemble(plain(finding.claim, "bold"), plain(finding.ending))
            console.print(Padding(sentence, (0, 0, 0, 2), expand=False))
    console.print()
    console.print(plain(findings_legend(groups), "dim"))


def print_summary(folder: RunFolder, console: Console) -> None:
    results = RunResults.read(folder)
    print_findings(compare_runs([results], subsets=()), console)
    for sample in _samples(results):
        console.print()
        console.print(_sample_table(sample))
    for task in results.tasks:
        for metrics in _columns(results, task, console.width):
            console.print()
            console.print(_score_table(results, task, metrics))
    console.print()
    console.print(plain(_LEGEND, "dim"))
    console.print(plain(results.signature, "dim"))
    for note in results.notes:
        console.print(plain(f"Note: {note}", "yellow"))


def _columns(results: RunResults, task: str, width: int) -> list[dict[str, Metric]]:
    """The task's metrics, in as few tables as fit the terminal. A minor one gives way to spare a table."""
    measured = {name for system in results.systems for name in results.scores(system, task).get("all", {})}
    metrics = {name: metric for name, metric in results.metrics_of("model").items() if name in measured}
    needed = {name: 1 + max(5, *map(cell_len, own.heading.splitlines())) for name, own in metrics.items()}
    room = width - 2 - max(map(cell_len, [*results.systems, REFERENCE]))
    for name in [name for name, metric in metrics.items() if metric.minor]:
        if sum(map(needed.__getitem__, metrics)) > room:
            del metrics[name]
    tables: list[dict[str, Metric]] = []
    free = 0
    for name, metric in metrics.items():
        if needed[name] > free:
            tables, free = [*tables, {}], room
        tables[-1][name], free = metric, free - needed[name]
    return tables


def _score_table(results: RunResults, task: str, metrics: dict[str, Metric]) -> Table:
    sizes = results.sizes(task)
    subsets = distinct_subsets(sizes, SUBSETS)
    table = Table(
        title=plain(
            f"{task} ({'; '.join(subset_title(subset, sizes) for subset in subsets)})".replace(
                " examples;", ";"
            ),
            "bold",
        ),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        padding=0,
        show_edge=False,
    )
    table.add_column("\nsystem", no_wrap=True)
    for metric in metrics.values():
        table.add_column(
            Text("\n".join(map(visible, metric.heading.splitlines()))),
            justify="right",
            min_width=5,
            no_wrap=True,
        )
    for subset in subsets:
        if len(subsets) > 1:
            table.add_row(plain(subset, "bold cyan"))
        for system in [*results.systems, REFERENCE]:
            if scores := results.scores(system, task).get(subset):
                table.add_row(
                    plain(f"  {system}"),
                    *(score_text(scores.get(metric)) for metric in metrics),
                    style="bold" if system in results.trained_systems else None,
                )
    return table


def _samples(results: RunResults) -> list[dict[str, Prediction]]:
    """Evenly spaced examples of the tasks in turn, novel ones where there are any."""
    systems = results.trained_systems or results.systems[:1]
    replies = results.replies(systems)
    tasks = results.tasks[:_SAMPLES]
    samples = []
    for task in tasks:
        of_task = [reply for reply in replies if reply[systems[0]].task == task]
        pool = [reply for reply in of_task if reply[systems[0]].novel] or of_task
        samples += [pool[position] for position in spaced_positions(len(pool), _SAMPLES // len(tasks))]
    return samples


def _sample_table(sample: dict[str, Prediction]) -> Table:
    example = next(iter(sample.values()))
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("sample", plain(f"{example.task}, example {example.id}, {example.subset}", "dim"))
    for index, utterance in enumerate(example.context[-_CONTEXT_TURNS:]):
        table.add_row("" if index else "context", plain(utterance))
    table.add_row(REFERENCE, plain(example.reference))
    for system, row in sample.items():
        table.add_row(
            plain(system), plain(row.prediction, "bold") if row.prediction else plain("(empty)", "dim")
        )
    return table
