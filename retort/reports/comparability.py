"""Which runs can be compared, and refusal of those that were tested or scored differently."""

from collections.abc import Sequence
from dataclasses import replace

from evaluation.predictions import Prediction
from evaluation.protocols import lasting_parts
from retort.reports.methods import setting_text
from retort.run.results import Results
from retort_core.errors import UserError


def group_runs(runs: Sequence[Results]) -> dict[tuple[str, str], list[Results]]:
    """By corpus and task."""
    grouped: dict[tuple[str, str], list[Results]] = {}
    for run in runs:
        for task in run.tasks:
            grouped.setdefault((str(run.settings.get("data.name")), task), []).append(run)
    return grouped


def require_same_metrics(runs: Sequence[Results]) -> None:
    """Two ways to measure must not stand under one name."""
    first: dict[str, Results] = {}
    for run in runs:
        for name, description in run.extra_metrics.items():
            other = first.setdefault(name, run)
            if (ours := description["identity"]) != (theirs := other.extra_metrics[name]["identity"]):
                raise UserError(
                    f"{description['title']} comes from different models or settings: {theirs} in "
                    f"{other.folder.path}, and {ours} in {run.folder.path}. Run `retort measure` on both."
                )


def shared_examples(runs: Sequence[Results], task: str) -> list[Prediction]:
    """A task's examples: clean or novel only if all the runs agree, and with any run's further references."""
    tested = [comparable_predictions(run, run.systems[0], task, like=runs[0]) for run in runs]
    examples = []
    for rows in zip(*tested, strict=True):
        others = {
            tuple(row.other_references): run
            for run, row in zip(runs, rows, strict=True)
            if row.other_references
        }
        if len(others) > 1:
            paths = " and ".join(str(run.folder.path) for run in others.values())
            raise UserError(f"{paths} have different further references for example {rows[0].id} of {task}.")
        leaked, flags = any(row.leaked for row in rows), {row.novel for row in rows} - {None}
        examples.append(
            replace(
                rows[0],
                leaked=leaked,
                group=next((row.group for row in rows if row.group is not None), None),
                novel=flags == {True} and not leaked,
                other_references=list(next(iter(others), ())),
            )
        )
    return examples


def comparable_predictions(run: Results, system: str, task: str, like: Results) -> list[Prediction]:
    """A system's predictions for a task, provided that its examples and signature are those of `like`."""
    if _protocol(run) != _protocol(like):
        raise UserError(
            f"{like.folder.path} and {run.folder.path} were scored differently: their signatures have "
            f"{_own_parts(like, run)} against {_own_parts(run, like)}. Test one again with `retort eval`."
        )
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


def _protocol(run: Results) -> list[str]:
    return lasting_parts(run.signature)


def _own_parts(run: Results, other: Results) -> str:
    return "|".join(part for part in _protocol(run) if part not in _protocol(other)) or "nothing"


def _example_difference(ours: list[Prediction], theirs: list[Prediction]) -> str | None:
    if len(ours) != len(theirs):
        return f"{len(ours):,} against {len(theirs):,}"
    for our, their in zip(ours, theirs, strict=True):
        if our.id != their.id:
            return f"one has example {our.id} where the other has {their.id}"
        if our.reference != their.reference:
            return f"example {our.id} has the references {our.reference!r} and {their.reference!r}"
        if our.context != their.context:
            return f"example {our.id} has different contexts"
    return None
