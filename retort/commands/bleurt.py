"""`retort bleurt`: add BLEURT to a finished run."""

from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from retort_core.errors import UserError, require
from retort_core.files import write_json

DEFAULT_MODEL = "Elron/bleurt-base-512"


def bleurt(
    run: Annotated[Path, typer.Argument(help="A finished run folder.")],
    model: Annotated[
        str, typer.Option(help="Hub id or folder of a sequence-regression model.")
    ] = DEFAULT_MODEL,
    lang: Annotated[
        list[str] | None,
        typer.Option(help="A response language that the model knows; repeat for more. Default: en."),
    ] = None,
    batch_size: Annotated[int, typer.Option(help="Pairs per forward pass.")] = 32,
) -> None:
    """Score a run's saved predictions with BLEURT, and add the result to its metrics.json and report."""
    from evaluation.subsets import split_predictions
    from retort.reports.formats import terminal_table
    from retort.reports.layout import metric_grid
    from retort.reports.results import RunResults

    require(batch_size > 0, "--batch-size", batch_size, "1 or more")
    if model.startswith(("~", ".")) or Path(model).is_absolute():
        require(Path(model).expanduser().is_dir(), "--model", model, "a Hub id or a folder that exists")
        model = str(Path(model).expanduser().resolve())
    results = RunResults.open(run)
    languages = [code.strip().lower() for code in lang or ["en"]]
    chosen = {
        system: [row for row in results.predictions(system) if row.language in languages]
        for system in results.systems
    }
    pairs = list(dict.fromkeys((row.reference, row.prediction) for rows in chosen.values() for row in rows))
    if not pairs:
        raise UserError(
            f"{run} has no replies in {', '.join(languages)}; its tasks are {', '.join(results.tasks)}. "
            "For another language, give --lang and a --model that knows it."
        )

    from evaluation.bleurt import Bleurt
    from retort.reports.html import write_run_report

    scorer = Bleurt(model)
    progress = Console(stderr=True)
    scored = scorer.scores(pairs, batch_size)
    by_pair = dict(track(scored, "BLEURT", len(pairs), console=progress, transient=True))

    for system, rows in chosen.items():
        if results.metrics.get("bleurt_model") != model:
            # Two models' scores must not stand under one name.
            for task in results.tasks:
                for scores in results.scores(system, task).values():
                    scores.pop("bleurt", None)
        for task, subsets in split_predictions(rows).items():
            for subset, members in subsets.items():
                mean = fmean(by_pair[row.reference, row.prediction] for row in members)
                results.scores(system, task)[subset]["bleurt"] = mean
    write_json(results.folder.metrics, results.metrics | {"bleurt_model": model})
    write_run_report(results.folder)
    Console().print(terminal_table(metric_grid(results, "bleurt")))
