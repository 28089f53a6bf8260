"""Which examples go together. Nothing here depends on the number of devices but `share_out`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# Lengths within this factor count as equal. Finer classes pad less and leave less to shuffle.
_CLASS_RATIO = 1.2


class PassCosts(NamedTuple):
    """What decides how a step is split into forward and backward passes."""

    extra_pass: int = 100  # roughly the tokens of padding, per sequence, that cost as much as one more pass
    enough_tokens: int | None = None  # a larger pass takes more memory and is no faster
    most_tokens: int = 4096  # that fit in memory, unless data.device_tokens says
    target_weight: float = 1  # the source tokens that take as much memory as a target token and its logits

    def tokens(self, setting: int | None) -> int:
        return setting or self.most_tokens

    def weighed(self, lengths: np.ndarray) -> np.ndarray:
        """(sequences,): what each counts as in a pass's budget. Columns 1 and 3 of `lengths` are targets."""
        targets = lengths[:, 1::2].max(axis=1, initial=0)
        return np.maximum(lengths.max(axis=1), (self.target_weight * targets).astype(lengths.dtype))


def length_classes(lengths: np.ndarray) -> np.ndarray:
    return np.ceil(np.log(lengths) / np.log(_CLASS_RATIO)).astype(np.int64)


def length_cells(lengths: np.ndarray) -> np.ndarray:
    """A sort key for (examples, sequences) lengths under which neighbours are alike in every sequence.

    The grid of length classes is walked like a snake, so that no step jumps from longest to shortest.
    """
    cells = np.zeros(len(lengths), np.int64)
    for column in length_classes(lengths).T:
        present, rank = np.unique(column, return_inverse=True)
        cells = np.unique(cells, return_inverse=True)[1]
        cells = cells * len(present) + np.where(cells % 2, len(present) - 1 - rank, rank)
    return cells


def cut_points(widths: np.ndarray, tokens: int, most_rows: int | None = None) -> list[int]:
    """Where to split a sequence of rows so that rows times the widest row stays within `tokens`."""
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
    """`rows` in batches of like length, the longest first so that a lack of memory shows at once.

    Those that have one number in `groups` stay together, and go by their longest source.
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
    """For each sequence, the place of one that starts with it and starts no longer one."""
    keys = [sequence.astype(np.int32).tobytes() for sequence in sequences]
    found, order = np.arange(len(keys)), sorted(range(len(keys)), key=keys.__getitem__, reverse=True)
    for longer, shorter in pairwise(order):
        if keys[longer].startswith(keys[shorter]):
            found[shorter] = found[longer]
    return found


class StepSampler:
    """The examples of each optimiser step, over all devices.

    A step's sources are alike in length; its targets are left to chance. Were they alike too, the mean over
    a step's tokens would weigh short replies most, and the model would learn to stop early.

    Each epoch shuffles the examples within their length class, and then the steps. The cuts between steps
    are made once, on each class's greatest length, so every epoch has the same number of steps.
    """

    def __init__(self, source_lengths: np.ndarray, size: int | None, tokens: int | None, seed: int) -> None:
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
        """Lightning calls this before each epoch, as for torch's DistributedSampler."""
        self.current_epoch = number

    def epoch(self, number: int) -> list[np.ndarray]:
        random = np.random.default_rng([self.seed, number])
        shuffled = random.permutation(len(self.classes))
        steps = np.split(shuffled[np.argsort(self.classes[shuffled], kind="stable")], self.cuts)
        return [steps[position] for position in random.permutation(len(steps))]


def share_out(
    step: np.ndarray, lengths: np.ndarray, rank: int, ranks: int, tokens: int, costs: PassCosts
) -> list[np.ndarray]:
    """One device's examples of a step, in batches of at most `tokens`.

    They are split further wherever that saves more padding than another pass costs.
    """
    rows = step[rank::ranks]
    groups = _tight_groups(rows, lengths, costs.extra_pass * lengths.shape[1]) if len(rows) else []
    return [
        part
        for group in groups
        for part in np.split(group, cut_points(costs.weighed(lengths[group]), tokens))
    ]


def _tight_groups(rows: np.ndarray, lengths: np.ndarray, batch_cost: float) -> list[np.ndarray]:
    if len(rows) == 1:
        return [rows]
    orders = rows[np.argsort(lengths[rows].T, axis=1, kind="stable")]
    sizes = np.arange(1, len(rows) + 1)
    # For each sequence's order, the padded size of the first i rows and of the last i rows.
    first, last = (
        np.maximum.accumulate(lengths[order], axis=1).sum(axis=2) * sizes
        for order in (orders, orders[:, ::-1])
    )
    when_split = first[:, :-1] + last[:, -2::-1]
    order, cut = np.unravel_index(when_split.argmin(), when_split.shape)
    if first[0, -1] - when_split[order, cut] <= batch_cost:
        return [orders[1]]
    halves = np.split(orders[order], [cut + 1])
    return [group for half in halves for group in _tight_groups(half, lengths, batch_cost)]


def hidden_labels(examples: int, kinds: int, rate: float, seed: int, epoch: int) -> np.ndarray:
    """(examples, kinds): which labels read as unknown. Each is hidden at `rate`.

    Half of that hides all of an example's labels at once, as in a real conversation.
    """
    random = np.random.default_rng([seed, epoch, 1])
    together = random.random((examples, 1), np.float32) < rate / 2
    return together | (random.random((examples, kinds), np.float32) < rate / (2 - rate))
