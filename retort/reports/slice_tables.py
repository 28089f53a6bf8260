"""The tables of `retort compare --slice`, which have a line for each slice, such as each dialogue act."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from evaluation.statistics.significance import FEWEST_DIALOGUES
from retort.reports.comparison import Comparison, EntryScores, Score
from retort.reports.display import (
    examples_text,
    gap_text,
    interval_text,
    p_value_text,
    score_text,
    subset_definition,
)
from retort.reports.entries import Entry
from retort.reports.layout import Grid, Line, marks_legend, sentences
from retort.reports.slices import SLICE_KEYS

_GAP_COLUMN = 4  # the column that gets the significance mark (a star or a dagger)


@dataclass(frozen=True)
class SliceLine:
    """Two systems' scores on one slice.

    The gap is `score` minus `against`. If the gap has a significance test, that is in `score.difference`.
    """

    name: str
    examples: int
    against: Score
    score: Score

    @property
    def gap(self) -> float:
        return self.score.difference.gap if self.score.difference else self.score.value - self.against.value

    @property
    def span(self) -> tuple[float, float]:
        """The gap's confidence interval. An untested gap has none, so both ends are the gap."""
        return self.score.difference.interval if self.score.difference else (self.gap, self.gap)

    def as_line(self, starts_block: bool) -> Line:
        cells = [
            self.name,
            f"{self.examples:,}",
            score_text(self.against.value),
            score_text(self.score.value),
        ]
        interval = interval_text(self.span, gap_text) if self.score.difference else ""
        cells += [gap_text(self.gap), interval, p_value_text(self.score.p_value)]
        marks = {_GAP_COLUMN: self.score.mark} if self.score.mark else {}
        return Line(cells, starts_block=starts_block, marks=marks)


@dataclass(frozen=True)
class SliceTable:
    """One system's gaps in one metric: on each slice of a subset, and last on the whole subset."""

    metric: str
    lines: list[SliceLine]
    grid: Grid

    def axis_position(self, gap: float) -> float:
        """Return where a gap lies, from 0 to 100, on an axis that covers zero and every interval."""
        ends = [0, *(end for line in self.lines for end in line.span)]
        return round(100 * (gap - min(ends)) / (max(ends) - min(ends) or 1), 1)


def slice_tables(comparison: Comparison, key: str, subset: str, metrics: Sequence[str]) -> list[SliceTable]:
    """Return a table for each metric and each system in `comparison.examined` that has slice scores."""
    by_slice = comparison.slice_scores(key, subset)
    tables = []
    for metric, entry in product(metrics, comparison.examined):
        lines = [
            line
            for name, scores in by_slice.items()
            if (line := _line(name, comparison.slices[key][name].comparison, subset, scores, entry, metric))
        ]
        if lines and (whole := _line("all", comparison, subset, comparison.scores(subset), entry, metric)):
            lines.append(whole)
            tables.append(SliceTable(metric, lines, _grid(comparison, key, subset, metric, entry, lines)))
    return tables


def _line(
    name: str, comparison: Comparison, subset: str, scores: EntryScores, entry: Entry, metric: str
) -> SliceLine | None:
    against, score = (scores[side].get(metric) for side in (comparison.against, entry))
    return SliceLine(name, comparison.sizes[subset], against, score) if against and score else None


def _grid(
    comparison: Comparison, key: str, subset: str, metric: str, entry: Entry, lines: Sequence[SliceLine]
) -> Grid:
    against, description = comparison.against.label, comparison.metrics[metric]
    differences = [line.score.difference for line in lines if line.score.difference]
    dialogues = [part.comparison.dialogues_in(subset) for part in comparison.slices[key].values()]
    has_small_slice = any(0 < count < FEWEST_DIALOGUES for count in dialogues)
    legend = sentences(
        f"A gap is the system's score minus the score of {against}.",
        "CI is the gap's confidence interval, without correction for multiple tests.",
        f"In {description.title}, lower is better." if description.higher_is_better is False else "",
        marks_legend(differences, against, "over all slices and systems"),
        "The last line, all, is the test of the whole subset, as without --slice." if differences else "",
        f"A slice with fewer than {FEWEST_DIALOGUES} dialogues gets no test." if has_small_slice else "",
        subset_definition(subset, comparison.split),
    )
    return Grid(
        f"{description.title} by {key}, {comparison.title}, {examples_text(subset, comparison.sizes)}",
        [SLICE_KEYS[key], "Examples", against, entry.label, "Gap", "95% CI", "p"],
        [line.as_line(starts_block=line is lines[-1]) for line in lines],
        legend=legend,
        has_metric_columns=False,
    )
