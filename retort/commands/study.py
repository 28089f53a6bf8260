"""`retort study`."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from retort.commands.train import ConfigDir, Settings
from retort.environment import importing_libraries
from retort_core.errors import INTERRUPTED, UserError

if TYPE_CHECKING:
    from retort.reports.layout import Grid

log = logging.getLogger(__name__)


def study(
    file: Annotated[str, typer.Argument(help="A study's YAML file, or the name of a built-in study.")],
    settings: Settings = None,
    out: Annotated[Path | None, typer.Option(help="The study's folder. Default: runs/NAME.")] = None,
    plan: Annotated[
        bool,
        typer.Option(
            "--plan", help="Show the remaining runs with estimates of time and disk space, and exit."
        ),
    ] = False,
    report: Annotated[
        bool, typer.Option("--report", help="Write the report from the finished runs, and run nothing.")
    ] = False,
    row: Annotated[list[str] | None, typer.Option(help="Run only this row. Can be repeated.")] = None,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="The number of jobs to run at once. Default: 1, or all on SLURM."),
    ] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit the jobs to SLURM.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan or the verdicts as JSON.")] = False,
    config_dir: ConfigDir = None,
) -> None:
    """Run a study: train each row with each seed, test the claims, and write one report.

    A row is a named set of settings. If a row has a hyperparameter search, only the candidate that is
    best on validation data is tested.
    Finished runs are reused, so the same command resumes a study.

    Example: retort study hdld_dailydialog_small --out runs/hdld --jobs 2
    """
    from retort.config.overrides import parse_overrides

    if plan and report:
        raise UserError("Give either --plan or --report.")
    with importing_libraries():
        from retort.launch.locking import locked
        from retort.messages import quiet_libraries
        from retort.run.folder import RunFolder
        from retort.studies.plan import plan_grid, plan_notes
        from retort.studies.runner import StudyRunner

    quiet_libraries()
    out = (out or Path("runs", Path(file).stem)).expanduser().absolute()
    runner = StudyRunner(file, parse_overrides(settings or []), out, config_dir, row or [])
    if plan:
        content = runner.plan()
        _show(content if as_json else None, [plan_grid(runner.study.name, content)], plan_notes(content))
        return
    if not report:
        runner.check(slurm)
    elif not out.is_dir():
        raise UserError(f"{out} is not a folder, so there is nothing to report.")
    with locked(RunFolder(out)):
        if not (report or runner.run(jobs, slurm)):
            log.info("Stopped. To continue, run the same command again.")
            raise typer.Exit(INTERRUPTED)
        written = runner.report()
    if written:
        grids = [*written.search_winners, *written.headline, *written.claims]
        _show(written.summary() if as_json else None, grids, written.notes)
        log.info("Report: %s", out / "report.html")
    elif report:
        raise UserError(f"{out} has no finished run of this study with these settings.")
    if not report and (failures := runner.failures()):
        for failure in failures:
            log.error("%s", failure)
        raise typer.Exit(1)


def _show(json_content: object, grids: list["Grid"], notes: list[str]) -> None:
    from retort.reports.display import plain
    from retort.reports.formats import TerminalTable

    if json_content is not None:
        typer.echo(json.dumps(json_content, indent=2))
        return
    console = Console()
    for grid in grids:
        console.print(TerminalTable(grid))
        console.print(plain(grid.legend, "dim"), end="\n\n")
    for note in notes:
        console.print(plain(note, "dim"))
