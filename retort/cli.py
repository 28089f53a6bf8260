"""The `retort` command."""

import logging
import sys

import typer

from retort.commands import ratings
from retort.commands.add import add
from retort.commands.agreement import agreement
from retort.commands.audit import audit
from retort.commands.chat import chat
from retort.commands.compare import compare
from retort.commands.dashboard import dashboard
from retort.commands.eval import evaluate
from retort.commands.export import export
from retort.commands.generate import generate
from retort.commands.judge import judge
from retort.commands.measure import measure
from retort.commands.outside import examples, import_
from retort.commands.pairs import pairs
from retort.commands.score import score
from retort.commands.serve import serve
from retort.commands.study import study
from retort.commands.train import train
from retort.environment import set_library_defaults
from retort.messages import show_messages
from retort_core.errors import USER_ERROR, UserError

_OUT_OF_MEMORY = (
    "The device ran out of memory. Lower decode.batch_size or this command's batch size, "
    "or set CUDA_VISIBLE_DEVICES='' to hide the GPU."
)

app = typer.Typer(
    help="Train, test and compare models for open-domain dialogue generation.\n\n"
    "Example: retort train data=dailydialog model=hdld run_dir=runs/hdld",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(train)
app.command("eval")(evaluate)
app.command("import")(import_)
for command in (
    study,
    examples,
    audit,
    score,
    compare,
    measure,
    judge,
    agreement,
    generate,
    pairs,
    chat,
    serve,
    add,
    export,
    dashboard,
):
    app.command()(command)
app.add_typer(ratings.app, name="ratings")


def main(arguments: list[str] | None = None) -> None:
    set_library_defaults()
    show_messages()
    try:
        app(arguments, prog_name="retort")
    except UserError as error:
        logging.getLogger(__name__).error("%s", error)
        sys.exit(USER_ERROR)
    except RuntimeError as error:
        # torch's error is matched by name, because most commands never import torch.
        if type(error).__name__ != "OutOfMemoryError":
            raise
        logging.getLogger(__name__).error("%s", _OUT_OF_MEMORY)
        sys.exit(USER_ERROR)
