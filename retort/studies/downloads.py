"""What a run would have to download, which `--plan` never does."""

from dataclasses import replace
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from retort.studies.corpora import unfetched_corpus
from retort.studies.runs import StudyRun


def awaits_download(run: StudyRun) -> str | None:
    """The name of the run's corpus or model, if this machine has yet to fetch it."""
    pretrained = run.values["model"]["pretrained"]
    return unfetched_corpus(run.values) or (pretrained if _is_unfetched(pretrained) else None)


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
