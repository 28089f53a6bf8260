"""What a run would have to download, which `--plan` never does."""

from dataclasses import replace
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from retort.config.targets import target_name
from retort.studies.runs import StudyRun
from retort_core.files import cache_folder

_CORPORA = {
    f"datamodules.corpora.{name}.read": name for name in ("dailydialog", "opensubtitles", "xdailydialog")
}


def awaits_download(run: StudyRun) -> str | None:
    """The name of the run's corpus or model, if this machine has yet to fetch it."""
    corpus, pretrained = _CORPORA.get(target_name(run.values, "data")), run.values["model"]["pretrained"]
    if corpus and run.values["data"]["root"] is None and not any((cache_folder() / corpus).glob("*")):
        return corpus
    return pretrained if _is_unfetched(pretrained) else None


def with_metrics_at_hand(run: StudyRun) -> StudyRun:
    metrics = {
        name: options
        for name, options in run.values["metrics"].items()
        if name == run.values["trainer"]["monitor"] or not _is_unfetched(options.get("model"))
    }
    return replace(run, values=run.values | {"metrics": metrics})


def _is_unfetched(model: object) -> bool:
    try:
        return isinstance(model, str) and not (
            Path(model).exists() or try_to_load_from_cache(model, "config.json")
        )
    except ValueError:  # it is no Hub id either, which the checks will say
        return False
