"""A study's one report, and the files beside it."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, fields, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

from evaluation.metric import Metric
from evaluation.scores.baselines import BASELINES
from evaluation.scores.subsets import SUBSETS
from evaluation.spreadsheets import csv_text
from retort.config.targets import make_metrics
from retort.config.values import Values
from retort.reports import formats
from retort.reports.compact import compact_grids
from retort.reports.display import subset_title
from retort.reports.dot_plot import dot_plots
from retort.reports.html import page_template
from retort.reports.layout import Grid, Line, explanation, measured_metrics
from retort.studies.claims import Verdict, verdict_grid, verdicts
from retort.studies.costs import bytes_text, duration_text
from retort.studies.exhibits import Exhibit, Exhibitor
from retort.studies.kept import Kept
from retort.studies.runs import StudyRun
from retort.studies.spec import Study
from retort.studies.tables import study_groups
from retort_core.files import write_text
from retort_core.names import file_name

_COST_LEGEND = (
    "Each is a mean over the row's runs. Training includes validation, and replying includes any index and "
    "tuning. Rows that share a model each count its time and its files."
)


class Report:
    def __init__(self, study: Study, runs: Sequence[StudyRun], kept: Mapping[StudyRun, Kept]) -> None:
        self.study, self.runs, self.kept = study, runs, kept
        self.groups = study_groups(study, kept, self._code)
        self.verdicts = verdicts(study.claims, self.groups, {run.row.name for run in runs if run not in kept})

    @cached_property
    def _code(self) -> dict[str, Metric]:
        """Of the metrics that are no mean."""
        code: dict[str, Metric] = {}
        for run, kept in self.kept.items():
            names = [
                name
                for name in run.values["metrics"]
                if name not in code and not kept.metrics[name]["is_mean"]
            ]
            code |= {name: one for name, one in make_metrics(run.values, names).items() if name in names}
        return code

    @property
    def claims(self) -> list[Grid]:
        return [verdict_grid(self.verdicts, self.groups)] if self.verdicts else []

    @property
    def headline(self) -> list[Grid]:
        """The table of the novel examples or, if some task has none, of all examples."""
        subset = "novel" if all("novel" in group.sizes for group in self.groups) else "all"
        return compact_grids(self.groups, [subset]) or compact_grids(self.groups, SUBSETS)[:1]

    @property
    def omissions(self) -> list[str]:
        """What the tables lack."""
        notes = [note for group in self.groups for note in group.notes]
        for row in self.study.rows:
            runs = [run for run in self.runs if run.row is row]
            if lacking := sum(run not in self.kept for run in runs):
                notes.append(f"{row.name} still lacks {lacking} of its {len(runs)} runs.")
        return list(dict.fromkeys(notes))

    @property
    def notes(self) -> list[str]:
        """The omissions, and the runs' own notes. One that all runs have stands once."""
        shared = set.intersection(*(set(kept.notes) for kept in self.kept.values()))
        own = (
            note if note in shared else f"{run.title}: {note}"
            for run, kept in self.kept.items()
            for note in kept.notes
        )
        return [*self.omissions, *dict.fromkeys(own)]

    @property
    def costs(self) -> Grid:
        lines = []
        for row in self.study.rows:
            if costs := [kept.cost for run, kept in self.kept.items() if run.row is row]:
                mean = {key: fmean(cost[key] for cost in costs) for key in costs[0]}
                per_epoch = f"{mean['training'] / 60 / mean['epochs']:.2f}" if mean["epochs"] else ""
                cells = [str(len(costs)), f"{mean['devices']:g}", duration_text(mean["training"]), per_epoch]
                lines.append(
                    Line([row.name, *cells, duration_text(mean["replying"]), bytes_text(mean["bytes"])])
                )
        header = ["Row", "Runs", "Devices", "Training", "Minutes per epoch", "Replying", "Disk"]
        return Grid("Cost of a run", header, lines, legend=_COST_LEGEND)

    def summary(self) -> Values:
        return {
            "runs": len(self.runs) - len(self.kept),
            "done": len(self.kept),
            "claims": list(map(asdict, self.verdicts)),
        }

    def write(self, out: Path, exhibits: Sequence[Exhibit]) -> None:
        shown = list(map(Exhibitor(self.study, self.runs, self.kept, self._code, out).show, exhibits))
        named = [replace(grid, title=f"{one.name}: {grid.title}") for one in shown for grid in one.grids]
        grids = [*self.claims, *compact_grids(self.groups, SUBSETS), *named, self.costs]
        sources = {"md": formats.markdown(grids, self.notes), "tex": formats.latex(grids, self.notes)}
        for suffix, source in sources.items():
            write_text(out / f"tables.{suffix}", source)
        write_text(out / "results.csv", formats.scores_csv(self.groups))
        write_text(
            out / "claims.csv",
            csv_text([[one.name for one in fields(Verdict)], *map(astuple, self.verdicts)]),
        )
        for one in shown:
            for title, address in one.charts.items():
                image = base64.b64decode(address.partition(",")[2]).decode()
                name = file_name(f"{one.name} {title}", spare_bytes=len(".svg"))
                write_text(out / "figures" / f"{name}.svg", image)
        pages = {
            run.title: run.folder.report.relative_to(out).as_posix()
            for run in self.kept
            if run.has_stage("report")
        }
        page = page_template("study").render(
            title=self.study.name,
            report=self,
            plots=list(map(dot_plots, self.groups)),
            exhibits=shown,
            sources=sources,
            pages=pages,
            explanation=explanation(self.groups),
            baselines=BASELINES,
            measured_metrics=measured_metrics,
            subset_title=subset_title,
        )
        write_text(out / "report.html", page)
