"""The tables and sample replies that end a run."""

from rich import box
from rich.console import Console
from rich.table import Table

from evaluation.predictions import Prediction
from evaluation.subsets import SUBSETS
from retort.reports.display import plain, score_text, spaced_positions, subset_title
from retort.reports.results import REFERENCE, TRAINED_SYSTEMS, RunResults
from retort.run.folder import RunFolder

# Two-line titles of five characters at most keep the table within 80 columns.
_TITLES = {
    "bleu1": "BLEU\n1",
    "bleu2": "BLEU\n2",
    "bleu3": "BLEU\n3",
    "bleu4": "BLEU\n4",
    "dist1": "Dist\n1",
    "dist2": "Dist\n2",
    "f1_char": "F1\nchar",
    "f1_word": "F1\nword",
    "sacrebleu": "sacre\nBLEU",
    "length": "mean\nlen",
    "verbatim": "verb-\natim",
}
_LEGEND = (
    "leaked: the dialogue nearly copies a training dialogue. copy: the response to the nearest training "
    "context. parrot: the last utterance again. random: any training response. "
    "verbatim: % of replies that repeat a training response."
)
_SAMPLES = 4
_CONTEXT_TURNS = 2


def print_summary(folder: RunFolder, console: Console) -> None:
    results = RunResults.read(folder)
    for sample in _samples(results):
        console.print()
        console.print(_sample_table(sample))
    for task in results.tasks:
        console.print()
        console.print(_score_table(results, task))
        if sentence := results.context_use(task):
            console.print(plain(sentence))
    console.print()
    console.print(plain(_LEGEND, "dim"))
    console.print(plain(results.signature, "dim"))
    for note in results.notes:
        console.print(plain(f"Note: {note}", "yellow"))


def _score_table(results: RunResults, task: str) -> Table:
    sizes = results.sizes(task)
    subsets = list(sizes) if len(sizes) == len(SUBSETS) else ["all"]
    table = Table(
        title=plain(f"{task} ({'; '.join(subset_title(subset, sizes) for subset in subsets)})", "bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        padding=0,
        show_edge=False,
    )
    table.add_column("\nsystem", no_wrap=True)
    for title in _TITLES.values():
        table.add_column(title, justify="right", min_width=5, no_wrap=True)
    for subset in subsets:
        if len(subsets) > 1:
            table.add_row(plain(subset, "bold cyan"))
        for system in [*results.systems, REFERENCE]:
            if scores := results.scores(system, task).get(subset):
                table.add_row(
                    plain(f"  {system}"),
                    *(score_text(scores.get(metric)) for metric in _TITLES),
                    style="bold" if system in TRAINED_SYSTEMS else None,
                )
    return table


def _samples(results: RunResults) -> list[dict[str, Prediction]]:
    """Evenly spaced examples of the tasks in turn, clean ones where there are any."""
    systems = [system for system in results.systems if system in TRAINED_SYSTEMS] or results.systems[:1]
    replies = results.replies(systems)
    tasks = results.tasks[:_SAMPLES]
    samples = []
    for task in tasks:
        of_task = [reply for reply in replies if reply[systems[0]].task == task]
        pool = [reply for reply in of_task if not reply[systems[0]].leaked] or of_task
        samples += [pool[position] for position in spaced_positions(len(pool), _SAMPLES // len(tasks))]
    return samples


def _sample_table(sample: dict[str, Prediction]) -> Table:
    example = next(iter(sample.values()))
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    subset = "leaked" if example.leaked else "clean"
    table.add_row("sample", plain(f"{example.task}, example {example.id}, {subset}", "dim"))
    for index, utterance in enumerate(example.context[-_CONTEXT_TURNS:]):
        table.add_row("" if index else "context", plain(utterance))
    table.add_row(REFERENCE, plain(example.reference))
    for system, row in sample.items():
        table.add_row(
            plain(system), plain(row.prediction, "bold") if row.prediction else plain("(empty)", "dim")
        )
    return table
