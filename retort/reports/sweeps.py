"""Scores as a function of one swept setting."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.bar import Bar
from rich.console import RenderableType
from rich.table import Table

from retort.reports.comparison import Group, Row
from retort.reports.display import plain, score_text, subset_title
from retort.reports.methods import differing_keys, method_settings, setting_text
from retort.run.results import Results
from retort_core.errors import UserError, suggestion

_BAR_METRICS = ("bleu2", "dist2")  # unless the user names others
_BAR_WIDTH = 14


@dataclass(frozen=True)
class Sweep:
    title: str
    key: str
    values: list[str]  # numbers in rising order, then the rest
    series: dict[str, dict[str, Row]]  # by name, then by value; a series differs in the swept key alone
    group: Group

    def metric_titles(self, default: Sequence[str]) -> dict[str, str]:
        """Return the metrics to plot: those that the user named, or else `default`."""
        measured = {name for rows in self.series.values() for row in rows.values() for name in row.scores}
        names = self.group.named_metrics or default
        return {name: self.group.metrics[name].title for name in names if name in measured}


def require_swept(key: str, runs: Sequence[Results]) -> None:
    known = {name for run in runs for name in run.settings}
    if key not in known:
        raise UserError(f"--by {key}: no run has this setting.{suggestion(key, known)}")
    settings = [method_settings(run, system) for run in runs for system in run.trained_systems]
    if not any(key in each for each in settings):
        raise UserError(
            f"--by {key}: runs that differ only in {key} share a row, so there is nothing to plot."
        )
    if len({setting_text(each[key]) for each in settings if key in each}) < 2:
        raise UserError(f"--by {key}: the runs do not differ in this setting.")


def find_sweeps(groups: Sequence[Group], key: str) -> list[Sweep]:
    """One for each table in which the key has several values."""
    return [
        sweep
        for group in groups
        for subset in group.tables
        if (sweep := _sweep(group, subset, key)) and sweep.metric_titles(_BAR_METRICS)
    ]


def _sweep(group: Group, subset: str, key: str) -> Sweep | None:
    title, rows = f"{group.title}, {subset_title(subset, group.sizes)}", group.tables[subset]
    points = [(row.method, row) for row in rows if row.method and row.kind == "trained"]
    points = [(method, row) for method, row in points if key in method.settings]
    values = {setting_text(method.settings[key]): method.settings[key] for method, _ in points}
    if len(values) < 2:
        return None
    # Sweeping the model's name changes its other settings too, and those must not split the series.
    by_family = key != "model.name"
    series: dict[str, dict[str, Row]] = {}
    for method, row in points:
        family = [other for other, _ in points if other.system == method.system]
        family = [other for other in family if not by_family or other.family == method.family]
        at_each_value = [
            [other for other in family if other.settings[key] == value] for value in values.values()
        ]
        other_keys = dict.fromkeys(name for methods in at_each_value for name in differing_keys(methods))
        parts = [f"{name}={setting_text(method.settings.get(name))}" for name in other_keys]
        name = " ".join([method.family if by_family else method.system, *parts])
        series.setdefault(name, {})[setting_text(method.settings[key])] = row
    return Sweep(title, key, sorted(values, key=lambda text: _rank(values[text])), series, group)


def _rank(value: Any) -> tuple[int, float]:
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
