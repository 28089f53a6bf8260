"""The overlap audit: which held-out dialogues are near copies of training ones.

Such a near copy is called leaked, and any other held-out dialogue is clean. Stock phrases do not count
towards the overlap. They are the 4-grams that too many training dialogues contain to be a sign of copying.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.audit.copy_search import CopySearch
from datamodules.audit.grams import PhraseTable
from datamodules.dialogue import Dialogue
from retort_core.errors import require

LEAK_THRESHOLD = 0.25


@dataclass(frozen=True, slots=True)
class Overlap:
    """The largest share of a held-out dialogue's 4-grams that a single training dialogue contains.

    A dialogue that has only stock phrases contains nothing new, so it counts as leaked. It has a share of 1
    and no closest dialogue.
    """

    share: float
    closest: int | None  # index in train, the lowest in a tie; None if no 4-gram is shared
    leaked: bool


def find_overlaps(
    train: Sequence[Dialogue], held_out: Sequence[Dialogue], threshold: float = LEAK_THRESHOLD
) -> list[Overlap]:
    """Return an Overlap for each held-out dialogue.

    The `leaked` flags and the shares of leaked dialogues are exact. With more than 20,000 training dialogues,
    a clean dialogue's share may be too low, because the search for its closest match skips common phrases.
    """
    _check_threshold(threshold)
    if not held_out:
        return []
    table = PhraseTable.build(held_out, train)
    search = CopySearch(table, np.arange(len(held_out)), len(held_out) + np.arange(len(train)), threshold)
    closest, shares = search.closest()
    shares[search.has_only_common_phrases] = 1.0
    return [
        Overlap(share, None if index < 0 else index, share >= threshold)
        for share, index in zip(shares.tolist(), closest.tolist(), strict=True)
    ]


def deduplicate(
    train: Sequence[Dialogue], held_out: Sequence[Dialogue], threshold: float = LEAK_THRESHOLD
) -> list[Dialogue]:
    """Return the training dialogues, in order, except those that make a held-out dialogue leaked."""
    _check_threshold(threshold)
    if not held_out:
        return list(train)
    table = PhraseTable.build(held_out, train)
    kept = np.arange(len(train))
    while True:  # removing dialogues changes the set of stock phrases, and that can uncover further leaks
        leaking = np.zeros(len(kept), bool)
        for _, copies in CopySearch(
            table, np.arange(len(held_out)), len(held_out) + kept, threshold
        ).copies():
            leaking[copies] = True
        if not leaking.any():
            return [train[index] for index in kept.tolist()]
        kept = kept[~leaking]


def _check_threshold(threshold: float) -> None:
    require(0 < threshold <= 1, "data.leak_threshold", threshold, "above 0 and at most 1")
