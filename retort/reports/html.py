"""The report of a run or of a comparison, as one self-contained page."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from evaluation.metric import Metric
from evaluation.scores.baselines import BASELINES
from evaluation.scores.catalogue import METRICS
from retort.reports import charts, display
from retort.reports.comparison import Comparison
from retort.reports.dot_plot import dot_plots
from retort.reports.findings import findings, findings_legend, findings_title
from retort.reports.headlines import chosen_metrics
from retort.reports.labels import setting_text
from retort.reports.layout import (
    BOLD_MEANING,
    best_columns,
    detail_lines,
    details_legend,
    explanation,
    measured_metrics,
    merged_legends,
    rows_with_scores,
    table_definition,
)
from retort.reports.reply_data import EXAMPLES_PER_TASK, reply_data
from retort.reports.runs import compare_runs
from retort.reports.slice_tables import slice_tables
from retort.reports.sweeps import find_sweeps
from retort.reports.transcripts import Transcript, sample_for_page, transcripts_by_opening
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.run.results import Results
from retort_core.errors import UserError
from retort_core.files import read_json, read_versioned_json, write_text

_MAX_LABELS = 12  # the most tokens that get a label in the plot of embeddings
_MAX_OPENINGS = 200  # the most openings whose transcripts a section shows
_TUNING_FORMAT = 1


def write_run_report(folder: RunFolder, metrics: Mapping[str, Metric] = METRICS) -> None:
    run = Results(open_run(folder.path))
    run.code = metrics  # the comparison needs the formulas of any optional metrics
    _write_page(folder.report, run.name, [run], compare_runs([run]), swept_key=None)


def write_comparison_report(
    path: Path, runs: Sequence[Results], comparisons: Sequence[Comparison], swept_key: str | None = None
) -> None:
    title = "Comparison of 1 run" if len(runs) == 1 else f"Comparison of {len(runs)} runs"
    _write_page(path, title, runs, comparisons, swept_key)


@cache
def page_template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("retort.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    environment.filters.update(
        score=display.score_text,
        setting=setting_text,
        visible=display.visible,
    )
    environment.globals.update(
        baselines=BASELINES,
        best_columns=best_columns,
        bold_meaning=BOLD_MEANING,
        detail_lines=detail_lines,
        details_legend=details_legend,
        explanation=explanation,
        measured_metrics=measured_metrics,
        merged_legends=merged_legends,
        rows_with_scores=rows_with_scores,
        subset_definition=display.subset_definition,
        subset_title=display.subset_title,
        table_definition=table_definition,
        turn_charts=charts.turn_charts,
    )
    return environment.get_template(f"{name}.html.jinja")


def _write_page(
    path: Path, title: str, runs: Sequence[Results], comparisons: Sequence[Comparison], swept_key: str | None
) -> None:
    sweeps = find_sweeps(comparisons, swept_key) if swept_key else []
    page = page_template("report").render(
        title=title,
        comparisons=comparisons,
        findings=list(map(findings, comparisons)),
        findings_title=findings_title,
        findings_legend=findings_legend,
        plots=list(map(dot_plots, comparisons)),
        notes=list(dict.fromkeys(note for comparison in comparisons for note in comparison.notes)),
        transcripts={part: _transcripts(part) for whole in comparisons for part in whole.conversations},
        slices=list(map(_slice_section, comparisons)),
        swept_key=swept_key,
        sweeps=[{"title": sweep.title, "chart": charts.sweep_chart(sweep)} for sweep in sweeps],
        runs=[_run_section(run, runs) for run in runs],
        replies=reply_data(comparisons, runs),
        examples_per_task=EXAMPLES_PER_TASK,
    )
    write_text(path, page)


def _transcripts(comparison: Comparison) -> list[list[Transcript]]:
    """Return the transcripts to show for a comparison of conversations, grouped by opening."""
    trained = [entry for entry in comparison.entries if entry.is_trained]
    return sample_for_page(transcripts_by_opening(trained), _MAX_OPENINGS)


def _slice_section(comparison: Comparison) -> dict[str, Any] | None:
    """Return the tables that break the scores down into slices, and the choices for the menu of metrics."""
    tables = {
        (key, subset): slice_tables(comparison, key, subset, comparison.shown)
        for key in comparison.slices
        for subset in comparison.tables
    }
    every_table = [table for of_subset in tables.values() for table in of_subset]
    if not every_table:
        return None
    return {
        "tables": tables,
        "metrics": list(dict.fromkeys(table.metric for table in every_table)),
        "first_metric": chosen_metrics(comparison)[0],
    }


def _run_section(run: Results, runs: Sequence[Results]) -> dict[str, Any]:
    languages = dict.fromkeys(task.partition("-")[2] for task in run.tasks)
    tunings = {language: run.folder.tuning(language) for language in languages}
    return {
        "results": run,
        "title": run.name_among(runs),
        "curves": charts.curves_chart(
            _read_curves(run.folder.all_curves), run.settings.get("trainer.monitor")
        ),
        "tunings": {language: _tuning(path) for language, path in tunings.items() if path.is_file()},
        "embeddings": embedding_dots(run.folder.embeddings),
        "evidence": read_json(run.folder.evidence) if run.folder.evidence.is_file() else [],
    }


def _read_curves(paths: Sequence[Path]) -> list[dict[str, float]]:
    points = []
    for line in [line for path in paths for line in path.read_bytes().splitlines()]:
        try:
            points.append(json.loads(line))
        except (ValueError, RecursionError):
            continue  # a killed run leaves half a line, and logs that step again when it resumes
    return [point for point in points if isinstance(point, dict) and "step" in point]


def _tuning(path: Path) -> dict[str, Any]:
    tuning = read_versioned_json(path, _TUNING_FORMAT)
    # `surface` holds the perplexities from kNN's grid search. A custom `Mixer` may store other data there.
    surface = tuning.get("surface")
    if isinstance(surface, dict) and surface.keys() == {"k", "temperature", "weight", "perplexity"}:
        tuning["chart"] = charts.tuning_chart(surface, tuning["chosen"], tuning["model_perplexity"])
    return tuning


def embedding_dots(path: Path) -> dict[str, Any] | None:
    """Return each token's position in the unit square and its colour. Frequent tokens are drawn last."""
    if not path.is_file():
        return None
    content = read_json(path)
    try:
        tokens, counts = content["tokens"], content["counts"]
        points = np.array(content["points"], dtype=float).reshape(len(tokens), 2)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged: it needs tokens, counts and a point for each.") from error
    if not tokens:
        return None
    positions = (points - points.min(0)) / np.maximum(np.ptp(points, axis=0), 1e-12)
    log_counts = np.log(np.maximum(counts, 1))
    colours = charts.frequency_colours((log_counts - log_counts.min()) / max(np.ptp(log_counts), 1e-12))
    labelled: list[int] = []  # the most frequent tokens, skipping any whose label would crowd another
    for index in np.argsort(counts)[::-1]:
        if len(labelled) < _MAX_LABELS and all(
            math.dist(positions[index], positions[other]) > 0.1 for other in labelled
        ):
            labelled.append(int(index))
    return {
        "dots": [
            {
                "token": tokens[token_index],
                "count": counts[token_index],
                "place": positions[token_index],
                "colour": colours[token_index],
                "named": token_index in labelled,
            }
            for token_index in np.argsort(counts)
        ],
        "scale": charts.frequency_colours(np.linspace(0, 1, 8).tolist()),
        "rarest": min(counts),
        "commonest": max(counts),
    }
