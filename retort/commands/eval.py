"""`retort eval`."""

from pathlib import Path
from typing import Annotated

import typer

from retort.commands.train import Jobs, RunCodeDir, Settings, Sweep


def evaluate(
    run: Annotated[Path, typer.Argument(help="The folder of a run that has finished training.")],
    settings: Settings = None,
    multirun: Sweep = False,
    jobs: Jobs = 1,
    config_dir: RunCodeDir = None,
) -> None:
    """Test a trained model again with different decode, knn, rerank or metrics settings.

    The results go into a new run folder.

    Example: retort eval runs/mbart knn=paper decode=beam run_dir=runs/paper
    """
    from retort.config.overrides import expand_sweep, parse_overrides
    from retort.launch.planning import evaluation_job
    from retort.launch.queue import run_jobs

    overrides = parse_overrides(settings or [])
    sweep = expand_sweep(overrides) if multirun else [(overrides, "")]
    raise typer.Exit(
        run_jobs(
            [evaluation_job(run, job_overrides, label, config_dir) for job_overrides, label in sweep], jobs
        )
    )
