"""Carves the splits that a corpus does not bring, by seed, with near copies on one side."""

import logging
import random

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from datamodules.audit.copy_search import CopySearch
from datamodules.audit.grams import Integers, PhraseTable
from datamodules.audit.overlap import LEAK_THRESHOLD
from datamodules.dialogue import SPLITS, Corpus, Dialogue
from retort_core.errors import UserError

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 5_000
# Only this many dialogues are considered for holding out, which keeps the search for their copies linear.
MAX_CANDIDATES = 50_000

_TRAIN = 0  # a dialogue's side; 1 and 2 are the carved splits


def complete_splits(
    found: dict[str, list[Dialogue]], seed: int, source: str, for_testing: bool = False
) -> Corpus:
    """All three splits. The missing ones come out of the first of train, valid and test that was found.

    `for_testing` leaves a lone split whole, as the test split.
    """
    if for_testing and len(found) == 1:
        return Corpus({"train": [], "valid": [], "test": next(iter(found.values()))})
    missing = [split for split in SPLITS if split not in found]
    if not missing:
        return Corpus({split: found[split] for split in SPLITS})
    donor = next(split for split in SPLITS if split in found)
    carved = [split for split in SPLITS[1:] if split in missing or split == donor]
    pool = found[donor]
    if len(pool) <= len(carved):
        raise UserError(
            f"{source} has too few dialogues ({len(pool)}) to carve the missing {' and '.join(missing)} from."
            + " If it is one long chat, data.pause divides it." * (len(pool) == 1)
        )

    # Of Python's and NumPy's generators, only `random()` is promised to stay the same across versions.
    generator = random.Random(seed)
    order = np.argsort([generator.random() for _ in pool], kind="stable")
    size = min(MAX_HELD_OUT, max(1, round(len(pool) * HELD_OUT_SHARE)))
    sides = _sides_keeping_copies_together([pool[index] for index in order.tolist()], len(carved), size)
    counts = np.bincount(sides, minlength=len(carved) + 1)
    kept_together = counts[_TRAIN] > 0 and 4 * counts[1:].min() >= size
    if not kept_together:
        sides[:] = _TRAIN
        sides[: size * len(carved)] = np.arange(1, len(carved) + 1).repeat(size)

    splits = dict(found)
    for side, split in enumerate(["train", *carved]):
        splits[split] = [pool[index] for index in np.sort(order[sides == side]).tolist()]
    sizes = ", ".join(f"{split} {len(splits[split]):,}" for split in ["train", *carved])
    origin = "its dialogues" if len(found) == 1 else f"its {donor} dialogues"
    note = (
        f"The corpus has no {' or '.join(missing)} split, so {origin} were divided by seed {seed}: {sizes}. "
    )
    if kept_together:
        note += "Near copies were kept on one side."
    else:
        note += "Too many are near copies of each other to keep them on one side, so expect leaks."
    log.log(logging.INFO if kept_together else logging.WARNING, "%s", note)
    return Corpus({split: splits[split] for split in SPLITS}, [note])


def _sides_keeping_copies_together(shuffled: list[Dialogue], carved: int, size: int) -> Integers:
    """Deals whole groups of near copies to each carved split until it has `size` dialogues."""
    candidates = min(len(shuffled), MAX_CANDIDATES)
    table = PhraseTable.build(shuffled[:candidates], shuffled[candidates:])
    search = CopySearch(table, np.arange(candidates), np.arange(len(shuffled)), LEAK_THRESHOLD)
    groups = _groups_of_copies(search, len(shuffled))

    group_sizes = np.bincount(groups)
    available = np.ones(len(group_sizes), bool)
    available[groups[candidates:]] = False
    available[groups[:candidates][search.stock_only]] = False
    del search
    group_sides = np.full(len(group_sizes), _TRAIN)
    room = dict.fromkeys(range(1, carved + 1), size)
    for group in dict.fromkeys(groups[:candidates].tolist()):
        side = max(room, key=room.__getitem__)
        # An empty split takes a group that is a little too large, or a tiny corpus could fill none.
        if available[group] and group_sizes[group] <= (2 * size if room[side] == size else room[side]):
            group_sides[group] = side
            room[side] -= group_sizes[group]

    # The audit judges stock phrases by the training split alone, so it can see copies that grouping did not.
    while (held_out := np.flatnonzero(group_sides[groups] != _TRAIN)).size:
        audit = CopySearch(table, held_out, np.flatnonzero(group_sides[groups] == _TRAIN), LEAK_THRESHOLD)
        leaked = audit.stock_only | (audit.closest()[1] >= LEAK_THRESHOLD)
        if not leaked.any():
            break
        group_sides[groups[held_out[leaked]]] = _TRAIN
    return group_sides[groups]


def _groups_of_copies(search: CopySearch, count: int) -> Integers:
    """A group number for each dialogue, shared by all that a chain of near copies joins."""
    groups = np.arange(count)
    for queries, copies in search.copies():
        left, right = groups[queries], groups[copies]
        apart = left != right
        if apart.any():
            links = sparse.coo_array(
                (np.ones(apart.sum(), bool), (left[apart], right[apart])), (count, count)
            )
            groups = connected_components(links, directed=False)[1][groups]
    return groups
