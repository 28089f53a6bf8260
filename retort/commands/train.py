"""`retort train`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

Settings = Annotated[
    list[str] | None,
    typer.Argument(
        help="Settings to change, such as seed=1. To list them all: retort train --show-config",
        metavar="[KEY=VALUE]...",
        show_default=False,
    ),
]
Sweep = Annotated[
    bool,
    typer.Option(
        "--multirun",
        "-m",
        help="Run a sweep: one job per combination of comma-separated values, ranked on validation data.",
    ),
]
Jobs = Annotated[
    int, typer.Option(min=1, help="How many jobs of a sweep run in parallel. With GPUs, each job gets one.")
]
# Both types below are the option --config-dir, and differ only in their help. `ConfigDir` is for commands
# that build a new config. `RunCodeDir` is for commands that open a saved run, which may need custom code.
ConfigDir = Annotated[Path | None, typer.Option(help="A folder with your config groups and Python modules.")]
RunCodeDir = Annotated[
    Path | None,
    typer.Option("--config-dir", help="Allow the run to import its custom code from this folder."),
]


def train(
    settings: Settings = None,
    multirun: Sweep = False,
    jobs: Jobs = 1,
    config_dir: ConfigDir = None,
    config_file: Annotated[
        Path | None, typer.Option(help="Start from the settings in a run's config.yaml.")
    ] = None,
    show_config: Annotated[bool, typer.Option("--show-config", help="Print every setting and exit.")] = False,
) -> None:
    """Train a model, test it against the baselines, and write a report.

    With no settings, this runs a small demo. If kNN is on, the run also builds and tunes a datastore.

    Example: retort train data=xdailydialog model=mbart data.tasks=zh-en run_dir=runs/mbart
    """
    import yaml

    from retort.config.overrides import parse_overrides
    from retort.launch.planning import command_jobs, training_job
    from retort.launch.queue import run_jobs

    make_job = partial(training_job, config_dir=config_dir, config_file=config_file)
    planned = command_jobs(parse_overrides(settings or []), multirun, make_job)
    if show_config:
        typer.echo(yaml.safe_dump_all([job.values for job in planned], sort_keys=False, allow_unicode=True))
        return
    raise typer.Exit(run_jobs(planned, jobs))
