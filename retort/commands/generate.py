"""`retort generate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from retort.commands.train import RunCodeDir, Settings
from retort.environment import importing_libraries

Run = Annotated[Path, typer.Argument(help="The folder of a run that has finished training.")]
RunOrExport = Annotated[
    Path,
    typer.Argument(help="A run's folder, or the folder or Hub id of a model from `retort export --knn`."),
]
TaskName = Annotated[str | None, typer.Option(help="One of the run's tasks, such as zh-en.")]
Topic = Annotated[str | None, typer.Option(help="The topic label to condition on, such as work.")]
Act = Annotated[str | None, typer.Option(help="The dialogue act to reply with, such as question.")]
Emotion = Annotated[str | None, typer.Option(help="The emotion to reply with, such as happiness.")]
SystemName = Annotated[
    str | None,
    typer.Option(
        help="The system that replies, such as model or copy. "
        "Default: the model with all of its add-ons, such as kNN and a reranker."
    ),
]
Persona = Annotated[str | None, typer.Option(help="A persona or system prompt to put before each context.")]


def generate(
    run: RunOrExport,
    file: Annotated[
        Path, typer.Argument(help="The contexts: one per line, or in any format that data=custom reads.")
    ],
    settings: Settings = None,
    system: SystemName = None,
    task: TaskName = None,
    topic: Topic = None,
    act: Act = None,
    emotion: Emotion = None,
    persona: Persona = None,
    config_dir: RunCodeDir = None,
) -> None:
    """Reply to each context in a file, and print one reply per line.

    Example: retort generate runs/chats contexts.txt decode=beam
    """
    from datamodules.contexts import read_contexts
    from retort.config.overrides import file_options, parse_overrides, without_file_options

    overrides = parse_overrides(settings or [])
    contexts = read_contexts(file.expanduser(), file_options(overrides))

    with importing_libraries():
        from retort.trained import TrainedRun
        from retort_core.terminal import visible

    run_settings = [f"{key}={value}" for key, value in without_file_options(overrides).items()]
    trained = TrainedRun(run, *run_settings, system=system, config_dir=config_dir)
    queries = trained.queries(
        [context.turns for context in contexts], task=task, topic=topic, act=act, emotion=emotion
    )
    queries = [
        replace(query, grounding=context.persona or persona, roles=context.roles)
        for query, context in zip(queries, contexts, strict=True)
    ]
    for reply in trained.answer(queries, progress=True):
        typer.echo(visible(reply.text))
