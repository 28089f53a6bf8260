"""Which dialogues a subset holds under a metric, and which of them are resampled together."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from evaluation.predictions import Prediction

# The test dialogues that a learned metric's training data gives away, each as `leaked` or as `clean`.
Seen = Mapping[str, str]


def with_seen(examples: Sequence[Prediction], seen: Seen) -> list[Prediction]:
    """Return the examples with the leak flags that they have under one learned metric."""
    return [
        replace(row, leaked=row.leaked or seen[row.dialogue] == "leaked", novel=False)
        if row.dialogue in seen
        else row
        for row in examples
    ]


def seen_in_any(runs: Iterable[Mapping[str, Seen]]) -> dict[str, dict[str, str]]:
    """Combine several runs' flags by metric, so that all the runs are scored on the same dialogues."""
    combined: dict[str, dict[str, str]] = {}
    for run in runs:
        for metric, seen in run.items():
            for dialogue, subset in seen.items():
                if combined.setdefault(metric, {}).get(dialogue) != "leaked":
                    combined[metric][dialogue] = subset
    return combined


def resampling_units(examples: Sequence[Prediction], subset: str) -> list[list[int]]:
    """Return the subset's dialogues as positions among all the examples' dialogues, a list for each group.

    A dialogue without a group is a unit by itself.
    """
    dialogues = {row.dialogue: row for row in examples}
    units: dict[str | int, list[int]] = {}
    for position, row in enumerate(dialogues.values()):
        if row.is_in(subset):
            units.setdefault(position if row.group is None else row.group, []).append(position)
    return list(units.values())
