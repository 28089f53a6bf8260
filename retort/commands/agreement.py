"""`retort agreement`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from retort.commands.train import ConfigDir, Settings


def agreement(
    file: Annotated[
        Path,
        typer.Argument(
            help="A file with a rating in each record, and either a context and a reply or a conversation's "
            "messages. Or a folder from retort ratings export or retort serve --rate."
        ),
    ],
    settings: Settings = None,
    task: Annotated[
        str | None,
        typer.Option(
            help="The records' task, such as de-de. Default: guessed from the replies' writing system."
        ),
    ] = None,
    context: Annotated[str | None, typer.Option(help="The field that holds the context.")] = None,
    reply: Annotated[str | None, typer.Option(help="The field that holds the reply.")] = None,
    messages: Annotated[str | None, typer.Option(help="The field that holds a whole conversation.")] = None,
    system: Annotated[
        str | None, typer.Option(help="The field that names the system that held the conversation.")
    ] = None,
    rating: Annotated[
        str | None, typer.Option(help="The field that holds the rating or a list of ratings.")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(help="The field that holds the reference or a list of references.")
    ] = None,
    set_field: Annotated[
        str | None, typer.Option("--set", help="The field to group records by. Each group gets a table.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    config_dir: ConfigDir = None,
) -> None:
    """Measure how well each metric correlates with human ratings of replies or of whole conversations.

    Example: retort agreement rated.jsonl metrics=coherence metrics.coherence.judge=judges/dailydialog
    """
    from datamodules.settings import Task
    from retort.config.composition import compose_config
    from retort.config.overrides import parse_overrides, require_keys
    from retort.config.targets import make_metrics
    from retort.reports.agreement import read_human_ratings
    from retort.reports.formats import TerminalTable

    overrides = parse_overrides(settings or [])
    require_keys(overrides, ["metrics"], "agreement")
    field_options = {
        "context": context,
        "reply": reply,
        "messages": messages,
        "system": system,
        "rating": rating,
        "reference": reference,
        "set": set_field,
    }
    named = {name: field for name, field in field_options.items() if field}
    ratings = read_human_ratings(file.expanduser(), task and str(Task.parse(task)), named)
    values = compose_config(overrides, config_dir)
    if values["metrics"]:
        from retort.messages import quiet_libraries

        quiet_libraries()
    reports = ratings.agreement(make_metrics(values), requested=values["metrics"])
    if as_json:
        typer.echo(json.dumps({report.name: report.as_json() for report in reports}, indent=2))
        return
    console = Console()
    for report in reports:
        for grid in report.grids():
            console.print(TerminalTable(grid))
            console.print()
