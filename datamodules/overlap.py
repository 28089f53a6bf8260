"""The overlap audit: which held-out dialogues are near copies of training ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from datamodules.dialogue import Dialogue
from datamodules.grams import Integers, PhraseTable
from retort_core.errors import require

LEAK_THRESHOLD = 0.25
# A stock phrase is in more training dialogues than both of these.
STOCK_DIALOGUES = 20
STOCK_PERCENT = 1

# Visiting every dialogue that has a phrase more common than this would make the search quadratic.
_COMMON_DIALOGUES = 200
_PAIRS_PER_BATCH = 2_000_000
_PAIRS_PER_RECOUNT = 100_000


@dataclass(frozen=True, slots=True)
class Overlap:
    """How much of a held-out dialogue one training dialogue holds.

    A dialogue made of stock phrases alone is leaked, with share 1 and no closest dialogue.
    """

    share: float
    closest: int | None  # index in train, the lowest of equals; None if no gram is shared
    leaked: bool


def find_overlaps(
    train: Sequence[Dialogue], held_out: Sequence[Dialogue], threshold: float = LEAK_THRESHOLD
) -> list[Overlap]:
    """One Overlap per held-out dialogue.

    Verdicts and the shares of leaked dialogues are exact. Past 20,000 training dialogues, the share of a
    clean one is that of the dialogue that matches its rarer phrases best, which may not be the highest.
    """
    _check(threshold)
    if not held_out:
        return []
    table = PhraseTable.build(held_out, train)
    search = CopySearch(table, np.arange(len(held_out)), len(held_out) + np.arange(len(train)), threshold)
    shares = search.stock_only.astype(float)
    closest = np.full(len(held_out), -1)
    for pairs in search.pairs():
        best = pairs.best_of_each_query()
        shares[pairs.queries[best]] = pairs.shares[best]
        closest[pairs.queries[best]] = pairs.targets[best]
    return [
        Overlap(share, None if index < 0 else index, share >= threshold)
        for share, index in zip(shares.tolist(), closest.tolist(), strict=True)
    ]


def deduplicate(
    train: Sequence[Dialogue], held_out: Sequence[Dialogue], threshold: float = LEAK_THRESHOLD
) -> list[Dialogue]:
    """The training dialogues, in order, without any that makes a held-out dialogue leaked."""
    _check(threshold)
    if not held_out:
        return list(train)
    table = PhraseTable.build(held_out, train)
    kept = np.arange(len(train))
    while True:  # removing dialogues changes which phrases are stock, and that can uncover further leaks
        leaking = np.zeros(len(kept), bool)
        for pairs in CopySearch(table, np.arange(len(held_out)), len(held_out) + kept, threshold).pairs():
            leaking[pairs.targets[pairs.shares >= threshold]] = True
        if not leaking.any():
            return [train[index] for index in kept.tolist()]
        kept = kept[~leaking]


def _check(threshold: float) -> None:
    require(0 < threshold <= 1, "data.leak_threshold", threshold, "above 0 and at most 1")


@dataclass(frozen=True)
class Pairs:
    """Positions among a search's queries and targets, grouped by query."""

    queries: Integers
    targets: Integers
    shares: NDArray[np.floating]  # of the query's grams, stock phrases aside, that the target has

    def best_of_each_query(self) -> NDArray[np.bool_]:
        starts = np.flatnonzero(np.diff(self.queries, prepend=-1))
        lengths = np.diff(starts, append=len(self.queries))
        highest = self.shares == np.maximum.reduceat(self.shares, starts).repeat(lengths)
        contenders = np.where(highest, self.targets, np.iinfo(self.targets.dtype).max)
        return contenders == np.minimum.reduceat(contenders, starts).repeat(lengths)


class CopySearch:
    """Finds, for some rows of a PhraseTable, the rows among `targets` that hold much of them."""

    def __init__(self, table: PhraseTable, queries: Integers, targets: Integers, threshold: float) -> None:
        self._threshold = threshold
        self._targets = table.has_phrase[targets]
        self._holders = self._targets.T.tocsr()
        self._frequency = np.diff(self._holders.indptr).astype(np.int64)
        stock = (self._frequency > STOCK_DIALOGUES) & (100 * self._frequency > STOCK_PERCENT * len(targets))

        grams = table.has_phrase[queries]
        grams = _with_values(grams, np.where(stock, 0, table.gram_counts)[grams.indices])
        self._sizes = grams.sum(axis=1)
        self.stock_only: NDArray[np.bool_] = self._sizes == 0

        deferred = self._commonest(grams)
        self._searched = _with_values(grams, grams.data * ~deferred)
        self._deferred = _with_values(grams, grams.data * deferred)
        self._deferred_sizes = self._deferred.sum(axis=1)

    def pairs(self) -> Iterator[Pairs]:
        """In batches of whole queries: every pair that reaches the threshold, and each query's best match."""
        visits = _with_values(self._searched, self._frequency[self._searched.indices]).sum(axis=1)
        batch_starts = np.flatnonzero(np.diff(visits.cumsum() // _PAIRS_PER_BATCH, prepend=-1)).tolist()
        for start, stop in zip(batch_starts, [*batch_starts[1:], len(visits)], strict=False):
            shared = (self._searched[start:stop] @ self._holders).tocoo()
            if shared.nnz:
                yield self._settle(shared.row + start, shared.col, shared.data)

    def _commonest(self, grams: sparse.csr_array) -> NDArray[np.bool_]:
        """The entries to leave out of the search: each query's commonest, up to half the threshold.

        A target that reaches the threshold still has the other half among the phrases that are searched.
        """
        frequency = self._frequency[grams.indices]
        common = np.flatnonzero(frequency > _COMMON_DIALOGUES)
        rows = np.searchsorted(grams.indptr, common, side="right") - 1
        common = common[np.lexsort((-frequency[common], rows))]
        running = np.concatenate([[0], grams.data[common].cumsum()])
        within_row = running[1:] - running[np.searchsorted(rows, rows)]
        deferred = np.zeros(grams.nnz, bool)
        deferred[common[within_row <= self._sizes[rows] * self._threshold / 2]] = True
        return deferred

    def _settle(self, queries: Integers, targets: Integers, counts: Integers) -> Pairs:
        """Keeps the pairs that can matter, and adds the deferred phrases to their counts."""
        sizes = self._sizes[queries]
        keep = (counts + self._deferred_sizes[queries]) / sizes >= self._threshold
        keep |= Pairs(queries, targets, counts / sizes).best_of_each_query()
        queries, targets, counts = queries[keep], targets[keep], counts[keep]
        incomplete = np.flatnonzero(self._deferred_sizes[queries])
        for start in range(0, len(incomplete), _PAIRS_PER_RECOUNT):
            part = incomplete[start : start + _PAIRS_PER_RECOUNT]
            counts[part] += self._deferred[queries[part]].multiply(self._targets[targets[part]]).sum(axis=1)
        return Pairs(queries, targets, counts / sizes[keep])


def _with_values(matrix: sparse.csr_array, values: Integers) -> sparse.csr_array:
    """`matrix` with new values in its entries, and without those that become zero."""
    result = sparse.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape, copy=True)
    result.eliminate_zeros()
    return result
