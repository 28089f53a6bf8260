"""`retort generate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from retort.commands.train import CodeDir, Settings
from retort.environment import importing_libraries

Run = Annotated[Path, typer.Argument(help="A run that has finished training.")]
TaskName = Annotated[str | None, typer.Option(help="One of the run's tasks, such as zh-en.")]
Label = Annotated[str | None, typer.Option(help="A label for the reply, by name.")]
SystemName = Annotated[
    str | None, typer.Option(help="One of the run's systems, such as model or copy. Default: all wrappers.")
]
Persona = Annotated[str | None, typer.Option(help="A persona or system prompt to put before each context.")]


def generate(
    run: Run,
    file: Annotated[
        Path, typer.Argument(help="Contexts: one on each line, or in any form that data=custom reads.")
    ],
    settings: Settings = None,
    system: SystemName = None,
    task: TaskName = None,
    topic: Label = None,
    act: Label = None,
    emotion: Label = None,
    persona: Persona = None,
    config_dir: CodeDir = None,
) -> None:
    """Print one reply per line, in the order of the file's contexts."""
    from datamodules.contexts import read_contexts
    from retort.config.overrides import file_options, parse_overrides, without_file_options

    overrides = parse_overrides(settings or [])
    contexts = read_contexts(file.expanduser(), file_options(overrides))

    with importing_libraries():
        from retort.trained import TrainedRun
        from retort_core.terminal import visible

    words = [f"{key}={value}" for key, value in without_file_options(overrides).items()]
    trained = TrainedRun(run, *words, system=system, config_dir=config_dir)
    queries = trained.queries(
        [context.turns for context in contexts], task=task, topic=topic, act=act, emotion=emotion
    )
    queries = [
        replace(query, grounding=context.persona or persona, roles=context.roles)
        for query, context in zip(queries, contexts, strict=True)
    ]
    for reply in trained.answer(queries, progress=True):
        typer.echo(visible(reply.text))
