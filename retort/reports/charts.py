"""Matplotlib figures as data URLs, so that a page needs no other file."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from evaluation.scores.catalogue import METRICS
from retort.reports.comparison import Comparison, TableRow
from retort.reports.entries import Entry
from retort.reports.sweeps import Sweep
from retort_core.terminal import visible

_STYLE: Any = {
    "svg.fonttype": "none",  # the browser draws the text, and has fonts for more scripts
    "svg.hashsalt": "retort",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "legend.frameon": False,
    "legend.fontsize": 8,
}
_PANEL_INCHES = (3.9, 2.8)
_PANELS_PER_ROW = 3
_POINTS_PER_CURVE = 400
_MINOR_CURVES = ("n", "bleu1", "bleu3", "dist1", "f1_char", "sacrebleu")  # hidden, except for `monitor`
_LINE_STYLE_BY_SUBSET = {"": "solid", "clean": "dashed", "novel": "dotted"}
_BASELINE_DASHES = ("dashed", "dotted", "dashdot", (0, (7, 3)))
_LEGEND_CHARACTERS = 44  # how many fit in a line under one panel
_LEGEND_LINE_INCHES = 0.17
_SWEPT_METRICS = ("bleu1", "bleu2", "bleu4", "dist1", "dist2", "f1_word")


def curves_chart(points: Sequence[Mapping[str, float]], monitor: str | None = None) -> str | None:
    """Plot each logged quantity in a panel. `monitor` is the metric that selects the best checkpoint."""
    panels: dict[str, dict[tuple[str, str], dict[float, float]]] = {}
    for point in points:
        for key, value in point.items():
            # A key is `stage/[series/][subset_]quantity`, such as `valid/novel_perplexity`.
            stage, _, rest = key.partition("/")
            series, _, logged = rest.rpartition("/")
            quantity = logged.removeprefix("clean_").removeprefix("novel_")
            is_wanted = stage in ("train", "valid") and (quantity == monitor or quantity not in _MINOR_CURVES)
            is_mean_of_tasks = stage == "valid" and not series and quantity != "perplexity"
            if is_wanted and not is_mean_of_tasks and isinstance(value, int | float) and math.isfinite(value):
                title = METRICS[quantity].title if quantity in METRICS else quantity
                curves = panels.setdefault(f"{stage} {title}", {})
                subset = logged.removesuffix(quantity).rstrip("_")
                curves.setdefault((series, subset), {})[point["step"]] = value
    if not panels:
        return None
    with _panels(len(panels)) as (figure, grid):
        for axes, (title, curves) in zip(grid, panels.items(), strict=True):
            _plot_curves(axes, curves)
            styles = dict.fromkeys(
                f"{_LINE_STYLE_BY_SUBSET[subset]}: {subset}" for _, subset in sorted(curves) if subset
            )
            axes.set(title=f"{title} ({', '.join(styles)})" if styles else title, xlabel="step")
        return _data_url(figure)


def tuning_chart(surface: Mapping[str, Any], chosen: Mapping[str, float], model_perplexity: float) -> str:
    """Plot perplexity over each pair of kNN hyperparameters, with the third at its chosen value."""
    names = ("k", "temperature", "weight")
    best = [int(np.argmin(np.abs(np.array(surface[name]) - chosen[name]))) for name in names]
    perplexity = np.array(surface["perplexity"], dtype=float)
    # White is the perplexity without kNN. The scale spans the largest improvement in both directions,
    # because the worst settings would otherwise make every improvement look white.
    colour_range = max(model_perplexity - np.nanmin(perplexity), 0.01 * model_perplexity)
    with _panels(len(names)) as (figure, grid):
        for fixed, axes in enumerate(grid):
            down, across = (axis for axis in range(len(names)) if axis != fixed)
            mesh = axes.pcolormesh(
                perplexity.take(best[fixed], axis=fixed),
                cmap="RdBu_r",
                vmin=model_perplexity - colour_range,
                vmax=model_perplexity + colour_range,
            )
            axes.plot(best[across] + 0.5, best[down] + 0.5, "*", color="gold", mec="black", markersize=12)
            for axis, name in ((axes.xaxis, names[across]), (axes.yaxis, names[down])):
                stride = math.ceil(len(surface[name]) / 7)
                labels = [_number(value) for value in surface[name][::stride]]
                axis.set_ticks(np.arange(len(surface[name]))[::stride] + 0.5, labels)
                axis.set_label_text(name)
            axes.set_title(f"{names[fixed]} = {_number(chosen[names[fixed]])}")
        figure.colorbar(mesh, ax=grid, label="perplexity", extend="max")
        return _data_url(figure)


def sweep_chart(sweep: Sweep) -> str:
    titles = sweep.metric_titles(_SWEPT_METRICS)
    with _panels(len(titles)) as (figure, grid):
        for axes, (metric, title) in zip(grid, titles.items(), strict=True):
            lines = []
            for rows in sweep.series.values():
                scores = {
                    position: rows[value].scores[metric]
                    for position, value in enumerate(sweep.values)
                    if value in rows and metric in rows[value].scores
                }
                (line,) = axes.plot(list(scores), [score.value for score in scores.values()], marker="o")
                for position, score in scores.items():
                    if score.interval:
                        axes.vlines(position, *score.interval, color=line.get_color(), alpha=0.5)
                lines.append(line)
            axes.set_xticks(range(len(sweep.values)), [visible(value) for value in sweep.values])
            axes.set(title=visible(title), xlabel=sweep.key)
            axes.grid(alpha=0.25)
        figure.legend(lines, [visible(name) for name in sweep.series], loc="outside lower center", ncols=3)
        return _data_url(figure)


def rows_chart(points: Mapping[str, TableRow], levels: Sequence[TableRow], titles: Mapping[str, str]) -> str:
    """Plot a panel per metric. The rows in `points` form a curve, and those in `levels` horizontal lines."""
    with _panels(len(titles)) as (figure, grid):
        for axes, (metric, title) in zip(grid, titles.items(), strict=True):
            scores = {
                position: row.scores[metric]
                for position, row in enumerate(points.values())
                if metric in row.scores
            }
            axes.plot(list(scores), [score.value for score in scores.values()], marker="o")
            for position, score in scores.items():
                if score.interval:
                    axes.vlines(position, *score.interval, alpha=0.5)
            for colour, row in enumerate(levels, start=1):
                if metric in row.scores:
                    axes.axhline(row.scores[metric].value, color=f"C{colour}", linestyle="dashed")
            axes.set_xticks(range(len(points)), list(map(visible, points)))
            axes.set(title=visible(title))
        lines = [Line2D([], [], color=f"C{colour + 1}", linestyle="dashed") for colour in range(len(levels))]
        if levels:
            figure.legend(lines, [visible(row.label) for row in levels], loc="outside lower center", ncols=3)
        return _data_url(figure)


def turn_charts(comparison: Comparison) -> dict[str, str]:
    """Plot each score of a comparison of conversations against the turn's number, with a line per system.

    The charts are returned by title. Each is a separate image, so that a narrow screen can stack them.
    """
    dashes = cycle(_BASELINE_DASHES)
    styles: dict[Entry, dict[str, Any]] = {
        # There are ten colours. After those, the marker changes.
        entry: {"color": f"C{number}", "marker": "os^Dv"[number // 10 % 5], "markersize": 3, "zorder": 3}
        if entry.is_trained
        else {"color": "0.55", "linestyle": next(dashes), "linewidth": 1}
        for number, entry in enumerate(comparison.entries)
    }
    charts = {}
    for name in comparison.shown:
        means = {
            entry: np.array([scores.by_turn[name] for scores in entry.conversations], dtype=float)
            for entry in comparison.entries
            if all(scores.by_turn.get(name) for scores in entry.conversations)
        }
        if means:
            title = next(iter(means)).conversations[0].turn_titles[name]
            charts[title] = _turn_chart(title, means, styles)
    return charts


def _turn_chart(title: str, means: Mapping[Entry, np.ndarray], styles: Mapping[Entry, dict[str, Any]]) -> str:
    """Plot one score. Each entry's `means` has the shape (seeds, turns), with NaN for a missing value."""
    labels = [textwrap.fill(visible(entry.label), _LEGEND_CHARACTERS) for entry in means]
    columns = max(1, _LEGEND_CHARACTERS // (max(map(len, labels)) + 4))  # a line's sample takes some room
    legend_lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    with _panels(1, per_row=1, extra_inches=legend_lines * _LEGEND_LINE_INCHES) as (figure, (axes,)):
        lines = []
        for entry, by_seed in means.items():
            turns = np.arange(1, by_seed.shape[1] + 1)
            lines += axes.plot(turns, by_seed.mean(0), **styles[entry])
            if len(by_seed) > 1:
                colour = styles[entry]["color"]
                axes.fill_between(turns, by_seed.min(0), by_seed.max(0), facecolor=colour, alpha=0.15)
        axes.xaxis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1))
        axes.set(title=visible(title), xlabel="turn")
        axes.grid(alpha=0.25)
        figure.legend(lines, labels, loc="outside lower center", ncols=columns)
        return _data_url(figure)


def frequency_colours(shares: Sequence[float]) -> list[str]:
    """Return a colour for each position from 0 (rare) to 1 (frequent)."""
    return [to_hex(colour) for colour in matplotlib.colormaps["viridis"](0.95 * np.asarray(shares))]


def _plot_curves(axes: Axes, curves: Mapping[tuple[str, str], Mapping[float, float]]) -> None:
    """Plot curves that are keyed by their task or direction, and by their subset (which may be empty)."""
    names = list(dict.fromkeys(name for name, _ in curves))
    for (name, subset), curve in curves.items():
        # Downsample a long curve by averaging consecutive points.
        chunks = np.array_split(np.array(sorted(curve.items())), min(len(curve), _POINTS_PER_CURVE))
        steps, values = np.array([chunk.mean(0) for chunk in chunks]).T
        style: Any = {
            "marker": "." if len(curve) < 30 else "",
            "linestyle": _LINE_STYLE_BY_SUBSET[subset],
            "linewidth": 1.3,
        }
        axes.plot(steps, values, color=f"C{names.index(name)}", label="" if subset else name, **style)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(alpha=0.25)
    if axes.get_legend_handles_labels()[0]:
        axes.legend()


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


@contextmanager
def _panels(
    count: int, per_row: int = _PANELS_PER_ROW, extra_inches: float = 0
) -> Iterator[tuple[Figure, list[Axes]]]:
    """Yield a figure and its panels. `extra_inches` is added to the height, as room for a legend."""
    rows = math.ceil(count / per_row)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from font")
        size = (per_row * _PANEL_INCHES[0], rows * _PANEL_INCHES[1] + extra_inches)
        figure = Figure(figsize=size, layout="constrained")
        yield figure, [figure.add_subplot(rows, per_row, index + 1) for index in range(count)]


def _data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
