"""A study's report, with its tables, CSV files and figures."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

from evaluation.metric import Metric
from evaluation.scores.subsets import SUBSETS
from retort.config.targets import make_metrics
from retort.config.values import Values
from retort.reports import formats
from retort.reports.compact import compact_conversation_grids, compact_grids
from retort.reports.display import bytes_text, duration_text
from retort.reports.dot_plot import dot_plots
from retort.reports.entries import ScoredRun
from retort.reports.html import page_template
from retort.reports.latex import latex
from retort.reports.layout import Grid, Line
from retort.run.score_record import ScoreRecord, ScoreWarning
from retort.studies.claims import ClaimSide, verdicts, warnings_of
from retort.studies.comparisons import compare_rows
from retort.studies.exhibits import ExhibitBuilder
from retort.studies.kept import kept_baselines
from retort.studies.runs import StudyRun
from retort.studies.search import Search
from retort.studies.search_report import (
    candidates_grid,
    search_summary,
    searches_csv,
    unfinished_note,
    winners_grid,
)
from retort.studies.spec import Study
from retort.studies.verdict_tables import claims_csv, verdict_grid
from retort_core.files import remove, write_text
from retort_core.names import file_name

_COST_LEGEND = (
    "Each figure is a mean over the row's runs. Training time includes validation and any reference "
    "model's pass. Inference time includes any index building and tuning. If rows share a model, each row "
    "counts that model's time and disk space."
)


class Report:
    """The comparisons of a study's rows, and the verdicts on its claims.

    A row is a named set of settings, and a claim is a hypothesis about the rows' scores. An exhibit is an
    extra table, figure or set of rating sheets. The study's file lists all three.

    `kept` has the score record of each finished run, and `searches` are the rows' hyperparameter searches.
    """

    def __init__(
        self,
        study: Study,
        runs: Sequence[StudyRun],
        kept: Mapping[StudyRun, ScoreRecord],
        searches: Sequence[Search] = (),
    ) -> None:
        self.study, self.runs, self.kept, self.searches = study, runs, kept, searches
        self.scored = {
            run: ScoredRun(
                self._with_search_warnings(run, record), kept_baselines(record, run.all_scores), run.scores
            )
            for run, record in kept.items()
        }
        self.comparisons = compare_rows(self.scored, study.baseline, study.metrics, self._implementations)
        unfinished = [
            ClaimSide(*table, run.row.name) for run in runs if run not in kept for table in run.tables
        ]
        self.verdicts = verdicts(study.claims, self.comparisons, unfinished)
        self.outdated_exhibits: list[str] = []  # `write` adds a note for each outdated exhibit

    def _with_search_warnings(self, run: StudyRun, record: ScoreRecord) -> ScoreRecord:
        """Add the warnings of the search that chose the run's settings, so that its verdicts show them."""
        warnings = list(record.warnings)
        for search in self.searches:
            is_its_search = search.row is run.row and search.runs[0].tables == run.tables
            if is_its_search and (texts := search.warnings()):
                warnings.append(ScoreWarning("search", " ".join(texts)))
        return replace(record, warnings=warnings)

    @cached_property
    def _implementations(self) -> dict[str, Metric]:
        """The implementations of the metrics that are not simple means."""
        implementations: dict[str, Metric] = {}
        for run, record in self.kept.items():
            non_means = [
                name
                for name in run.values["metrics"]
                if name in record.metrics and not record.metrics[name].is_mean
            ]
            names = [name for name in non_means if name not in implementations]
            implementations |= {
                name: metric for name, metric in make_metrics(run.values, names).items() if name in names
            }
        return implementations

    @property
    def claims(self) -> list[Grid]:
        return [verdict_grid(self.verdicts, self.comparisons)] if self.verdicts else []

    @property
    def search_winners(self) -> list[Grid]:
        return [winners_grid(self.searches)] if self.searches else []

    @property
    def search_tables(self) -> list[Grid]:
        """The table of the searches' winners and budgets, and then a table of each search's candidates."""
        return [*self.search_winners, *map(candidates_grid, self.searches)]

    @property
    def headline(self) -> list[Grid]:
        """The main table. It covers the novel examples or, if some task has none, all examples.

        A novel example comes from a dialogue that neither copies nor paraphrases training data. The tables
        of any conversations follow.
        """
        subset = "novel" if all("novel" in comparison.sizes for comparison in self.comparisons) else "all"
        grids = compact_grids(self.comparisons, [subset]) or compact_grids(self.comparisons, SUBSETS)[:1]
        return [*grids, *compact_conversation_grids(self.comparisons)]

    @property
    def omissions(self) -> list[str]:
        """The notes on what is missing from the tables."""
        notes = [note for comparison in self.comparisons for note in comparison.notes]
        notes += filter(None, map(unfinished_note, self.searches))
        for row in self.study.rows:
            runs = [run for run in self.runs if run.row is row]
            if unfinished := sum(run not in self.kept for run in runs):
                notes.append(f"{row.name} has not finished {unfinished} of its {len(runs)} runs.")
        return list(dict.fromkeys(notes))

    @property
    def other_warnings(self) -> list[str]:
        """The warnings about rows that are in no claim. Each verdict shows the warnings of its rows."""
        claimed = {side for verdict in self.verdicts for side in verdict.sides}
        warnings = []
        for comparison in self.comparisons:
            table = comparison.corpus, comparison.task
            rows = [entry for entry in comparison.entries if ClaimSide(*table, entry.label) not in claimed]
            where = f" on {comparison.title}" if len(self.comparisons) > 1 else ""
            warnings += [f"Warning{where} for {warning}" for warning in warnings_of(rows)]
        return warnings

    @property
    def notes(self) -> list[str]:
        """The omissions, the warnings and the runs' notes. A note that all runs share appears once."""
        shared = set.intersection(*(set(record.notes) for record in self.kept.values()))
        run_notes = (
            note if note in shared else f"{run.title}: {note}"
            for run, record in self.kept.items()
            for note in record.notes
        )
        return [*self.omissions, *self.outdated_exhibits, *self.other_warnings, *dict.fromkeys(run_notes)]

    @property
    def costs(self) -> Grid:
        lines = []
        for row in self.study.rows:
            if costs := [record.cost for run, record in self.kept.items() if run.row is row]:
                mean = {key: fmean(cost[key] for cost in costs) for key in costs[0]}
                minutes_per_epoch = f"{mean['training'] / 60 / mean['epochs']:.2f}" if mean["epochs"] else ""
                cells = [
                    str(len(costs)),
                    f"{mean['devices']:g}",
                    duration_text(mean["training"]),
                    minutes_per_epoch,
                ]
                lines.append(
                    Line([row.name, *cells, duration_text(mean["replying"]), bytes_text(mean["bytes"])])
                )
        header = ["Row", "Runs", "Devices", "Training", "Minutes per epoch", "Inference", "Disk"]
        return Grid("Cost of a run", header, lines, legend=_COST_LEGEND)

    def summary(self) -> Values:
        return {
            "runs": len(self.runs) - len(self.kept),
            "done": len(self.kept),
            "claims": list(map(asdict, self.verdicts)),
            "searches": list(map(search_summary, self.searches)),
            "notes": self.notes,
        }

    def write(self, out: Path) -> None:
        builder = ExhibitBuilder(self.study, self.runs, self.scored, self._implementations, out)
        exhibits = list(map(builder.build, self.study.exhibits))
        self.outdated_exhibits = [exhibit.note for exhibit in exhibits if exhibit.is_outdated]
        exhibit_grids = [
            replace(grid, title=f"{exhibit.name}: {grid.title}")
            for exhibit in exhibits
            for grid in exhibit.grids
        ]
        grids = [
            *self.claims,
            *compact_grids(self.comparisons, SUBSETS),
            *compact_conversation_grids(self.comparisons),
            *exhibit_grids,
            *self.search_tables,
            self.costs,
        ]
        sources = {"md": formats.markdown(grids, self.notes), "tex": latex(grids, self.notes)}
        for suffix, source in sources.items():
            write_text(out / f"tables.{suffix}", source)
        write_text(out / "results.csv", formats.scores_csv(self.comparisons))
        write_text(out / "claims.csv", claims_csv(self.verdicts))
        if self.searches:
            write_text(out / "searches.csv", searches_csv(self.searches))
        else:
            remove(out / "searches.csv")
        for exhibit in exhibits:
            for title, data_url in exhibit.charts.items():
                image = base64.b64decode(data_url.partition(",")[2]).decode()
                name = file_name(f"{exhibit.name} {title}", spare_bytes=len(".svg"))
                write_text(out / "figures" / f"{name}.svg", image)
        pages = {
            run.title: run.folder.report.relative_to(out).as_posix()
            for run in self.kept
            if run.has_stage("report")
        }
        page = page_template("study").render(
            title=self.study.name,
            report=self,
            plots=list(map(dot_plots, self.comparisons)),
            exhibits=exhibits,
            sources=sources,
            pages=pages,
        )
        write_text(out / "report.html", page)
