"""`retort train`."""

from pathlib import Path
from typing import Annotated

import typer

Settings = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)]
Sweep = Annotated[
    bool, typer.Option("--multirun", "-m", help="One job for each mix of comma-separated values.")
]
Jobs = Annotated[int, typer.Option(min=1, help="How many of a sweep's jobs run at once, one per GPU.")]
ConfigDir = Annotated[Path | None, typer.Option(help="A folder of your own config groups and modules.")]
CodeDir = Annotated[
    Path | None,
    typer.Option("--config-dir", help="Import the outside code that the run needs from this folder."),
]


def train(
    settings: Settings = None,
    multirun: Sweep = False,
    jobs: Jobs = 1,
    config_dir: ConfigDir = None,
    config_file: Annotated[Path | None, typer.Option(help="Start from a run's config.yaml.")] = None,
    show_config: Annotated[bool, typer.Option("--show-config", help="Print every setting and stop.")] = False,
) -> None:
    """Train a model, build and tune its kNN datastore, then test and report.

    For example: train data=xdailydialog model=mbart data.tasks=zh-en logger=wandb
    """
    import yaml

    from retort.config.overrides import expand_sweep, parse_overrides
    from retort.launch.planning import training_job
    from retort.launch.queue import run_jobs

    overrides = parse_overrides(settings or [])
    sweep = expand_sweep(overrides) if multirun else [(overrides, "")]
    planned = [training_job(own, label, config_dir, config_file) for own, label in sweep]
    if show_config:
        typer.echo(yaml.safe_dump_all([job.values for job in planned], sort_keys=False, allow_unicode=True))
        return
    raise typer.Exit(run_jobs(planned, jobs))
