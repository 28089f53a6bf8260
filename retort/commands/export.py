"""`retort export`."""

from pathlib import Path
from typing import Annotated

import typer

from retort.commands.generate import Run
from retort.environment import importing_libraries


def export(
    run: Run,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    knn: Annotated[
        bool, typer.Option("--knn", help="Include the kNN datastore, which contains training text.")
    ] = False,
) -> None:
    """Export a run's model as a folder that Hugging Face transformers can load.

    An export made with --knn also works in the commands chat, generate and serve, which reply with its
    datastore. Give them its folder or its Hub id.

    Example: retort export runs/chats my-model
    """
    with importing_libraries():
        from retort.commands.export_datastore import TRAINING_TEXT_NOTICE
        from retort.commands.exporting import export_run
        from retort.messages import quiet_libraries

    quiet_libraries()
    differences = export_run(run, folder.expanduser(), knn)
    typer.echo(
        f"Exported. {folder / 'README.md'} shows how to use the model. It differs from the run as follows:"
    )
    for sentence in differences:
        typer.echo(f"- {sentence}")
    if knn:
        typer.echo(TRAINING_TEXT_NOTICE)
