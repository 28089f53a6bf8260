"""`retort eval`."""

from functools import partial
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
    """Test a trained model again with other decode, knn, rerank, conversations or metrics settings.

    The results go into a new run folder. To tune these settings on validation data,
    add data.evaluate_on=valid.

    Example: retort eval runs/mbart knn=paper decode=beam run_dir=runs/paper
    """
    from retort.config.overrides import parse_overrides
    from retort.launch.planning import command_jobs, evaluation_job
    from retort.launch.queue import run_jobs

    make_job = partial(evaluation_job, run, config_dir=config_dir)
    raise typer.Exit(run_jobs(command_jobs(parse_overrides(settings or []), multirun, make_job), jobs))
