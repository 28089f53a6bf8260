"""Scores as a function of one swept setting."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.bar import Bar
from rich.console import RenderableType
from rich.table import Table

from retort.reports.comparison import Comparison, TableRow, with_conversations
from retort.reports.display import plain, score_text
from retort.reports.entries import Entry
from retort.reports.labels import default_name, differing_keys, setting_text
from retort.run.results import Results
from retort_core.errors import UserError, suggestion

_BAR_METRICS = ("bleu2", "dist2")  # unless the user names others
_BAR_WIDTH = 14


@dataclass(frozen=True)
class Sweep:
    """The scores for one task and subset, at each value of the setting `key`."""

    title: str
    key: str
    values: list[str]  # numbers in rising order, then the rest
    series: dict[str, dict[str, TableRow]]  # the plot's lines: by label, and then by the setting's value
    comparison: Comparison

    def metric_titles(self, default: Sequence[str]) -> dict[str, str]:
        """Return the metrics to plot: those that the user named, or else `default`.

        For conversations, the default is all of their metrics.
        """
        measured = {name for rows in self.series.values() for row in rows.values() for name in row.scores}
        names = self.comparison.shown if self.comparison.setup else self.comparison.named_metrics or default
        return {name: self.comparison.metrics[name].title for name in names if name in measured}


def require_swept(key: str, runs: Sequence[Results], comparisons: Sequence[Comparison]) -> None:
    known = {name for run in runs for name in run.settings}
    if key not in known:
        raise UserError(f"--by {key}: no run has this setting.{suggestion(key, known)}")
    settings = [
        entry.settings for comparison in comparisons for entry in comparison.entries if entry.is_trained
    ]
    if not any(key in values for values in settings):
        raise UserError(
            f"--by {key}: runs that differ only in {key} share a row, so there is nothing to plot."
        )
    if len({setting_text(values[key]) for values in settings if key in values}) < 2:
        raise UserError(f"--by {key}: the runs do not differ in this setting.")


def find_sweeps(comparisons: Sequence[Comparison], key: str) -> list[Sweep]:
    """Return a sweep for each table in which the key has several values."""
    return [
        sweep
        for comparison in with_conversations(comparisons)
        for subset in comparison.tables
        if (sweep := _sweep(comparison, subset, key)) and sweep.metric_titles(_BAR_METRICS)
    ]


def _sweep(comparison: Comparison, subset: str, key: str) -> Sweep | None:
    rows = {
        row.entry: row
        for row in comparison.tables[subset]
        if row.entry and row.entry.is_trained and key in row.entry.settings
    }
    values = {setting_text(entry.settings[key]): entry.settings[key] for entry in rows}
    if len(values) < 2:
        return None
    by_system: dict[str, list[Entry]] = {}
    for entry in rows:
        # Series are normally split by the model's name, but not when that name is the swept setting.
        system = entry.system if key == "model.name" else default_name(entry.system, entry.settings)
        by_system.setdefault(system, []).append(entry)
    series: dict[str, dict[str, TableRow]] = {}
    for system, entries in by_system.items():
        for details, points in _split_by_other_settings(entries, key).items():
            names = [system] if key == "model.name" else dict.fromkeys(entry.name for entry in points)
            label = " ".join([" / ".join(names), *details])
            series.setdefault(label, {}).update(
                {setting_text(point.settings[key]): rows[point] for point in points}
            )
    title = comparison.table_title(subset)
    return Sweep(
        title, key, sorted(values, key=lambda text: _numeric_order(values[text])), series, comparison
    )


def _split_by_other_settings(entries: Sequence[Entry], key: str) -> dict[tuple[str, ...], list[Entry]]:
    """Split entries by the settings that vary at a fixed value of `key`.

    A setting that only changes together with `key` does not split them.
    """
    by_value: dict[str, list[Entry]] = {}
    for entry in entries:
        by_value.setdefault(setting_text(entry.settings[key]), []).append(entry)
    other_keys = dict.fromkeys(name for at_value in by_value.values() for name in differing_keys(at_value))
    split: dict[tuple[str, ...], list[Entry]] = {}
    for entry in entries:
        details = tuple(f"{name}={setting_text(entry.settings.get(name))}" for name in other_keys)
        split.setdefault(details, []).append(entry)
    return split


def _numeric_order(value: Any) -> tuple[int, float]:
    return (0, value) if isinstance(value, int | float) else (1, 0)


def sweep_bars(sweep: Sweep) -> list[Table]:
    """Draw the sweep for a terminal, with a bar for each series at each value, and two metrics to a table."""
    titles = list(sweep.metric_titles(_BAR_METRICS).items())
    return [_bars(sweep, dict(titles[start : start + 2])) for start in range(0, len(titles), 2)]


def _bars(sweep: Sweep, titles: dict[str, str]) -> Table:
    table = Table(
        title=plain(sweep.title, "bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=0,
    )
    table.add_column("System", overflow="fold")
    table.add_column(plain(sweep.key), overflow="fold")
    for title in titles.values():
        table.add_column(plain(title), justify="right", no_wrap=True)
        table.add_column(width=_BAR_WIDTH)
    every_row = [row for rows in sweep.series.values() for row in rows.values()]
    scores = {
        metric: [row.scores[metric].value for row in every_row if metric in row.scores] for metric in titles
    }
    for name, rows in sweep.series.items():
        for position, value in enumerate(value for value in sweep.values if value in rows):
            cells: list[RenderableType] = [plain("" if position else name), plain(value)]
            for metric in titles:
                score = rows[value].scores.get(metric)
                cells += [score_text(score.value), _bar(score.value, scores[metric])] if score else ["", ""]
            table.add_row(*cells)
    return table


def _bar(score: float, column: Sequence[float]) -> Bar:
    """Draw a bar from zero to the score, which may be negative."""
    left, right = min(0, *column), max(0, *column)
    return Bar(right - left or 1, min(0, score) - left, max(0, score) - left, color="cyan")
