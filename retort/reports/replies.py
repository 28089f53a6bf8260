"""The text of test examples and replies. Only the views that show replies need this module."""

from collections.abc import Sequence
from dataclasses import replace

from evaluation.predictions import Prediction
from retort.reports.entries import Entry
from retort.reports.labels import setting_text
from retort.run.results import Results
from retort_core.errors import UserError


def shared_examples(runs: Sequence[Results], task: str) -> list[Prediction]:
    """Return a task's test examples, with the extra references of any run that has them.

    An example counts as leaked (a near copy of training data) if it is leaked in any run. It counts as novel
    only if no run finds it leaked or paraphrased.
    """
    predictions_by_run = [load_matching_predictions(run, run.systems[0], task, runs[0]) for run in runs]
    examples = []
    for rows in zip(*predictions_by_run, strict=True):
        run_by_references = {
            tuple(row.other_references): run
            for run, row in zip(runs, rows, strict=True)
            if row.other_references
        }
        if len(run_by_references) > 1:
            paths = " and ".join(str(run.folder.path) for run in run_by_references.values())
            raise UserError(f"{paths} have different further references for example {rows[0].id} of {task}.")
        leaked, novel_flags = any(row.leaked for row in rows), {row.novel for row in rows} - {None}
        examples.append(
            replace(
                rows[0],
                leaked=leaked,
                group=next((row.group for row in rows if row.group is not None), None),
                novel=novel_flags == {True} and not leaked,
                other_references=list(next(iter(run_by_references), ())),
            )
        )
    return examples


def runs_behind(entries: Sequence[Entry], runs: Sequence[Results]) -> list[Results]:
    """Return those of `runs` that the entries come from, in the entries' order."""
    by_path = {run.folder.path: run for run in runs}
    return [by_path[path] for path in dict.fromkeys(run.path for entry in entries for run in entry.runs)]


def read_replies(
    entries: Sequence[Entry], runs: Sequence[Results]
) -> tuple[list[Prediction], dict[Entry, list[Prediction]]]:
    """Return one table's examples, and each system's replies from its run with the first seed.

    `runs` must include the runs that the entries come from.
    """
    by_path = {run.folder.path: run for run in runs}
    entry_runs = runs_behind(entries, runs)
    replies = {
        entry: load_matching_predictions(
            by_path[entry.distinct_runs[0].path], entry.system, entry.task, entry_runs[0]
        )
        for entry in entries
    }
    return shared_examples(entry_runs, entries[0].task), replies


def load_matching_predictions(run: Results, system: str, task: str, like: Results) -> list[Prediction]:
    """Return a system's predictions for a task. Refuse them if the run `like` has other test examples."""
    expected, predictions = _of_task(like, like.systems[0], task), _of_task(run, system, task)
    if difference := _example_difference(expected, predictions):
        causes = [
            f"{key} ({setting_text(value)} and {setting_text(run.settings.get(key))})"
            for key, value in like.settings.items()
            if key.startswith("data.") and run.settings.get(key) != value
        ]
        raise UserError(
            f"{like.folder.predictions(like.systems[0])} and {run.folder.predictions(system)} hold different "
            f"{task} test examples: {difference}."
            + (f" The runs differ in {', '.join(causes)}." if causes else "")
        )
    return predictions


def _of_task(run: Results, system: str, task: str) -> list[Prediction]:
    predictions = [row for row in run.predictions(system) if row.task == task]
    if not predictions:
        raise UserError(f"{run.folder.predictions(system)} holds no predictions for {task}.")
    return predictions


def _example_difference(expected: list[Prediction], actual: list[Prediction]) -> str | None:
    if len(expected) != len(actual):
        return f"{len(expected):,} against {len(actual):,}"
    for first, second in zip(expected, actual, strict=True):
        if first.id != second.id:
            return f"one has example {first.id} where the other has {second.id}"
        if first.reference != second.reference:
            return f"example {first.id} has the references {first.reference!r} and {second.reference!r}"
        if first.context != second.context:
            return f"example {first.id} has different contexts"
    return None
