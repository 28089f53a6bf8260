"""A search for dialogues that contain much of another dialogue, without comparing every pair.

Dialogues are compared by their word 4-grams. The 4-grams that occur in exactly the same dialogues are grouped
into one "phrase". A stock phrase is so common that sharing it is no sign of copying. Queries are the
dialogues to look up, and targets are the dialogues to search.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from datamodules.audit.grams import Integers, PhraseTable

# A phrase is a stock phrase if the number of target dialogues that contain it exceeds both limits.
STOCK_DIALOGUES = 20
STOCK_PERCENT = 1

# A phrase is common if more target dialogues than this contain it. Looking up every common phrase would make
# the search quadratic.
_COMMON_DIALOGUES = 200
_PAIRS_PER_BATCH = 2_000_000
_PAIRS_PER_RECOUNT = 100_000

Flags = NDArray[np.bool_]


def distinctive_grams(
    table: PhraseTable, rows: Integers, frequency: Integers, target_count: int
) -> sparse.csr_array:
    """Return a matrix (rows, phrases) of the number of 4-grams in each phrase that a row contains.

    Stock phrases are left out. `frequency` is the number of target dialogues that contain each phrase.
    """
    stock = (frequency > STOCK_DIALOGUES) & (100 * frequency > STOCK_PERCENT * target_count)
    phrases = table.has_phrase[rows]
    return _with_values(phrases, np.where(stock, 0, table.gram_counts)[phrases.indices])


class CopySearch:
    """A comparison of some rows of a PhraseTable (the queries) with other rows (the targets).

    A target is a copy of a query if it contains at least a fraction `threshold` of the query's 4-grams, not
    counting stock phrases. Results are indices into `queries` and `targets`.
    """

    def __init__(self, table: PhraseTable, queries: Integers, targets: Integers, threshold: float) -> None:
        self._targets = table.has_phrase[targets]
        self._inverted_index = self._targets.T.tocsr()  # (phrases, targets)
        self._frequency = np.diff(self._inverted_index.indptr).astype(np.int64)
        grams = distinctive_grams(table, queries, self._frequency, len(targets))
        sizes = grams.sum(axis=1)
        self.has_only_common_phrases: Flags = sizes == 0  # the queries that have only stock phrases
        self._sizes = sizes.clip(min=1)
        # The fewest shared 4-grams that make a copy. This is a ceiling that is safe from rounding errors.
        self._needed = np.floor(threshold * self._sizes).astype(np.int32)
        self._needed += self._needed / self._sizes < threshold

        # The most common phrases are deferred: they are counted only for the pairs that rarer phrases find.
        deferred = self._entries_to_defer(grams)
        self._searched = _with_values(grams, grams.data * ~deferred)
        self._deferred = _with_values(grams, grams.data * deferred)
        self._deferred_sizes = self._deferred.sum(axis=1).astype(np.int32)

    def copies(self) -> Iterator[tuple[Integers, Integers]]:
        """Yield batches of (queries, targets) in which each target is a copy of its query."""
        for rows, shared in self._batches():
            queries, targets, counts = _at_least(
                shared, rows, self._needed[rows] - self._deferred_sizes[rows]
            )
            unsure = counts < self._needed[queries]
            counts[unsure] += self._deferred_counts(queries[unsure], targets[unsure])
            is_copy = counts >= self._needed[queries]
            yield queries[is_copy], targets[is_copy]

    def closest(self) -> tuple[Integers, NDArray[np.floating]]:
        """Return each query's closest target, or -1, and the share of 4-grams that they have in common.

        The result is exact for copies, and may be approximate otherwise.
        """
        closest, shares = np.full(len(self._sizes), -1), np.zeros(len(self._sizes))
        for rows, shared in self._batches():
            highest = _row_maxima(shared)
            queries, targets, counts = _at_least(shared, rows, highest - self._deferred_sizes[rows])
            keep = counts + self._deferred_sizes[queries] >= self._needed[queries]
            keep |= _best_of_each_query(queries, targets, counts)
            queries, targets, counts = queries[keep], targets[keep], counts[keep]
            counts += self._deferred_counts(queries, targets)
            best = _best_of_each_query(queries, targets, counts)
            closest[queries[best]] = targets[best]
            shares[queries[best]] = counts[best] / self._sizes[queries[best]]
        return closest, shares

    def visits(self) -> Integers:
        """Return each query's search cost: the number of matches between its searched phrases and targets."""
        return _with_values(self._searched, self._frequency[self._searched.indices]).sum(axis=1)

    def _batches(self) -> Iterator[tuple[Integers, sparse.csr_array]]:
        """Yield batches of queries, with the number of searched 4-grams that each shares with each target."""
        starts = np.flatnonzero(np.diff(self.visits().cumsum() // _PAIRS_PER_BATCH, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(self._sizes)], strict=False):
            shared = self._searched[start:stop] @ self._inverted_index
            if shared.nnz:
                yield np.arange(start, stop), shared

    def _entries_to_defer(self, grams: sparse.csr_array) -> Flags:
        """Flag the entries of `grams` to defer: each query's most common phrases.

        The deferred phrases make up at most half of the 4-grams that a copy needs, so the search still finds
        every copy through the other half.
        """
        frequency = self._frequency[grams.indices]
        common = np.flatnonzero(frequency > _COMMON_DIALOGUES)
        rows = np.searchsorted(grams.indptr, common, side="right") - 1
        common = common[np.lexsort((-frequency[common], rows))]
        running = np.concatenate([[0], grams.data[common].cumsum()])
        within_row = running[1:] - running[np.searchsorted(rows, rows)]
        deferred = np.zeros(grams.nnz, bool)
        deferred[common[within_row <= self._needed[rows] // 2]] = True
        return deferred

    def _deferred_counts(self, queries: Integers, targets: Integers) -> Integers:
        counts = np.zeros(len(queries), np.int32)
        pending = np.flatnonzero(self._deferred_sizes[queries])
        for start in range(0, len(pending), _PAIRS_PER_RECOUNT):
            part = pending[start : start + _PAIRS_PER_RECOUNT]
            counts[part] = self._deferred[queries[part]].multiply(self._targets[targets[part]]).sum(axis=1)
        return counts


def _at_least(
    shared: sparse.csr_array, rows: Integers, minimums: Integers
) -> tuple[Integers, Integers, Integers]:
    """Return the query, target and count of each entry that reaches its row's minimum, grouped by query."""
    entries = np.flatnonzero(shared.data >= minimums.repeat(np.diff(shared.indptr)))
    per_row = np.diff(np.searchsorted(entries, shared.indptr))
    return rows.repeat(per_row), shared.indices[entries], shared.data[entries]


def _row_maxima(matrix: sparse.csr_array) -> Integers:
    """Return each row's maximum. SciPy's `max` is slower, because it sorts every row first."""
    filled = np.flatnonzero(np.diff(matrix.indptr))
    maxima = np.zeros(matrix.shape[0], matrix.dtype)
    maxima[filled] = np.maximum.reduceat(matrix.data, matrix.indptr[filled])
    return maxima


def _best_of_each_query(queries: Integers, targets: Integers, counts: Integers) -> Flags:
    """Flag each query's entry with the highest count. The first target wins a tie."""
    starts = np.flatnonzero(np.diff(queries, prepend=-1))
    ranks = (counts.astype(np.int64) << 32) - targets
    return ranks == np.maximum.reduceat(ranks, starts).repeat(np.diff(starts, append=len(queries)))


def _with_values(matrix: sparse.csr_array, values: Integers) -> sparse.csr_array:
    """Return a copy of `matrix` with new values in its entries, dropping the zeros."""
    result = sparse.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape, copy=True)
    result.eliminate_zeros()
    return result
