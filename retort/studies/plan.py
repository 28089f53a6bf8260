"""The output of `--plan`: the finished and remaining runs, with estimates of time and disk space."""

from collections.abc import Mapping, Sequence

from retort.config.values import Values
from retort.reports.display import bytes_text, duration_text
from retort.reports.layout import Grid, Line
from retort.studies.estimates import CostEstimate
from retort.studies.runs import StudyRun, needs_fit

_LEGEND = (
    "Times are estimates for running one job at a time. They assume that each training starts from step 0 "
    "and runs to the trainer's limits, so resuming or early stopping takes less time."
)


def plan_summary(
    runs: Sequence[StudyRun],
    groups: Sequence[Sequence[StudyRun]],
    estimates: Mapping[StudyRun, CostEstimate | str],
) -> Values:
    """Summarise the work that a study has left, in total and for each row (a named choice of settings).

    Args:
        runs: All of the study's runs, finished or not.
        groups: The runs, grouped so that each group shares one trained model.
        estimates: The estimated cost of each unfinished run, or a string that says why it has no estimate.

    Returns:
        The counts `done` (finished runs), `runs` (runs left) and `fits` (trainings left), and the remaining
        costs `seconds` and `bytes`. Both costs are None if any unfinished run has no estimate. `rows` holds
        the same figures for each row.
    """
    trains = {group[0] for group in groups if needs_fit(group)}

    def summed(chosen: Sequence[StudyRun]) -> Values:
        left = [estimates[run] for run in chosen if run in estimates]
        known = [estimate for estimate in left if isinstance(estimate, CostEstimate)]
        return {
            "done": len(chosen) - len(left),
            "runs": len(left),  # the runs left, not all runs
            "fits": len(trains.intersection(chosen)),
            "seconds": round(sum(estimate.seconds for estimate in known)) if known == left else None,
            "bytes": round(sum(estimate.bytes for estimate in known)) if known == left else None,
        }

    rows = {}
    for name in dict.fromkeys(run.row.name for run in runs):
        row_runs = [run for run in runs if run.row.name == name]
        row_estimates = filter(None, map(estimates.get, row_runs))
        bases = (estimate if isinstance(estimate, str) else estimate.basis for estimate in row_estimates)
        changed = {key for run in row_runs if run in estimates for key in run.changes()}
        rows[name] = summed(row_runs) | {"basis": list(dict.fromkeys(bases)), "changed": sorted(changed)}
    return summed(runs) | {"rows": rows}


def plan_grid(name: str, content: Values) -> Grid:
    def cells(figures: Values) -> list[str]:
        costs = (
            ["unknown"] * 2
            if figures["seconds"] is None
            else [duration_text(figures["seconds"]), bytes_text(figures["bytes"])]
        )
        return [*(str(figures[key]) for key in ("done", "runs", "fits")), *costs]

    lines = [Line([row, *cells(figures)]) for row, figures in content["rows"].items()]
    lines.append(Line(["Total", *cells(content)], starts_block=True))
    return Grid(
        name, ["Row", "Runs done", "Runs left", "Trainings left", "Time", "Disk"], lines, legend=_LEGEND
    )


def plan_notes(content: Values) -> list[str]:
    by_note: dict[str, list[str]] = {}
    for row, figures in content["rows"].items():
        notes = list(figures["basis"])
        if figures["changed"]:
            notes.append(f"will run again because of changes in {', '.join(figures['changed'])}")
        for note in notes:
            by_note.setdefault(note, []).append(row)
    return [f"{', '.join(rows)}: {note}." for note, rows in by_note.items()]
