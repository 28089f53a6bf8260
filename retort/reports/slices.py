"""Dividing a comparison into slices, for `retort compare --slice KEY`.

A slice holds the examples that share a value of the key, such as the replies to the first turn. Every example
is in exactly one slice of each key.
"""

from collections.abc import Sequence
from functools import cache

from datamodules.dialogue import LABELS
from evaluation.predictions import Prediction
from retort.reports.comparison import Comparison
from retort.reports.per_reply import ReplyStatistics
from retort.run.migrations.scores import migrated_labels
from retort.run.results import Results
from retort_core.errors import UserError
from retort_core.text import word_tokens

# Each key, with the title of its column.
SLICE_KEYS = {
    "turn": "Turn",
    "context_length": "Context tokens",
    "reference_length": "Reference tokens",
    "act": "Dialogue act",
    "emotion": "Emotion",
    "topic": "Topic",
}
_NUMERIC_KEYS = [key for key in SLICE_KEYS if key not in LABELS]
_UNKNOWN_LABEL = "unknown"
_MAX_SMALL_NUMBER = 4  # larger numbers are grouped into ranges that end at powers of two


def add_slices(
    comparison: Comparison, runs: Sequence[Results], keys: Sequence[str], metrics: Sequence[str]
) -> None:
    """Add each key's slices to the comparison. A metric that has no value for each reply is left out."""
    statistics = ReplyStatistics(comparison, runs)
    slices = {key: _examples_by_slice(key, statistics, comparison.title) for key in keys}
    counts = {
        entry: [statistics.counts(run, metrics) for run in entry.distinct_runs]
        for entry in (comparison.against, *comparison.examined)
    }
    for key, by_name in slices.items():
        comparison.slices[key] = {
            name: comparison.slice_of(examples, statistics.dialogues, counts)
            for name, examples in by_name.items()
        }
    left_out = {
        comparison.metrics[name].title: None
        for entry, by_run in counts.items()
        for results, run_counts in zip(entry.results, by_run, strict=True)
        for name in metrics
        if name in results.scores["all"] and name not in run_counts.statistics
    }
    if left_out:
        comparison.notes.append(
            f"The slices leave out {', '.join(left_out)}, since the runs store no value for each reply."
        )


def _examples_by_slice(key: str, statistics: ReplyStatistics, title: str) -> dict[str, list[int]]:
    """Return the positions of each slice's examples, by the slice's name, in the order of a table's rows."""
    if key in LABELS:
        names = _labels(key, statistics, title)
        ordered = sorted(set(names), key=lambda name: (name == _UNKNOWN_LABEL, name))
    else:
        numbers = _numbers(key, statistics.examples)
        names = [_range_name(key, number) for number in numbers]
        ordered = [_range_name(key, number) for number in sorted(set(numbers))]
    slices: dict[str, list[int]] = {name: [] for name in ordered}
    for position, name in enumerate(names):
        slices[name].append(position)
    return slices


def _numbers(key: str, examples: Sequence[Prediction]) -> list[int]:
    @cache  # an utterance recurs in every later context of its dialogue
    def tokens(text: str) -> int:
        return len(word_tokens(text))

    if key == "turn":
        return [example.turn for example in examples]
    if key == "context_length":
        return [sum(map(tokens, example.context)) for example in examples]
    return [tokens(example.reference) for example in examples]


def _range_name(key: str, number: int) -> str:
    """Name the range that holds `number`. Ranges double (5 to 8, 9 to 16), to suit texts of any length."""
    if number <= _MAX_SMALL_NUMBER:
        return str(number) if key == "turn" else f"0 to {_MAX_SMALL_NUMBER}"
    end = 2 ** (number - 1).bit_length()
    return f"{end // 2 + 1} to {end}"


def _labels(kind: str, statistics: ReplyStatistics, title: str) -> list[str]:
    """Return each example's label of this kind, from the first run that has any."""
    reason = f"the examples of {title} have no {kind} labels"
    for run in statistics.runs:
        task = statistics.examples[0].task
        labels = migrated_labels(
            run.run, [row for row in run.predictions(run.systems[0]) if row.task == task]
        )
        if labels is None:
            reason = (
                f"{run.folder.path} is from an earlier release, whose predictions have no labels, "
                f"and it lacks its {run.folder.corpus.name}"
            )
        elif any(kind in known for known in labels):
            return [str(known.get(kind, _UNKNOWN_LABEL)) for known in labels]
    raise UserError(f"--slice {kind}: {reason}. You can slice by {', '.join(_NUMERIC_KEYS)}.")
