"""`retort serve`."""

from pathlib import Path
from typing import Annotated

import typer

from retort.commands.generate import Act, Emotion, Persona, SystemName, TaskName, Topic
from retort.commands.train import RunCodeDir
from retort.environment import importing_libraries
from retort_core.errors import UserError, errors_prefixed
from retort_core.terminal import visible


def serve(
    words: Annotated[
        list[str],
        typer.Argument(
            help="The runs or exports to serve, and any settings to change in all of them. "
            "RUN:SYSTEM serves another of a run's systems, such as runs/chats:model.",
            metavar="RUN... [KEY=VALUE]...",
        ),
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port. 0 picks a free one.")] = 8000,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but the loopback address needs a token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(envvar="RETORT_SERVE_TOKEN", help="A secret that clients must send as their API key."),
    ] = None,
    system: SystemName = None,
    task: TaskName = None,
    topic: Topic = None,
    act: Act = None,
    emotion: Emotion = None,
    persona: Persona = None,
    config_dir: RunCodeDir = None,
) -> None:
    """Serve trained runs over HTTP, with OpenAI's chat protocol.

    Example: retort serve runs/chats runs/chats:model --port 8000 decode=sample
    """
    from retort.serving.app import address_of, create_app, listen, run_server

    # A sweep's folders have = in their names.
    runs = [word for word in words if "=" not in word or _names_folder(word)]
    settings = [word for word in words if word not in runs]
    if not runs:
        raise UserError("Name at least one run folder.")
    token = token or None
    # Open the socket first, so that a port in use is reported before the models take time to load.
    with listen(host, port, token) as listener:
        with importing_libraries():
            from retort.serving.engine import Engine
            from retort.serving.models import ServedModel, name_models
            from retort.serving.protocol import openai_router
            from retort.trained import TrainedRun

        defaults = {"task": task, "topic": topic, "act": act, "emotion": emotion, "persona": persona}
        models = []
        for name, (run, run_system) in name_models(runs).items():
            with errors_prefixed(f"Cannot serve {name}: "):
                trained = TrainedRun(run, *settings, system=run_system or system, config_dir=config_dir)
                models.append(ServedModel(name, trained, defaults))
        engine = Engine(models)
        app = create_app([openai_router(engine)], token)
        typer.echo(visible(f"Serving {', '.join(engine.models)} at {address_of(listener)}"))
        run_server(app, listener)


def _names_folder(word: str) -> bool:
    """Return whether an argument is a folder, with or without :SYSTEM after it."""
    return any(path and Path(path).expanduser().is_dir() for path in (word, word.rpartition(":")[0]))
