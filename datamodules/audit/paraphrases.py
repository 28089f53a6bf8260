"""Reworded copies, which share their rare words with a training dialogue but few of its 4-grams."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from datamodules.audit.terms import terms
from datamodules.dialogue import Dialogue

PARAPHRASE_COSINE = 0.5

# Up to this many training dialogues, every pair is compared. Beyond it, a held-out dialogue is looked up by
# its rarest words, as far as these visits go, and only its best matches are compared in full.
_EXACT_DIALOGUES = 20_000
_VISITS = 3_000
_MATCHES = 20
_CHUNK = 1024


class Likeness(NamedTuple):
    cosine: float
    closest: int | None  # index in train; None if no word is shared


def find_paraphrases(train: Sequence[Dialogue], held_out: Sequence[Dialogue]) -> list[Likeness]:
    """Each held-out dialogue's highest cosine with a training one, by TF-IDF over their words."""
    found = []
    for targets, cosines in _matches(*_counts(train, held_out)):
        best = int(cosines.argmax()) if len(cosines) else None
        found.append(
            Likeness(0.0, None) if best is None else Likeness(float(cosines[best]), int(targets[best]))
        )
    return found


def without_paraphrases(train: Sequence[Dialogue], held_out: Sequence[Dialogue]) -> list[Dialogue]:
    """The training dialogues, in order, without any that keeps a held-out dialogue from being novel."""
    (known, queries), kept = _counts(train, held_out), np.arange(len(train))
    while True:  # removing dialogues changes the words' weights
        alike = np.zeros(len(kept), bool)
        for targets, cosines in _matches(known[kept], queries):
            alike[targets[cosines >= PARAPHRASE_COSINE]] = True
        if not alike.any():
            return [train[index] for index in kept.tolist()]
        kept = kept[~alike]


def _counts(
    train: Sequence[Dialogue], held_out: Sequence[Dialogue]
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """(dialogues, words) for each of the two."""
    numbers: dict[str, int] = defaultdict(itertools.count().__next__)
    dialogues, chunks = [*train, *held_out], []
    for start in range(0, len(dialogues), _CHUNK):
        words = [terms(dialogue) for dialogue in dialogues[start : start + _CHUNK]]
        columns = np.fromiter(map(numbers.__getitem__, itertools.chain.from_iterable(words)), np.int32)
        starts = np.cumsum([0, *map(len, words)], dtype=np.int32)
        chunks.append(
            sparse.csr_array((np.ones(len(columns), np.float32), columns, starts), (len(words), len(numbers)))
        )
        chunks[-1].sum_duplicates()
    for chunk in chunks:
        chunk.resize(chunk.shape[0], len(numbers))
    counts = sparse.vstack(chunks, format="csr")
    chunks.clear()
    return counts[: len(train)], counts[len(train) :]


def _matches(known: sparse.csr_array, queries: sparse.csr_array) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each query, some rows of `known` with their cosines. It weighs `known` in place."""
    size = known.shape[0]
    frequency = np.bincount(known.indices, minlength=known.shape[1])
    # As scikit-learn has it, with smoothing. A word that training lacks counts for nothing.
    weights = np.where(frequency > 0, 1 + np.log((1 + size) / (1 + frequency)), 0).astype(np.float32)
    queries = queries.copy()
    for counts in (known, queries):
        _weigh(counts, weights)
    is_exact, holders = size <= _EXACT_DIALOGUES, known.T.tocsr()
    searched = queries if is_exact else _rarest(queries, frequency)
    for start in range(0, queries.shape[0], _CHUNK // 8):
        shared = searched[start : start + _CHUNK // 8] @ holders
        spans = itertools.pairwise(shared.indptr.tolist())
        matches = [(shared.indices[first:end], shared.data[first:end]) for first, end in spans]
        yield from (
            matches if is_exact else _best_in_full(matches, known, queries[start : start + len(matches)])
        )


def _best_in_full(
    matches: list[tuple[np.ndarray, np.ndarray]], known: sparse.csr_array, queries: sparse.csr_array
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    best = [
        np.sort(
            targets if len(targets) <= _MATCHES else targets[np.argpartition(-cosines, _MATCHES)[:_MATCHES]]
        )
        for targets, cosines in matches
    ]
    counts = np.array([len(targets) for targets in best])
    cosines = known[np.concatenate(best)].multiply(queries[np.arange(len(best)).repeat(counts)]).sum(axis=1)
    return zip(best, np.split(cosines, counts.cumsum()[:-1]), strict=True)


def _weigh(counts: sparse.csr_array, weights: np.ndarray) -> None:
    np.log(counts.data, out=counts.data)
    counts.data += 1
    counts.data *= weights[counts.indices]
    counts.eliminate_zeros()
    squares = sparse.csr_array((counts.data**2, counts.indices, counts.indptr), counts.shape)
    counts.data /= np.sqrt(squares.sum(axis=1)).repeat(np.diff(counts.indptr))


def _rarest(queries: sparse.csr_array, frequency: np.ndarray) -> sparse.csr_array:
    """Each query's rarest words, as many as its visits allow, and at least one."""
    rows, visits = np.arange(queries.shape[0]).repeat(np.diff(queries.indptr)), frequency[queries.indices]
    order = np.lexsort((visits, rows))
    before = visits[order].cumsum() - visits[order]
    before -= before[queries.indptr[rows]]
    rarest = queries.copy()
    rarest.data[order[(before > 0) & (before + visits[order] > _VISITS)]] = 0
    rarest.eliminate_zeros()
    return rarest
