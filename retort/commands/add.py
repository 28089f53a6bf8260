"""`retort add`."""

from pathlib import Path
from typing import Annotated

import typer

from retort.commands.generate import Run, TaskName
from retort.commands.train import CodeDir, Settings


def add(
    run: Run,
    file: Annotated[Path, typer.Argument(help="Dialogues, in any format that data=custom reads.")],
    settings: Settings = None,
    task: TaskName = None,
    translation: Annotated[
        Path | None,
        typer.Option(help="For a cross-lingual task: the same dialogues in the reply's language."),
    ] = None,
    config_dir: CodeDir = None,
) -> None:
    """Add dialogues to a run's datastore without training, into a new run folder."""
    from retort.config.overrides import parse_overrides
    from retort.launch.additions import addition_job
    from retort.launch.queue import run_jobs

    job = addition_job(run, file, task, translation, parse_overrides(settings or []), config_dir)
    raise typer.Exit(run_jobs([job]))
