"""What `--plan` shows: what is done, what is left, and what that should take."""

from collections.abc import Mapping, Sequence

from retort.config.values import Values
from retort.reports.layout import Grid, Line
from retort.studies.costs import bytes_text, duration_text
from retort.studies.estimates import Estimate
from retort.studies.runs import StudyRun, needs_fit

_LEGEND = (
    "Times add up over the jobs, as if none ran side by side. Each fit is counted from its start to the "
    "trainer's limits, so a resume or an early stop takes less."
)


def outlook(
    runs: Sequence[StudyRun],
    families: Sequence[Sequence[StudyRun]],
    estimates: Mapping[StudyRun, Estimate | str],
) -> Values:
    """`runs` and `fits` are those still to do. A time or a size is None if any part of it is not known."""
    trains = {family[0] for family in families if needs_fit(family)}

    def summed(some: Sequence[StudyRun]) -> Values:
        left = [estimates[run] for run in some if run in estimates]
        known = [one for one in left if isinstance(one, Estimate)]
        return {
            "done": len(some) - len(left),
            "runs": len(left),
            "fits": len(trains.intersection(some)),
            "seconds": round(sum(one.seconds for one in known)) if known == left else None,
            "bytes": round(sum(one.bytes for one in known)) if known == left else None,
        }

    rows = {}
    for name in dict.fromkeys(run.row.name for run in runs):
        of_row = [run for run in runs if run.row.name == name]
        bases = (one if isinstance(one, str) else one.basis for run in of_row if (one := estimates.get(run)))
        changed = {key for run in of_row if run in estimates for key in run.changes()}
        rows[name] = summed(of_row) | {"basis": list(dict.fromkeys(bases)), "changed": sorted(changed)}
    return summed(runs) | {"rows": rows}


def outlook_grid(name: str, content: Values) -> Grid:
    def cells(figures: Values) -> list[str]:
        costs = (
            ["not known"] * 2
            if figures["seconds"] is None
            else [duration_text(figures["seconds"]), bytes_text(figures["bytes"])]
        )
        return [*(str(figures[key]) for key in ("done", "runs", "fits")), *costs]

    lines = [Line([row, *cells(figures)]) for row, figures in content["rows"].items()]
    lines.append(Line(["In all", *cells(content)], starts_block=True))
    return Grid(name, ["Row", "Done", "Runs left", "Fits left", "Time", "Disk"], lines, legend=_LEGEND)


def outlook_notes(content: Values) -> list[str]:
    by_note: dict[str, list[str]] = {}
    for row, figures in content["rows"].items():
        changed = [f"it has changed in {', '.join(figures['changed'])}, and runs again"] * bool(
            figures["changed"]
        )
        for note in (*figures["basis"], *changed):
            by_note.setdefault(note, []).append(row)
    return [f"{', '.join(rows)}: {note}." for note, rows in by_note.items()]
