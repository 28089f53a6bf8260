"""The output of `--plan`: the finished and remaining runs, with estimates of time and disk space."""

from collections.abc import Collection, Mapping, Sequence

from retort.config.values import Values
from retort.reports.display import bytes_text, duration_text
from retort.reports.layout import Grid, Line
from retort.studies.estimates import CostEstimate
from retort.studies.runs import StudyRun
from retort.studies.search import Search
from retort.studies.search_report import search_summary

_LEGEND = (
    "Runs with the same training settings share one training, even across rows. "
    "Times are estimates for running one job at a time. They assume that each training starts from step 0 "
    "and runs to the trainer's limits, so resuming or early stopping takes less time."
)


def plan_summary(
    runs: Sequence[StudyRun],
    to_train: Collection[StudyRun],
    estimates: Mapping[StudyRun, CostEstimate | str],
    searches: Sequence[Search],
) -> Values:
    """Summarise the work that a study has left, in total and for each row (a named choice of settings).

    Args:
        runs: All of the study's runs, finished or not, including those of its searches.
        to_train: The unfinished runs that will train a model. The others reuse one, or need none.
        estimates: The estimated cost of each unfinished run, or a string that says why it has no estimate.
        searches: The rows' hyperparameter searches.

    Returns:
        The counts `done` (finished runs), `runs` (runs left) and `fits` (trainings left), and the remaining
        costs `seconds` and `bytes`. Both costs are None if any unfinished run has no estimate. `rows` holds
        the same figures for each row. A row also has `basis` (sentences that explain its estimates),
        `changed` (the inputs that differ from those of its stored results) and the state of its `searches`.
    """

    def summed(chosen: Sequence[StudyRun]) -> Values:
        left = [estimates[run] for run in chosen if run in estimates]
        known = [estimate for estimate in left if isinstance(estimate, CostEstimate)]
        return {
            "done": len(chosen) - len(left),
            "runs": len(left),  # the runs left, not all runs
            "fits": sum(run in to_train for run in chosen),
            "seconds": round(sum(estimate.seconds for estimate in known)) if known == left else None,
            "bytes": round(sum(estimate.bytes for estimate in known)) if known == left else None,
        }

    by_row: dict[str, list[StudyRun]] = {run.row.name: [] for run in runs if not run.is_candidate}
    for run in runs:
        by_row.setdefault(run.row.name, []).append(run)
    rows = {}
    for name, row_runs in by_row.items():
        row_estimates = filter(None, map(estimates.get, row_runs))
        bases = (estimate if isinstance(estimate, str) else estimate.basis for estimate in row_estimates)
        changed = {key for run in row_runs if run in estimates for key in run.changes()}
        rows[name] = summed(row_runs) | {"basis": list(dict.fromkeys(bases)), "changed": sorted(changed)}
        rows[name]["searches"] = [search_summary(search) for search in searches if search.row.name == name]
    return summed(runs) | {"rows": rows}


def plan_grid(name: str, summary: Values) -> Grid:
    def cells(figures: Values) -> list[str]:
        costs = (
            ["unknown"] * 2
            if figures["seconds"] is None
            else [duration_text(figures["seconds"]), bytes_text(figures["bytes"])]
        )
        return [*(str(figures[key]) for key in ("done", "runs", "fits")), *costs]

    lines = [Line([row, *cells(figures)]) for row, figures in summary["rows"].items()]
    lines.append(Line(["Total", *cells(summary)], starts_block=True))
    return Grid(
        name, ["Row", "Runs done", "Runs left", "Trainings left", "Time", "Disk"], lines, legend=_LEGEND
    )


def plan_notes(summary: Values) -> list[str]:
    """Return the notes under the plan's table, each in the form `ROWS: NOTE`."""
    by_note: dict[str, list[str]] = {}
    for row, figures in summary["rows"].items():
        notes = list(figures["basis"])
        if figures["changed"]:
            notes.append(
                f"Finished runs will be repeated, because of changes in {', '.join(figures['changed'])}."
            )
        notes += map(_search_note, figures["searches"])
        for note in notes:
            by_note.setdefault(note, []).append(row)
    return [f"{', '.join(rows)}: {note}" for note, rows in by_note.items()]


def _search_note(search: Values) -> str:
    name = f"The search on {search['variant']}" if search["variant"] else "The search"
    if search["problem"]:
        return f"{name} cannot choose a winner. {search['problem']}"
    if search["winner"]:
        return f"{name} chose {' '.join(map('='.join, search['winner'].items()))}."
    left = sum(candidate["status"] == "unfinished" for candidate in search["candidates"])
    return (
        f"{name} has {left} of its {len(search['candidates'])} candidates left. The table includes their "
        "runs, and assumes that the first candidate wins."
    )
