"""A W&B workspace for the curves and scores that runs log."""

from collections.abc import Sequence

from wandb_workspaces import workspaces
from wandb_workspaces.reports import v2 as panels

_STEP = "trainer/global_step"
_SCORES = {"bleu2": "BLEU-2", "bleu4": "BLEU-4", "dist2": "Dist-2"}
_HDLD_TERMS = ("main", "dual", "know", "distill")  # the loss terms of the HDLD method (`model=hdld`)


def workspace(entity: str, project: str, tasks: Sequence[str]) -> workspaces.Workspace:
    training = [
        _curves("Loss", ["train/loss"]),
        _curves("Validation perplexity", ["valid/novel_perplexity", "valid/perplexity"], log_y=True),
        _curves("Learning rate", ["train/lr"]),
    ]
    hdld = [_curves(term, [f"train/forward/{term}", f"train/backward/{term}"]) for term in _HDLD_TERMS]
    sections = [
        workspaces.Section(name="Training", panels=[*training], is_open=True),
        *(workspaces.Section(name=task, panels=[*_task_panels(task)], is_open=True) for task in tasks),
        workspaces.Section(name="Replies", panels=[panels.WeavePanelSummaryTable(table_name="test/replies")]),
        workspaces.Section(name="HDLD", panels=[*hdld]),
    ]
    settings = workspaces.WorkspaceSettings(x_axis=_STEP)
    return workspaces.Workspace(entity, project, name="Retort", sections=sections, settings=settings)


def _curves(title: str, names: list[str], log_y: bool = False) -> panels.LinePlot:
    return panels.LinePlot(title=title, x=_STEP, y=[*names], log_y=log_y)


def _task_panels(task: str) -> list[panels.BarPlot | panels.LinePlot]:
    """Return a task's panels: test scores of the model, kNN and `copy` baseline, and validation curves."""
    scores = [
        panels.BarPlot(
            title=f"Test {title}, {subset}",
            metrics=[f"test/{system}/{task}/{subset}/{name}" for system in ("model", "knn", "copy")],
        )
        for subset in ("novel", "clean", "all")
        for name, title in _SCORES.items()
    ]
    context = [f"context/{task}/perplexity", f"context/{task}/shuffled_perplexity"]
    return [
        *scores,
        panels.BarPlot(title="Test perplexity, true and shuffled contexts", metrics=[*context]),
        _curves("Validation BLEU-2", [f"valid/{task}/novel_bleu2", f"valid/{task}/bleu2"]),
    ]
