"""`retort serve`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from evaluation.ratings.criteria import CRITERIA, DIALOGUE_LEVEL, MAX_REPLIES
from retort.commands.generate import Act, Emotion, Persona, SystemName, TaskName, Topic
from retort.commands.train import RunCodeDir
from retort.environment import importing_libraries
from retort_core.errors import UserError, errors_prefixed, require_choice
from retort_core.terminal import visible

_MIN_REPLIES = 3  # a chat's coherence grade depends on how many thirds of its replies are incoherent


def serve(
    arguments: Annotated[
        list[str],
        typer.Argument(
            help="The runs or exports to serve, and any settings to change in all of them. "
            "RUN:SYSTEM serves another of a run's systems, such as runs/chats:model.",
            metavar="RUN... [KEY=VALUE]...",
        ),
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port. 0 picks a free one.")] = 8000,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any address other than loopback needs --token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(envvar="RETORT_SERVE_TOKEN", help="A secret that clients must send as their API key."),
    ] = None,
    rate: Annotated[
        Path | None,
        typer.Option(
            help="Collect blind ratings in this folder. Raters do not see which system replies, "
            "and the OpenAI API is off.",
            metavar="FOLDER",
        ),
    ] = None,
    pairwise: Annotated[
        bool, typer.Option("--pairwise", help="Raters pick the better of two replies, and give no grades.")
    ] = False,
    criteria: Annotated[
        str | None,
        typer.Option(help=f"What raters grade: {', '.join(CRITERIA)}. Default: {DIALOGUE_LEVEL}."),
    ] = None,
    min_replies: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_REPLIES,
            help=f"How many replies a chat needs before it can be graded. Default: {_MIN_REPLIES}.",
        ),
    ] = None,
    system: SystemName = None,
    task: TaskName = None,
    topic: Topic = None,
    act: Act = None,
    emotion: Emotion = None,
    persona: Persona = None,
    config_dir: RunCodeDir = None,
) -> None:
    """Serve trained runs over HTTP, with OpenAI's chat protocol and a chat page, or for blind rating.

    Example: retort serve runs/chats runs/chats:model --port 8000 decode=sample
    """
    from retort.serving.app import address_of, create_app, listen, run_server

    # An argument with = is a setting, unless it names a folder. A sweep's folders have = in their names.
    runs = [argument for argument in arguments if "=" not in argument or _names_folder(argument)]
    settings = [argument for argument in arguments if argument not in runs]
    if not runs:
        raise UserError("Name at least one run folder.")
    if rate is None and (pairwise or criteria or min_replies):
        raise UserError("--pairwise, --criteria and --min-replies need --rate FOLDER.")
    if pairwise and (criteria or min_replies):
        raise UserError("--criteria and --min-replies are for grades, which --pairwise does not collect.")
    if pairwise and len(runs) < 2:
        raise UserError("--pairwise needs two or more systems, as in `retort serve RUN:model RUN:knn`.")
    criteria = criteria or DIALOGUE_LEVEL
    require_choice("--criteria", criteria, CRITERIA)
    token = token or None
    # Open the socket first, so that a port in use is reported before the models take time to load.
    with listen(host, port, token) as listener, ExitStack() as stack:
        with importing_libraries():
            from retort.serving.engine import Engine
            from retort.serving.models import ServedModel, name_models
            from retort.serving.page import page_router
            from retort.serving.protocol import openai_router
            from retort.serving.rating import opened_collection, rating_router, rating_setup
            from retort.trained import TrainedRun

        defaults = {"task": task, "topic": topic, "act": act, "emotion": emotion, "persona": persona}
        models = []
        for name, (run, run_system) in name_models(runs).items():
            with errors_prefixed(f"Cannot serve {name}: "):
                trained = TrainedRun(run, *settings, system=run_system or system, config_dir=config_dir)
                models.append(ServedModel(name, trained, defaults))
        engine = Engine(models)
        if rate is None:
            api = openai_router(engine)
        else:
            setup = rating_setup(models, None if pairwise else criteria)
            opened = opened_collection(rate.expanduser(), setup, min_replies or _MIN_REPLIES)
            api = rating_router(engine, stack.enter_context(opened))
        app = create_app([api, page_router(rates=rate is not None)], token)
        typer.echo(visible(f"Serving {', '.join(engine.models)} at {address_of(listener)}"))
        run_server(app, listener)


def _names_folder(argument: str) -> bool:
    """Return whether an argument is a folder, with or without :SYSTEM after it."""
    return any(path and Path(path).expanduser().is_dir() for path in (argument, argument.rpartition(":")[0]))
