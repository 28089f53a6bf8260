"""The downloads that a study needs. `--plan` never downloads, and `--slurm` downloads before submitting."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from datamodules.settings import Task
from retort.pipeline.stages.prepare import unfetched_corpus
from retort.studies.runs import StudyRun, errors_in_row
from retort_core.hub import download


def download_models(runs: Sequence[StudyRun]) -> None:
    """Download the runs' pretrained models, and BERTScore's default models.

    `check_runs` has already downloaded most of the other models that metrics use.
    """
    row_by_model = {model: run.row for run in runs for model in _models_of(run)}
    for (name, revision), row in row_by_model.items():
        with errors_in_row(row):
            download(name, revision)


def _models_of(run: StudyRun) -> list[tuple[str, str | None]]:
    """Return the name and revision of the run's pretrained model, and of BERTScore's default models."""
    models, settings = [], run.values["model"]
    if settings["pretrained"] and "model_from" not in run.parents:
        models.append((settings["pretrained"], settings["revision"]))
    if "bertscore" in run.values["metrics"] and not run.values["metrics"]["bertscore"]["model"]:
        from evaluation.learned.bertscore import default_model

        models += [(default_model(Task.parse(task).response), None) for task in run.values["data"]["tasks"]]
    return models


def pending_download(run: StudyRun) -> str | None:
    """Return the name of the run's corpus or model if it still has to be downloaded, and otherwise None."""
    pretrained, revision = run.values["model"]["pretrained"], run.values["model"]["revision"]
    return unfetched_corpus(run.values) or (pretrained if _is_unfetched(pretrained, revision) else None)


def without_unfetched_metrics(run: StudyRun) -> StudyRun:
    """Return the run without the metrics that need a download, except the one in `trainer.monitor`."""
    metrics = {
        name: options
        for name, options in run.values["metrics"].items()
        if name == run.values["trainer"]["monitor"] or not _is_unfetched(options.get("model"))
    }
    return replace(run, values=run.values | {"metrics": metrics})


def _is_unfetched(model: object, revision: str | None = None) -> bool:
    try:
        return isinstance(model, str) and not (
            Path(model).exists() or try_to_load_from_cache(model, "config.json", revision=revision)
        )
    except ValueError:  # neither a path nor a Hub id; the checks will report that
        return False
