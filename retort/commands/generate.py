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
    file: Annotated[
        Path, typer.Argument(help="Contexts: one on each line, or in any form that data=custom reads.")
    ],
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
    from retort.config.file_options import file_options, without_file_options
    from retort.config.overrides import parse_overrides

    overrides = parse_overrides(settings or [])
    contexts = read_contexts(file.expanduser(), file_options(overrides))

    from retort.trained import TrainedRun
    from retort_core.terminal import visible

    words = [f"{key}={value}" for key, value in without_file_options(overrides).items()]
    trained = TrainedRun(run, *words, config_dir=config_dir)
    by_persona: dict[str | None, list[int]] = {}
    for number, context in enumerate(contexts):
        by_persona.setdefault(context.persona or persona, []).append(number)
    replies: dict[int, str] = {}
    for own, numbers in by_persona.items():
        turns = [contexts[number].turns for number in numbers]
        said = trained.reply(
            turns,
            task=task,
            topic=topic,
            act=act,
            emotion=emotion,
            persona=own,
            progress=len(by_persona) == 1,
        )
        replies.update(zip(numbers, said, strict=True))
    for number in range(len(contexts)):
        typer.echo(visible(replies[number]))
