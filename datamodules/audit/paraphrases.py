"""The paraphrase audit. A paraphrase shares rare words, but few 4-grams, with a training dialogue."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from datamodules.audit.terms import terms
from datamodules.dialogue import Dialogue

PARAPHRASE_COSINE = 0.5
# The cosine ignores words that the training set lacks, such as new names, up to this share of a dialogue's
# distinct words. Above it they count, or the few common words that remain would match any dialogue.
_IGNORED_UNKNOWN_SHARE = 0.5

# A query is a held-out dialogue's TF-IDF vector. For speed, the search may skip words that occur in more than
# _COMMON_DIALOGUES training dialogues, as long as the skipped part of the query has a norm of at most
# _SKIPPED_NORM. That is below PARAPHRASE_COSINE, so the skipped words alone cannot make a paraphrase.
_COMMON_DIALOGUES = 2_000
_SKIPPED_NORM = 0.495
_FLOAT_TOLERANCE = 1e-4
_PAIRS_PER_BATCH = 4_000_000
_CHUNK = 1024


class TrainingSimilarity(NamedTuple):
    """A held-out dialogue's highest TF-IDF cosine with a training dialogue."""

    cosine: float
    closest: int | None  # index in train; None if no word is shared


def find_paraphrases(
    train: Sequence[Dialogue], held_out: Sequence[Dialogue], first: int = 0
) -> list[TrainingSimilarity]:
    """Return each held-out dialogue's highest TF-IDF cosine with a dialogue in `train[first:]`.

    A cosine of at least PARAPHRASE_COSINE is exact. A lower cosine may be an underestimate, but the true
    value is also below PARAPHRASE_COSINE.
    """
    similarities = []
    for candidates, cosines in _matches(*_counts(train, held_out), first):
        best = int(cosines.argmax()) if len(cosines) else None
        similarities.append(
            TrainingSimilarity(0.0, None)
            if best is None
            else TrainingSimilarity(float(cosines[best]), int(candidates[best]))
        )
    return similarities


def without_paraphrases(train: Sequence[Dialogue], held_out: Sequence[Dialogue]) -> list[Dialogue]:
    """Return the training dialogues, in order, except those that a held-out dialogue paraphrases."""
    (train_counts, queries), kept = _counts(train, held_out), np.arange(len(train))
    while True:  # removing dialogues changes the words' weights
        is_paraphrased = np.zeros(len(kept), bool)
        for candidates, cosines in _matches(train_counts[kept], queries):
            is_paraphrased[candidates[cosines >= PARAPHRASE_COSINE]] = True
        if not is_paraphrased.any():
            return [train[index] for index in kept.tolist()]
        kept = kept[~is_paraphrased]


def word_vectors(dialogues: Sequence[Dialogue]) -> sparse.csr_array:
    """Return unit TF-IDF vectors (dialogues, words), so that the product of two rows is their cosine."""
    counts, _ = _counts(dialogues, [])
    _weigh(counts, _word_weights(counts)[1])
    return counts


def _word_weights(train: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return each word's document frequency and IDF weight."""
    frequency = np.bincount(train.indices, minlength=train.shape[1])
    weights = 1 + np.log((1 + train.shape[0]) / (1 + frequency))  # scikit-learn's smoothed IDF
    return frequency, weights.astype(np.float32)


def _counts(
    train: Sequence[Dialogue], held_out: Sequence[Dialogue]
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return word counts (dialogues, words) for the training dialogues and for the held-out dialogues."""
    word_ids: dict[str, int] = defaultdict(itertools.count().__next__)
    dialogues, chunks = [*train, *held_out], []
    for start in range(0, len(dialogues), _CHUNK):
        words = [terms(dialogue) for dialogue in dialogues[start : start + _CHUNK]]
        columns = np.fromiter(map(word_ids.__getitem__, itertools.chain.from_iterable(words)), np.int32)
        starts = np.cumsum([0, *map(len, words)], dtype=np.int32)
        chunks.append(
            sparse.csr_array(
                (np.ones(len(columns), np.float32), columns, starts), (len(words), len(word_ids))
            )
        )
        chunks[-1].sum_duplicates()
    for chunk in chunks:
        chunk.resize(chunk.shape[0], len(word_ids))
    counts = sparse.vstack(chunks, format="csr")
    chunks.clear()
    return counts[: len(train)], counts[len(train) :]


def _matches(
    train: sparse.csr_array, queries: sparse.csr_array, first: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each query's candidate rows of `train`, and their cosines. `train` becomes TF-IDF in place.

    The candidates include every row of `train[first:]` whose cosine reaches PARAPHRASE_COSINE, with its exact
    cosine. The search first skips common words. As in L2AP (Anastasiu and Karypis 2014), those words add at
    most the product of the two vectors' norms over them. A cosine is recomputed with all words only if this
    upper bound reaches PARAPHRASE_COSINE.
    """
    (frequency, weights), queries = _word_weights(train), queries.copy()
    for counts in (train, queries):
        _weigh(counts, weights)
    _drop_unknown_words(queries, frequency > 0)
    train = train[first:] if first else train

    # A word's level says how common it is: 0 up to _COMMON_DIALOGUES dialogues, and 2 more for each doubling
    # of that number. Each query skips the words at or above its own cut-off level, which is at least 1.
    levels = np.ceil(2 * np.log2(np.maximum(frequency / _COMMON_DIALOGUES, 1))).astype(np.int16)
    train_norms, query_norms = (_norms_from_each_level(side, levels) for side in (train, queries))
    cutoffs = 1 + (query_norms[1:] <= _SKIPPED_NORM).argmax(axis=0)
    searched = queries.copy()
    searched.data[levels[queries.indices] >= cutoffs.repeat(np.diff(queries.indptr))] = 0
    searched.eliminate_zeros()

    vector = np.zeros(train.shape[1], np.float32)
    for row, (candidates, cosines) in enumerate(_products(searched, train.T.tocsr())):
        upper_bounds = cosines + query_norms[cutoffs[row], row] * train_norms[cutoffs[row]][candidates]
        if len(near := np.flatnonzero(upper_bounds >= PARAPHRASE_COSINE - _FLOAT_TOLERANCE)):
            words = slice(*queries.indptr[row : row + 2])
            vector[queries.indices[words]] = queries.data[words]
            cosines[near] = train[candidates[near]] @ vector
            vector[queries.indices[words]] = 0
        yield candidates + first, cosines


def _drop_unknown_words(queries: sparse.csr_array, is_known: np.ndarray) -> None:
    """Remove unknown words from unit vectors, in place. Renormalise each vector that is mostly known."""
    words = np.diff(queries.indptr)
    queries.data *= is_known[queries.indices]
    queries.eliminate_zeros()
    known_words = np.diff(queries.indptr)
    is_mostly_known = words - known_words <= _IGNORED_UNKNOWN_SHARE * words
    queries.data /= np.where(is_mostly_known, np.sqrt(queries.power(2).sum(axis=1)), 1).repeat(known_words)


def _norms_from_each_level(vectors: sparse.csr_array, levels: np.ndarray) -> np.ndarray:
    """Return an array whose entry [level, row] is that row's norm over the words at or above that level.

    The array has one extra level above the highest, where every norm is 0.
    """
    squares = sparse.csr_array((vectors.data**2, vectors.indices, vectors.indptr), vectors.shape)
    return np.sqrt([squares @ (levels >= level) for level in range(levels.max(initial=0) + 2)])


def _products(
    queries: sparse.csr_array, inverted_index: sparse.csr_array
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the columns and values of each row of `queries @ inverted_index`, computed in bounded batches."""
    pairs_per_query = (queries > 0) @ np.diff(inverted_index.indptr).astype(np.int64)
    starts = np.flatnonzero(np.diff(pairs_per_query.cumsum() // _PAIRS_PER_BATCH, prepend=-1)).tolist()
    for start, stop in itertools.pairwise([*starts, queries.shape[0]]):
        shared = queries[start:stop] @ inverted_index
        for begin, end in itertools.pairwise(shared.indptr.tolist()):
            yield shared.indices[begin:end], shared.data[begin:end]


def _weigh(counts: sparse.csr_array, weights: np.ndarray) -> None:
    """Turn word counts into unit TF-IDF vectors, in place."""
    np.log(counts.data, out=counts.data)
    counts.data += 1
    counts.data *= weights[counts.indices]
    squares = sparse.csr_array((counts.data**2, counts.indices, counts.indptr), counts.shape)
    counts.data /= np.sqrt(squares.sum(axis=1)).repeat(np.diff(counts.indptr))
