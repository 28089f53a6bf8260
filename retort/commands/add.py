"""`retort add`."""

from pathlib import Path
from typing import Annotated

import typer

from retort.commands.generate import Run, TaskName
from retort.commands.train import RunCodeDir, Settings


def add(
    run: Run,
    file: Annotated[Path, typer.Argument(help="The new dialogues, in any format that data=custom reads.")],
    settings: Settings = None,
    task: TaskName = None,
    translation: Annotated[
        Path | None,
        typer.Option(help="For a cross-lingual task: the same dialogues in the reply's language."),
    ] = None,
    config_dir: RunCodeDir = None,
) -> None:
    """Add dialogues to a run's kNN datastore, without training.

    The result goes into a new run folder.

    Example: retort add runs/chats more-chats.jsonl run_dir=runs/more
    """
    from retort.config.overrides import parse_overrides
    from retort.launch.additions import addition_job
    from retort.launch.queue import run_jobs

    job = addition_job(run, file, task, translation, parse_overrides(settings or []), config_dir)
    raise typer.Exit(run_jobs([job]))
