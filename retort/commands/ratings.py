"""`retort ratings`: writing blind rating sheets, and scoring human ratings.

Ratings come from filled-in sheets, or from a live rating, in which raters chat through `retort serve --rate`.
"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from rich.console import Console

from evaluation.ratings.criteria import CRITERIA, DIALOGUE_LEVEL
from evaluation.ratings.sheets import CONVERSATIONS, KEY_FILE, SHEETS_FOLDER, Key, write_sheets
from retort_core.errors import UserError, require, require_choice

if TYPE_CHECKING:
    from evaluation.ratings.live_folder import LiveFolder
    from retort.reports.layout import Grid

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
            help=f"Run folders. --criteria {DIALOGUE_LEVEL} rates their whole conversations. In place of "
            "runs, it also takes a folder of transcripts per system, or the folder of retort serve --rate.",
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
            help="A system to rate. Can be repeated. Default: the trained systems and, for single replies, "
            "the reference."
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
    from retort.reports.rating_candidates import sample_chats, sample_replies, sample_run_conversations
    from retort.reports.runs import open_results
    from retort.run.folder import RunFolder

    require_choice("--criteria", criteria, CRITERIA)
    require_choice("--subset", subset, SUBSETS)
    require(samples > 0, "--samples", samples, "1 or more")
    require(raters > 0, "--raters", raters, "1 or more")
    if criteria != DIALOGUE_LEVEL:
        candidates = sample_replies(open_results(runs), system or [], task or [], subset, samples, seed)
    elif all(RunFolder(path.expanduser()).record.is_file() for path in runs):
        candidates = sample_run_conversations(open_results(runs), system or [], task or [], samples, seed)
    else:
        candidates = sample_chats([path.expanduser() for path in runs], samples, seed)
        if task:
            require(len(task) == 1, "--task", ", ".join(task), "the one task of all the conversations")
            title = f"{CONVERSATIONS} {Task.parse(task[0])}"
            candidates = [replace(candidate, task=title) for candidate in candidates]
    rows = write_sheets(out.expanduser(), candidates, criteria, raters, seed)
    typer.echo(f"Wrote a sheet of {rows:,} rows for each rater, and instructions, to {out / SHEETS_FOLDER}.")
    typer.echo(
        f"Do not give {out / KEY_FILE} to the raters. "
        "When the sheets are filled in, run `retort ratings score`."
    )


@app.command()
def score(
    folder: Annotated[
        Path,
        typer.Argument(
            help="A folder that retort ratings export or retort serve --rate wrote, or a key file."
        ),
    ] = Path("ratings"),
    sheets: Annotated[
        list[Path] | None,
        typer.Argument(help="One filled-in sheet per rater. Default: the sheets in the folder."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Score filled-in sheets or a live rating: mean ratings or win rates, with confidence intervals.

    Example: retort ratings score ratings
    """
    from evaluation.ratings.live_folder import LiveFolder
    from retort.reports.display import plain
    from retort.reports.formats import TerminalTable

    live = LiveFolder(folder.expanduser())
    if not live.setup_file.is_file():
        results, grids, notes = _score_sheets(folder.expanduser(), sheets or [])
    elif sheets:
        raise UserError(f"{folder} holds a live rating, which has no sheets. Give only the folder.")
    else:
        results, grids, notes = _score_live(live)
    if as_json:
        typer.echo(json.dumps(results, indent=2))
        return
    console = Console()
    for grid in grids:
        console.print(TerminalTable(grid))
        if grid.legend:
            console.print(plain(grid.legend))
        console.print()
    for note in notes:
        console.print(plain(note, "yellow"))


class _Scored(NamedTuple):
    results: dict[str, Any]  # what --json prints
    grids: list["Grid"]
    notes: list[str]


def _score_sheets(folder: Path, sheets: list[Path]) -> _Scored:
    from evaluation.ratings.scoring import score_sheets, sheets_in
    from retort.reports.rating_tables import rating_grids

    key = Key.in_folder(folder)
    # Drop duplicates: a sheet that is given twice would count as two raters who always agree.
    chosen = {path.expanduser().resolve(): path.expanduser() for path in sheets or sheets_in(key.path.parent)}
    results = score_sheets(key, list(chosen.values()))
    notes = [f"{sheet} lacks {count:,} of its ratings." for sheet, count in results.unrated.items() if count]
    if not results.kappa:
        notes.insert(0, "There is no kappa: it needs at least two raters and two different grades.")
    return _Scored(asdict(results), rating_grids(results, key.criteria), notes)


def _score_live(folder: "LiveFolder") -> _Scored:
    from evaluation.ratings.live_scoring import PickResults, score_live
    from retort.reports.rating_tables import rating_grids, win_rate_grids

    results = score_live(folder)
    if isinstance(results, PickResults):
        return _Scored(asdict(results), win_rate_grids(results), [])
    counts = ", ".join(f"{count:,} with {system}" for system, count in results.unfinished.items())
    notes = [f"Conversations that were begun but not graded: {counts}."] if counts else []
    return _Scored(asdict(results), rating_grids(results, folder.read_setup().criterion_names), notes)
