"""The tables of `retort compare --replies`, which each show one example with every system's reply."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from evaluation.predictions import Prediction
from retort.reports.comparison import Comparison
from retort.reports.display import gap_text, score_text, spaced_positions
from retort.reports.layout import Grid, Line, context_lines
from retort.reports.per_reply import ReplyStatistics
from retort.reports.replies import read_replies
from retort.run.results import Results
from retort_core.errors import UserError


def reply_grids(comparison: Comparison, runs: Sequence[Results], subset: str, count: int) -> list[Grid]:
    """Return a grid for each of `count` evenly spaced examples of a subset."""
    examples, replies = read_replies(comparison.entries, runs)
    positions = [position for position, example in enumerate(examples) if example.is_in(subset)]
    grids = []
    for position in (positions[index] for index in spaced_positions(len(positions), count)):
        lines = _example_lines(examples[position])
        lines += [Line([entry.label, rows[position].prediction]) for entry, rows in replies.items()]
        grids.append(
            Grid(_title(comparison, examples[position]), ["Source", "Text"], lines, is_numeric=False)
        )
    return grids


def widest_gap_grids(
    comparison: Comparison, runs: Sequence[Results], subset: str, count: int, metric: str
) -> list[Grid]:
    """Return a grid for each of the `count` examples on which two systems differ most in the metric.

    The systems are `comparison.examined[0]` and `comparison.against`, which --system and --baseline choose.
    Examples that the first system wins are listed before those that it loses.
    """
    if not comparison.examined:
        raise UserError(f"--sort gap needs two systems, but {comparison.title} has only one.")
    entry, against = comparison.examined[0], comparison.against
    statistics, scores = ReplyStatistics(comparison, runs), {}
    for side in (entry, against):
        if (side_scores := statistics.scores(side, [metric]).get(metric)) is None:
            raise UserError(
                f"--sort gap needs a score for each reply, but {side.label} has none in {metric}. "
                "Put another metric first in --metrics, such as f1_word."
            )
        scores[side] = side_scores
    title, gaps = comparison.metrics[metric].title, scores[entry] - scores[against]
    gains = -gaps if comparison.metrics[metric].higher_is_better is False else gaps
    _, replies = read_replies([against, entry], statistics.runs)
    is_in_subset = [example.is_in(subset) for example in statistics.examples]
    # Equal scores may differ by floating-point error, which must not count as a gap.
    positions = _extremes(np.where(is_in_subset, gains.round(9), 0), count)
    if not positions:
        comparison.notes.append(
            f"{entry.label} and {against.label} differ in {title} on no example of {comparison.title}."
        )
    legend = (
        f"These are the examples with the widest gaps in {title}, so they are not typical. "
        "--system and --baseline choose the two systems."
    )
    if len(entry.records) > 1 or len(against.records) > 1:
        legend += " The replies and their scores come from each system's lowest seed."

    grids = []
    for position in positions:
        example = statistics.examples[position]
        lines = [replace(line, cells=[*line.cells, ""]) for line in _example_lines(example)]
        for side, rows in replies.items():
            lines.append(Line([side.label, rows[position].prediction, score_text(scores[side][position])]))
        gap = ["gap", f"{entry.label} minus {against.label}", gap_text(gaps[position])]
        lines.append(Line(gap, is_detail=True))
        header = ["Source", "Text", title]
        grids.append(Grid(_title(comparison, example), header, lines, is_numeric=False, legend=legend))
    return grids


def _extremes(gains: np.ndarray, count: int) -> list[int]:
    """Return the positions of the largest gains and then of the largest losses, `count` in all.

    Gains and losses each get half of `count`. If one kind has too few, the other fills the rest.
    """
    wins = [int(position) for position in np.argsort(-gains, kind="stable") if gains[position] > 0]
    losses = [int(position) for position in np.argsort(gains, kind="stable") if gains[position] < 0]
    wins = wins[: count - min(count // 2, len(losses))]
    return wins + losses[: count - len(wins)]


def _example_lines(example: Prediction) -> list[Line]:
    return [*context_lines(example), Line(["reference", example.reference], starts_block=True)]


def _title(comparison: Comparison, example: Prediction) -> str:
    return f"{comparison.title}, example {example.id}, {example.subset}"
