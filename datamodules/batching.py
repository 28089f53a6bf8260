"""Grouping of examples into steps and batches. Only `share_out` depends on the number of devices.

A step is one optimiser step. Each device runs its share of the step as one or more batches, and each batch
takes one pass through the model. A row is an index into `lengths`, whose columns are the token counts of the
source, the target and any extra training inputs.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# Lengths within this factor of each other form a bucket, called a length class. Finer classes need less
# padding but allow less shuffling.
_CLASS_RATIO = 1.2


class PassCosts(NamedTuple):
    """The costs and limits that decide how a step is split into forward and backward passes."""

    extra_pass: int = 100  # the overhead of one more pass, in padding tokens per column of `lengths`
    enough_tokens: int | None = None  # beyond this many tokens, a pass takes more memory and is no faster
    most_tokens: int = 4096  # the tokens that fit in memory; data.device_tokens overrides this
    target_weight: float = 1  # the memory of a target token and its logits, measured in source tokens

    def tokens(self, setting: int | None) -> int:
        """Return the token budget of one pass. `setting` is the value of `data.device_tokens`."""
        return setting or self.most_tokens

    def weighed(self, lengths: np.ndarray) -> np.ndarray:
        """Return how many tokens each row counts for in a pass's token budget.

        Column 1 of `lengths` is the target. Column 3, if present, is the backward direction's target.
        """
        targets = lengths[:, 1::2].max(axis=1, initial=0)
        return np.maximum(lengths.max(axis=1), (self.target_weight * targets).astype(lengths.dtype))


def length_classes(lengths: np.ndarray) -> np.ndarray:
    return np.ceil(np.log(lengths) / np.log(_CLASS_RATIO)).astype(np.int64)


def length_cells(lengths: np.ndarray) -> np.ndarray:
    """Return a sort key that puts examples of similar lengths next to each other.

    The key orders by the first column's length class, then by the second's, and so on. Later columns ascend
    and descend in turn, so the order never jumps from the longest class to the shortest.
    """
    cells = np.zeros(len(lengths), np.int64)
    for column in length_classes(lengths).T:
        present, rank = np.unique(column, return_inverse=True)
        cells = np.unique(cells, return_inverse=True)[1]
        cells = cells * len(present) + np.where(cells % 2, len(present) - 1 - rank, rank)
    return cells


def cut_points(widths: np.ndarray, tokens: int, most_rows: int | None = None) -> list[int]:
    """Return where to split the rows of these `widths` so that each part, padded, has at most `tokens`."""
    points, start = [], 0
    while start < len(widths):
        fitting = max(1, min(tokens // int(widths[start]), most_rows or len(widths)))
        widest = np.maximum.accumulate(widths[start : start + fitting])
        start += max(1, int((widest * np.arange(1, len(widest) + 1) <= tokens).sum()))
        points.append(start)
    return points[:-1]


def sorted_batches(
    rows: np.ndarray,
    lengths: np.ndarray,
    tokens: int,
    most_rows: int | None = None,
    costs: PassCosts = PassCosts(),  # noqa: B008 (a tuple)
    groups: np.ndarray | None = None,
) -> list[np.ndarray]:
    """Split `rows` into batches of similar length.

    The longest batch comes first, so that an out-of-memory error occurs at once. Rows with the same number in
    `groups` stay adjacent, and a group is sorted by its longest source.
    """
    if not len(rows):
        return []
    if groups is None:
        rows = rows[np.argsort(-length_cells(lengths[rows]), kind="stable")]
    else:
        longest = np.zeros(groups.max() + 1, np.int64)
        np.maximum.at(longest, groups, lengths[rows, 0])
        rows = rows[np.lexsort((-lengths[rows, 0], groups, -longest[groups]))]
    return np.split(rows, cut_points(costs.weighed(lengths[rows]), tokens, most_rows))


def holders(sequences: Sequence[np.ndarray]) -> np.ndarray:
    """Return, for each sequence, the index of its holder: a sequence that has it as a prefix.

    A holder is not itself a prefix of any longer sequence. A sequence may be its own holder.
    """
    keys = [sequence.astype(np.int32).tobytes() for sequence in sequences]
    holder, order = np.arange(len(keys)), sorted(range(len(keys)), key=keys.__getitem__, reverse=True)
    for longer, shorter in pairwise(order):
        if keys[longer].startswith(keys[shorter]):
            holder[shorter] = holder[longer]
    return holder


class StepSampler:
    """A sampler of the examples in each optimiser step, over all devices.

    A step's sources have similar lengths, but its targets have random lengths. If the targets were grouped by
    length too, the mean over a step's tokens would give short replies the most weight, and the model would
    learn to stop early.

    Each epoch shuffles the examples within their length class, and then shuffles the steps. The step
    boundaries are computed once, from each class's greatest length, so every epoch has the same number of
    steps.
    """

    def __init__(self, source_lengths: np.ndarray, size: int | None, tokens: int | None, seed: int) -> None:
        """Give each step `size` examples or, if `size` is None, about `tokens` padded source tokens."""
        self.seed, self.current_epoch = seed, 0
        self.classes = length_classes(source_lengths)
        if size is not None:
            self.cuts = list(range(size, len(source_lengths), size))
        else:
            assert tokens is not None
            longest = np.zeros(self.classes.max() + 1, np.int64)
            np.maximum.at(longest, self.classes, source_lengths)
            self.cuts = cut_points(longest[np.sort(self.classes)], tokens)

    def __len__(self) -> int:
        return len(self.cuts) + 1

    def set_epoch(self, number: int) -> None:
        """Set the epoch. Lightning calls this before each epoch, as it does for a DistributedSampler."""
        self.current_epoch = number

    def epoch(self, number: int) -> list[np.ndarray]:
        """Return the rows of each step in this epoch."""
        random = np.random.default_rng([self.seed, number])
        shuffled = random.permutation(len(self.classes))
        steps = np.split(shuffled[np.argsort(self.classes[shuffled], kind="stable")], self.cuts)
        return [steps[position] for position in random.permutation(len(steps))]


def share_out(
    step: np.ndarray, lengths: np.ndarray, rank: int, ranks: int, tokens: int, costs: PassCosts
) -> list[np.ndarray]:
    """Return one device's examples of a step, in batches of at most `tokens` tokens.

    A batch is split further if the saving in padding outweighs the overhead of an extra pass.
    """
    rows = step[rank::ranks]
    groups = tight_groups(rows, lengths, costs.extra_pass * lengths.shape[1]) if len(rows) else []
    return [
        part
        for group in groups
        for part in np.split(group, cut_points(costs.weighed(lengths[group]), tokens))
    ]


def tight_groups(rows: np.ndarray, lengths: np.ndarray, batch_cost: float) -> list[np.ndarray]:
    """Split the rows in two, recursively, while a split saves more than `batch_cost` padding tokens."""
    if len(rows) == 1:
        return [rows]
    orders = rows[np.argsort(lengths[rows].T, axis=1, kind="stable")]
    sizes = np.arange(1, len(rows) + 1)
    # Sorted by each column of `lengths`: the padded size of the first i rows, and of the last i rows.
    first, last = (
        np.maximum.accumulate(lengths[order], axis=1).sum(axis=2) * sizes
        for order in (orders, orders[:, ::-1])
    )
    size_if_split = first[:, :-1] + last[:, -2::-1]
    order, cut = np.unravel_index(size_if_split.argmin(), size_if_split.shape)
    if first[0, -1] - size_if_split[order, cut] <= batch_cost:
        return [orders[min(1, len(orders) - 1)]]  # sorted by target length, if there are targets
    halves = np.split(orders[order], [cut + 1])
    return [group for half in halves for group in tight_groups(half, lengths, batch_cost)]


def hidden_labels(examples: int, kinds: int, rate: float, seed: int, epoch: int) -> np.ndarray:
    """Return a mask (examples, kinds) of the labels that label dropout hides, each with probability `rate`.

    The kinds of label are topic, act and emotion. With probability `rate / 2`, all of an example's labels are
    hidden together, because a chat with a user has no labels at all. Labels are also hidden independently, at
    the rate that brings the total to `rate`.
    """
    random = np.random.default_rng([seed, epoch, 1])
    together = random.random((examples, 1), np.float32) < rate / 2
    return together | (random.random((examples, kinds), np.float32) < rate / (2 - rate))
