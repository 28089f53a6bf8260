"""Which runs can be compared, and refusal of those that were tested or scored differently."""

from collections.abc import Sequence

from evaluation.predictions import Prediction
from retort.reports.methods import setting_text
from retort.reports.results import RunResults
from retort_core.errors import UserError


def group_runs(runs: Sequence[RunResults]) -> dict[tuple[str, str], list[RunResults]]:
    """By corpus and task."""
    grouped: dict[tuple[str, str], list[RunResults]] = {}
    for run in runs:
        for task in run.tasks:
            grouped.setdefault((str(run.settings.get("data.name")), task), []).append(run)
    return grouped


def require_same_metrics(runs: Sequence[RunResults]) -> None:
    """Two ways to measure must not stand under one name."""
    first: dict[str, RunResults] = {}
    for run in runs:
        for name, description in run.own_metrics.items():
            other = first.setdefault(name, run)
            if (ours := description["settings"]) != (theirs := other.own_metrics[name]["settings"]):
                raise UserError(
                    f"The metric {name} is {theirs} in {other.folder.path}, and {ours} in {run.folder.path}. "
                    "Test one again with `retort eval`."
                )
    models = {run.metrics["bleurt_model"]: run.folder.path for run in runs if "bleurt_model" in run.metrics}
    if len(models) > 1:
        named = " and ".join(f"{model} in {path}" for model, path in models.items())
        raise UserError(f"BLEURT comes from different models: {named}. Run `retort bleurt` with one of them.")


def comparable_predictions(run: RunResults, system: str, task: str, like: RunResults) -> list[Prediction]:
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


def _of_task(run: RunResults, system: str, task: str) -> list[Prediction]:
    predictions = [row for row in run.predictions(system) if row.task == task]
    if not predictions:
        raise UserError(f"{run.folder.predictions(system)} holds no predictions for {task}.")
    return predictions


def _protocol(run: RunResults) -> list[str]:
    """sacreBLEU's version is left out: a comparison scores all runs' replies again with the installed one."""
    return [part for part in run.signature.split("|") if not part.startswith("sacrebleu:")]


def _own_parts(run: RunResults, other: RunResults) -> str:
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
