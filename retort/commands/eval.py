"""`retort eval`."""

from pathlib import Path
from typing import Annotated

import typer

from retort.commands.train import CodeDir, Jobs, Settings, Sweep


def evaluate(
    run: Annotated[Path, typer.Argument(help="A run that has finished training.")],
    settings: Settings = None,
    multirun: Sweep = False,
    jobs: Jobs = 1,
    config_dir: CodeDir = None,
) -> None:
    """Test a run's model again, into a new folder, with other decode, knn, rerank or metrics settings."""
    from retort.config.overrides import expand_sweep, parse_overrides
    from retort.launch.planning import evaluation_job
    from retort.launch.queue import run_jobs

    overrides = parse_overrides(settings or [])
    sweep = expand_sweep(overrides) if multirun else [(overrides, "")]
    raise typer.Exit(run_jobs([evaluation_job(run, own, label, config_dir) for own, label in sweep], jobs))
