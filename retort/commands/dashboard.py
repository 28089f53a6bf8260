"""`retort dashboard`."""

from typing import Annotated

import typer

from retort_core.errors import UserError, require


def dashboard(
    project: Annotated[str, typer.Argument(help="The W&B project.", metavar="ENTITY/PROJECT")],
    tasks: Annotated[str, typer.Option(help="The tasks to show, such as en-en,zh-en.")] = "en-en",
) -> None:
    """Add a dashboard of training curves, scores and replies to a W&B project.

    Example: retort dashboard my-team/retort --tasks en-en,zh-en
    """
    import wandb

    from datamodules.settings import Task
    from retort.tracking.dashboard import workspace

    names = project.split("/")
    require(len(names) == 2 and all(names), "The project", project, "ENTITY/PROJECT")
    view = workspace(names[0], names[1], [str(Task.parse(name)) for name in tasks.split(",")])
    if not wandb.login(verify=False, prompt=False):
        raise UserError("A dashboard is stored by W&B, so run `wandb login` first.")
    try:
        view.save()
    except wandb.Error as error:
        raise UserError(f"W&B did not save a view in {project}: {error}") from error
    typer.echo(view.url)
