"""Text formatting that all output formats share.

The examples have four subsets: `all` divides into `leaked` and `clean`, and `novel` is a part of `clean`.
"""

from collections.abc import Callable, Mapping, Sequence

from rich.text import Text

from datamodules.settings import SPLIT_TITLES
from retort_core.terminal import visible


def subset_meanings(split: str) -> dict[str, str]:
    """Return the dialogues that each subset holds, in words. `split` is `test` or `valid`."""
    dialogues = f"{SPLIT_TITLES[split]} dialogues"
    return {
        "novel": f"{dialogues} that neither copy nor paraphrase training data",
        "clean": f"{dialogues} that do not copy training data, but may paraphrase it",
        "leaked": f"{dialogues} that nearly copy training data",
    }


def with_split(title: str, split: str) -> str:
    """Mark the title of validation scores, so that a reader cannot take them for test scores."""
    return f"{title} (validation split)" if split == "valid" else title


def score_text(score: float | None) -> str:
    """Format a score with two decimals, or with one if its magnitude is 100 or more. None gives a blank."""
    if score is None:
        return ""
    return f"{score:z.1f}" if abs(score) >= 99.995 else f"{score:z.2f}"


def gap_text(gap: float) -> str:
    return f"+{score_text(gap)}" if gap >= 0.005 else score_text(gap)


def interval_text(interval: tuple[float, float], end_text: Callable[[float], str] = score_text) -> str:
    """Format an interval with "to", since a dash is hard to read beside a minus sign."""
    return " to ".join(map(end_text, interval))


def p_value_text(p_value: float | None) -> str:
    return "" if p_value is None else "<.001" if p_value < 0.0005 else f"{p_value:.3f}"


def plain(text: str, style: str = "") -> Text:
    """Return text in which rich reads no markup and no emoji codes."""
    return Text(visible(text), style=style)


def distinct_subsets(sizes: Mapping[str, int], wanted: Sequence[str]) -> list[str]:
    """Return the wanted subsets that have examples, skipping any that only repeats an earlier superset."""
    shown: list[str] = []
    for subset in wanted:
        if subset in sizes and not any(_fills_superset(subset, superset, sizes) for superset in shown):
            shown.append(subset)
    return shown


def subset_title(subset: str, sizes: Mapping[str, int]) -> str:
    """Return a table's title, which also names the narrowest subset that holds the same examples."""
    for narrower in ("novel", "clean", "leaked"):
        if narrower in sizes and _fills_superset(narrower, subset, sizes):
            return f"{examples_text(subset, sizes)} (every one is {narrower})"
    return examples_text(subset, sizes)


def examples_text(subset: str, sizes: Mapping[str, int]) -> str:
    return f"all {sizes[subset]:,} examples" if subset == "all" else f"{sizes[subset]:,} {subset} examples"


def subset_definition(subset: str, split: str = "test") -> str:
    """Return the sentence that defines a subset in a table's legend. The subset `all` needs none."""
    meaning = subset_meanings(split).get(subset)
    return f"{subset.capitalize()} examples come from {meaning}." if meaning else ""


def _fills_superset(subset: str, superset: str, sizes: Mapping[str, int]) -> bool:
    """Return whether `subset` is part of `superset` and has all of its examples."""
    is_within = subset != superset and (superset == "all" or (subset, superset) == ("novel", "clean"))
    return is_within and sizes[subset] == sizes[superset]


def spaced_positions(length: int, count: int) -> list[int]:
    """Return at most `count` evenly spaced positions in a list."""
    count = min(count, length)
    return [(2 * index + 1) * length // (2 * count) for index in range(count)]


def duration_text(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} h"


def bytes_text(count: float) -> str:
    return f"{count / 1e6:.0f} MB" if count < 1e9 else f"{count / 1e9:,.1f} GB"
