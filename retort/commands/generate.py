"""`retort generate`."""

from pathlib import Path
from typing import Annotated

import typer

from retort.commands.train import CodeDir, Settings

Run = Annotated[Path, typer.Argument(help="A run that has finished training.")]
TaskName = Annotated[str | None, typer.Option(help="One of the run's tasks, such as zh-en.")]
Label = Annotated[str | None, typer.Option(help="A label for the reply, by name.")]
Persona = Annotated[str | None, typer.Option(help="A persona or system prompt to put before each context.")]


def generate(
    run: Run,
    file: Annotated[Path, typer.Argument(help="One context per line: text with __eou__, or JSON Lines.")],
    settings: Settings = None,
    task: TaskName = None,
    topic: Label = None,
    act: Label = None,
    emotion: Label = None,
    persona: Persona = None,
    config_dir: CodeDir = None,
) -> None:
    """Print one reply per line, in the order of the file's contexts."""
    from datamodules.contexts import read_contexts

    contexts = read_contexts(file.expanduser())

    from retort.trained import TrainedRun
    from retort_core.terminal import visible

    trained = TrainedRun(run, *settings or [], config_dir=config_dir)
    for reply in trained.reply(
        contexts, task=task, topic=topic, act=act, emotion=emotion, persona=persona, progress=True
    ):
        typer.echo(visible(reply))
