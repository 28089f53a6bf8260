"""Which examples go together. Nothing here depends on the number of devices but `share_out`."""

import numpy as np

# Lengths within this factor count as equal. Finer classes pad less and leave less to shuffle.
_CLASS_RATIO = 1.2


def length_classes(lengths: np.ndarray) -> np.ndarray:
    return np.ceil(np.log(lengths) / np.log(_CLASS_RATIO)).astype(np.int64)


def length_cells(lengths: np.ndarray) -> np.ndarray:
    """A sort key for (examples, sequences) lengths under which neighbours are alike in every sequence.

    The grid of length classes is walked like a snake, so that no step jumps from longest to shortest.
    """
    classes = length_classes(lengths)
    cells = np.zeros(len(lengths), np.int64)
    for number, column in enumerate(classes.T):
        # Past two sequences, fine classes would leave about one example to a cell.
        column = column // 2 if classes.shape[1] > 2 and number > 0 else column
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
    rows: np.ndarray, lengths: np.ndarray, tokens: int, most_rows: int | None = None
) -> list[np.ndarray]:
    """`rows` in batches of like length, the longest first so that a lack of memory shows at once."""
    if not len(rows):
        return []
    rows = rows[np.argsort(-length_cells(lengths[rows]), kind="stable")]
    return np.split(rows, cut_points(lengths[rows].max(axis=1), tokens, most_rows))


class StepSampler:
    """The examples of each optimiser step, over all devices.

    Each epoch shuffles the examples within their length cell, and then the steps. The cuts between steps
    are made once, on each cell's greatest length, so every epoch has the same number of steps.
    """

    def __init__(self, lengths: np.ndarray, size: int | None, tokens: int | None, seed: int) -> None:
        self.seed = seed
        self.cells = np.unique(length_cells(lengths), return_inverse=True)[1]
        if size is not None:
            self.cuts = list(range(size, len(lengths), size))
        else:
            assert tokens is not None
            widest = np.zeros(self.cells.max() + 1, np.int64)
            np.maximum.at(widest, self.cells, lengths.max(axis=1))
            self.cuts = cut_points(widest[np.sort(self.cells)], tokens)

    def __len__(self) -> int:
        return len(self.cuts) + 1

    def epoch(self, number: int) -> list[np.ndarray]:
        random = np.random.default_rng([self.seed, number])
        shuffled = random.permutation(len(self.cells))
        steps = np.split(shuffled[np.argsort(self.cells[shuffled], kind="stable")], self.cuts)
        return [steps[position] for position in random.permutation(len(steps))]


def share_out(step: np.ndarray, widths: np.ndarray, rank: int, ranks: int, tokens: int) -> list[np.ndarray]:
    """One device's examples of a step, in as many batches as its memory budget requires."""
    rows = step[rank::ranks]
    return np.split(rows, cut_points(widths[rows], tokens)) if len(rows) else []


def hidden_labels(examples: int, kinds: int, rate: float, seed: int, epoch: int) -> np.ndarray:
    """(examples, kinds): which labels read as unknown. Each is hidden at `rate`.

    Half of that hides all of an example's labels at once, as in a real conversation.
    """
    random = np.random.default_rng([seed, epoch, 1])
    together = random.random((examples, 1), np.float32) < rate / 2
    return together | (random.random((examples, kinds), np.float32) < rate / (2 - rate))
