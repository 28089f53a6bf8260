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

# The search may skip words that more training dialogues than this have, as long as their part of the query's
# vector is no longer than _SKIPPED_NORM. That is under PARAPHRASE_COSINE, so they alone make no paraphrase.
_COMMON_DIALOGUES = 2_000
_SKIPPED_NORM = 0.495
_ROUNDING = 1e-4
_PAIRS_PER_BATCH = 4_000_000
_CHUNK = 1024


class Likeness(NamedTuple):
    cosine: float
    closest: int | None  # index in train; None if no word is shared


def find_paraphrases(
    train: Sequence[Dialogue], held_out: Sequence[Dialogue], first: int = 0
) -> list[Likeness]:
    """Each held-out dialogue's highest cosine with one of `train[first:]`, by TF-IDF over their words.

    It is exact if it reaches PARAPHRASE_COSINE. Otherwise none does, and it may be too low.
    """
    found = []
    for targets, cosines in _matches(*_counts(train, held_out), first):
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


def word_vectors(dialogues: Sequence[Dialogue]) -> sparse.csr_array:
    """(dialogues, words), whose rows' products are those cosines."""
    counts, _ = _counts(dialogues, [])
    _weigh(counts, _word_weights(counts)[1])
    return counts


def _word_weights(known: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """How many dialogues have each word, and its weight."""
    frequency = np.bincount(known.indices, minlength=known.shape[1])
    # As scikit-learn has it, with smoothing. A word that training lacks counts for nothing.
    weights = np.where(frequency > 0, 1 + np.log((1 + known.shape[0]) / (1 + frequency)), 0)
    return frequency, weights.astype(np.float32)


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


def _matches(
    known: sparse.csr_array, queries: sparse.csr_array, first: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each query, rows of `known` with their cosines, which it weighs in place.

    Every row from `first` on that reaches PARAPHRASE_COSINE is there in full. The bound is that of L2AP
    (Anastasiu and Karypis 2014): skipped words add at most the product of the two vectors' norms on them.
    """
    (frequency, weights), queries = _word_weights(known), queries.copy()
    for counts in (known, queries):
        _weigh(counts, weights)
    known = known[first:] if first else known

    # A word's level rises by 2 as its frequency doubles. A query skips all words from some level above 0 on.
    levels = np.ceil(2 * np.log2(np.maximum(frequency / _COMMON_DIALOGUES, 1))).astype(np.int16)
    known_norms, query_norms = (_norms_from_each_level(side, levels) for side in (known, queries))
    cuts = 1 + (query_norms[1:] <= _SKIPPED_NORM).argmax(axis=0)
    searched = queries.copy()
    searched.data[levels[queries.indices] >= cuts.repeat(np.diff(queries.indptr))] = 0
    searched.eliminate_zeros()

    vector = np.zeros(known.shape[1], np.float32)
    for row, (targets, cosines) in enumerate(_products(searched, known.T.tocsr())):
        most = cosines + query_norms[cuts[row], row] * known_norms[cuts[row]][targets]
        if len(near := np.flatnonzero(most >= PARAPHRASE_COSINE - _ROUNDING)):
            words = slice(*queries.indptr[row : row + 2])
            vector[queries.indices[words]] = queries.data[words]
            cosines[near] = known[targets[near]] @ vector
            vector[queries.indices[words]] = 0
        yield targets + first, cosines


def _norms_from_each_level(vectors: sparse.csr_array, levels: np.ndarray) -> np.ndarray:
    """(levels + 1, rows): the norm of each row's words of that level or above, which ends at 0."""
    squares = sparse.csr_array((vectors.data**2, vectors.indices, vectors.indptr), vectors.shape)
    return np.sqrt([squares @ (levels >= level) for level in range(levels.max(initial=0) + 2)])


def _products(
    queries: sparse.csr_array, holders: sparse.csr_array
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The columns and values of each row of `queries @ holders`, made a bounded part at a time."""
    visits = (queries > 0) @ np.diff(holders.indptr).astype(np.int64)
    starts = np.flatnonzero(np.diff(visits.cumsum() // _PAIRS_PER_BATCH, prepend=-1)).tolist()
    for start, stop in itertools.pairwise([*starts, queries.shape[0]]):
        shared = queries[start:stop] @ holders
        for begin, end in itertools.pairwise(shared.indptr.tolist()):
            yield shared.indices[begin:end], shared.data[begin:end]


def _weigh(counts: sparse.csr_array, weights: np.ndarray) -> None:
    np.log(counts.data, out=counts.data)
    counts.data += 1
    counts.data *= weights[counts.indices]
    counts.eliminate_zeros()
    squares = sparse.csr_array((counts.data**2, counts.indices, counts.indptr), counts.shape)
    counts.data /= np.sqrt(squares.sum(axis=1)).repeat(np.diff(counts.indptr))
