"""`retort agreement`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from retort.commands.train import ConfigDir, Settings
from retort_core.errors import UserError


def agreement(
    file: Annotated[
        Path,
        typer.Argument(
            help="A file with a context, a reply and a rating in each record, "
            "or a folder of filled-in sheets from retort ratings export."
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
    """Measure how well each metric correlates with human ratings of replies.

    Example: retort agreement rated.jsonl metrics=coherence metrics.coherence.judge=judges/dailydialog
    """
    from datamodules.settings import Task
    from evaluation.ratings import agreement as rating_agreement
    from evaluation.ratings.scoring import sheets_in
    from evaluation.ratings.sheets import Key
    from retort.config.composition import compose_config
    from retort.config.overrides import parse_overrides, require_keys
    from retort.config.targets import make_metrics
    from retort.reports.formats import TerminalTable
    from retort.reports.layout import agreement_grid
    from retort.reports.rated_replies import rated_records, rated_sheets

    overrides, file = parse_overrides(settings or []), file.expanduser()
    require_keys(overrides, ["metrics"], "agreement")
    field_names = {
        "context": context,
        "reply": reply,
        "rating": rating,
        "reference": reference,
        "set": set_field,
    }
    if file.is_dir():
        if option := next((name for name, field in field_names.items() if field), None):
            raise UserError(f"--{option} names a field in a file of records, but {file} is a folder.")
        sets = rated_sheets(Key.in_folder(file), sheets_in(file))
    else:
        sets = rated_records(file, task and str(Task.parse(task)), field_names)
    values = compose_config(overrides, config_dir)
    if values["metrics"]:
        from retort.messages import quiet_libraries

        quiet_libraries()
    metrics = make_metrics(values)
    rows = [row for rated in sets.values() for row in rating_agreement.predictions(rated)]
    for metric in metrics.values():
        metric.prepare(rows)
    by_set = {name: rating_agreement.agreement(rated, metrics) for name, rated in sets.items()}
    for name in values["metrics"]:
        if not any(name in correlations for correlations in by_set.values()):
            tasks = ", ".join(dict.fromkeys(row.task for row in rows))
            raise UserError(
                f"{name} scores none of these {tasks} replies. The metric may need references or another "
                "language (--task), or it may score only a whole corpus."
            )
    if as_json:
        results = {
            name: {key: correlation._asdict() for key, correlation in correlations.items()}
            for name, correlations in by_set.items()
        }
        typer.echo(json.dumps(results, indent=2))
        return
    console, titles = Console(), {name: metric.title for name, metric in metrics.items()}
    for name, correlations in by_set.items():
        console.print(TerminalTable(agreement_grid(name, len(sets[name]), correlations, titles)))
        console.print()
