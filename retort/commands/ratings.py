"""`retort ratings`: writing blind rating sheets, and scoring them."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from evaluation.ratings.criteria import CRITERIA, DIALOGUE_LEVEL
from evaluation.ratings.sheets import CONVERSATIONS, KEY_FILE, SHEETS_FOLDER, Key, write_sheets
from retort_core.errors import require, require_choice

app = typer.Typer(
    help="Run a human evaluation: write blind rating sheets, and then score them.\n\n"
    "Example: retort ratings export runs/hdld --out ratings",
    no_args_is_help=True,
)


@app.command()
def export(
    runs: Annotated[
        list[Path],
        typer.Argument(
            help=f"Run folders. With --criteria {DIALOGUE_LEVEL}, give a folder of chat transcripts "
            "for each system.",
            metavar="RUN...",
        ),
    ],
    out: Annotated[Path, typer.Option(help="A new folder for the sheets and their key.")] = Path("ratings"),
    criteria: Annotated[
        str, typer.Option(help=f"The rating criteria: {', '.join(CRITERIA)}.")
    ] = "xdailydialog",
    samples: Annotated[
        int, typer.Option(help="The number of examples per task, or of conversations per system.")
    ] = 100,
    raters: Annotated[
        int, typer.Option(help="The number of raters. Each gets a sheet in a different order.")
    ] = 4,
    system: Annotated[
        list[str] | None,
        typer.Option(
            help="A system to rate. Can be repeated. Default: the trained systems and the reference."
        ),
    ] = None,
    task: Annotated[
        list[str] | None, typer.Option(help="A task to sample from. Can be repeated. Default: every task.")
    ] = None,
    subset: Annotated[
        str, typer.Option(help="The test examples to sample from: clean, novel, leaked or all.")
    ] = "clean",
    seed: Annotated[int, typer.Option(help="The random seed for sampling and shuffling.")] = 0,
) -> None:
    """Write a shuffled rating sheet for each rater, with the systems' names hidden.

    A separate key file records which system gave each reply.

    Example: retort ratings export runs/transformer runs/hdld --out ratings --samples 50
    """
    from datamodules.settings import Task
    from evaluation.scores.subsets import SUBSETS
    from retort.reports.rating_candidates import sample_conversations, sample_replies
    from retort.reports.runs import open_results

    require_choice("--criteria", criteria, CRITERIA)
    require_choice("--subset", subset, SUBSETS)
    require(samples > 0, "--samples", samples, "1 or more")
    require(raters > 0, "--raters", raters, "1 or more")
    if criteria == DIALOGUE_LEVEL:
        candidates = sample_conversations([path.expanduser() for path in runs], samples, seed)
        if task:
            require(len(task) == 1, "--task", ", ".join(task), "the one task of all the conversations")
            title = f"{CONVERSATIONS} {Task.parse(task[0])}"
            candidates = [replace(candidate, task=title) for candidate in candidates]
    else:
        candidates = sample_replies(open_results(runs), system or [], task or [], subset, samples, seed)
    rows = write_sheets(out.expanduser(), candidates, criteria, raters, seed)
    typer.echo(f"Wrote a sheet of {rows:,} rows for each rater, and instructions, to {out / SHEETS_FOLDER}.")
    typer.echo(
        f"Do not give {out / KEY_FILE} to the raters. "
        "When the sheets are filled in, run `retort ratings score`."
    )


@app.command()
def score(
    folder: Annotated[
        Path, typer.Argument(help="The folder that retort ratings export wrote, or its key file.")
    ] = Path("ratings"),
    sheets: Annotated[
        list[Path] | None,
        typer.Argument(help="One filled-in sheet per rater. Default: the sheets in the folder."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Score filled-in sheets: mean ratings, gaps between systems, and inter-rater agreement.

    Example: retort ratings score ratings
    """
    from evaluation.ratings.scoring import score_sheets, sheets_in
    from retort.reports.display import plain
    from retort.reports.formats import TerminalTable
    from retort.reports.rating_tables import rating_grids

    key = Key.in_folder(folder.expanduser())
    # A sheet that is named twice would agree with itself.
    chosen = {path.expanduser().resolve(): path.expanduser() for path in sheets or sheets_in(key.path.parent)}
    results = score_sheets(key, list(chosen.values()))
    if as_json:
        typer.echo(json.dumps(asdict(results), indent=2))
        return
    console = Console()
    for grid in rating_grids(results, key.criteria):
        console.print(TerminalTable(grid))
        if grid.legend:
            console.print(plain(grid.legend))
        console.print()
    if not results.kappa:
        console.print("There is no kappa: it needs at least two raters and two different grades.")
    for sheet, blanks in results.unrated.items():
        if blanks:
            console.print(plain(f"{sheet} lacks {blanks:,} of its ratings.", "yellow"))
