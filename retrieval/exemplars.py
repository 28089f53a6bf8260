"""Retrieving exemplars: training examples that the model sees before a context (Weston et al., 2018)."""

import math
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from retort_core.text import word_tokens

Context = tuple[str, ...]

_EARLIER_UTTERANCES, _EARLIER_WEIGHT = 3, 0.5  # the number and weight of the utterances before the last one
_SCORES_PER_PASS = 2**23
_MIN_EXAMPLES_PER_TERM = 48
# Approximate search shortlists this many times as many examples as the pruned index keeps per term, so that
# one term's examples cannot fill the shortlist.
_SHORTLIST_FACTOR = 3


class ExemplarRetriever:
    """The base class of retrievers, which rank one task's training examples for a context.

    A task is a pair of context and response languages, such as `zh-en`.

    A subclass defines `index` and `search`, and its constructor may take `options`. Retort removes duplicates
    from the results, and in training also any exemplar that would reveal the target response.

    Attributes:
        seed: The run's seed. Retort sets `seed` and `device` before it calls `index`.
        device: This process's device.
    """

    seed = 0
    device: Any = "cpu"

    def index(self, contexts: Sequence[Context], responses: Sequence[str]) -> None:
        """Index the training examples. Each process calls this once.

        Args:
            contexts: Each example's utterances so far, oldest first.
            responses: Each example's response.
        """
        raise NotImplementedError(f"{type(self).__name__} must define index.")

    def search(self, contexts: Sequence[Context], n: int) -> Sequence[Sequence[int]]:
        """Retrieve examples for each context. A context's results must not depend on the other contexts.

        Args:
            contexts: The contexts to reply to.
            n: The number of examples wanted per context. It never exceeds the number of indexed examples.

        Returns:
            For each context, up to `n` indices into the lists that `index` received, best first.
        """
        raise NotImplementedError(f"{type(self).__name__} must define search.")

    def approximate_search(self, contexts: Sequence[Context], n: int) -> Sequence[Sequence[int]]:
        """Retrieve examples for training contexts, which are so many that `search` may be too slow.

        The arguments and the result are as in `search`. By default, this method calls `search`.
        """
        return self.search(contexts, n)


class Similar(ExemplarRetriever):
    """Ranks examples by the TF-IDF cosine similarity of their contexts to the given context.

    The score is the similarity of the last utterances, plus half the similarity of the three before them.
    """

    def index(self, contexts: Sequence[Context], responses: Sequence[str]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer  # imported late, as it takes a second

        self.vectorizers = [
            TfidfVectorizer(analyzer=terms, sublinear_tf=True, dtype=np.float32)
            for terms in (_last_terms, _earlier_terms)
        ]
        last, earlier = (vectorizer.fit_transform(contexts) for vectorizer in self.vectorizers)
        self.example_vectors = sparse.csr_array(sparse.hstack([last, _EARLIER_WEIGHT * earlier]))
        self.example_vectors.sort_indices()
        self.inverted_index = self.example_vectors.T.tocsr()  # (terms, training examples)

    def search(self, contexts: Sequence[Context], n: int) -> list[list[int]]:
        queries = self._vectors(contexts)
        results, step = [], max(1, _SCORES_PER_PASS // self.inverted_index.shape[1])
        for start in range(0, len(contexts), step):
            for scores in (queries[start : start + step] @ self.inverted_index).toarray():
                results.append(_top_indices(scores, n).tolist())
        return results

    def approximate_search(self, contexts: Sequence[Context], n: int) -> list[list[int]]:
        """Shortlist examples with a pruned inverted index, and rank the shortlist by exact similarity."""
        size = _SHORTLIST_FACTOR * self._examples_per_term
        if n > size:
            return self.search(contexts, n)
        queries = self._vectors(contexts)
        partial_scores = queries @ self._pruned_index
        shortlists = [_shortlist(*_stored_in_row(partial_scores, row), size) for row in range(len(contexts))]
        return [
            examples[_top_indices(scores, n)].tolist() if len(examples) >= n else self.search([context], n)[0]
            for context, examples, scores in zip(
                contexts, shortlists, self._similarities(queries, shortlists), strict=True
            )
        ]

    def _similarities(self, queries: sparse.csr_array, shortlists: list[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield each query's exact similarity to each example of its shortlist."""
        vectors = self.example_vectors[np.concatenate(shortlists)]
        dense_query = np.zeros(queries.shape[1], np.float32)
        for row, (first, last) in enumerate(pairwise(np.cumsum([0, *map(len, shortlists)]))):
            terms, weights = _stored_in_row(queries, row)
            starts, entries = vectors.indptr[first:last], slice(vectors.indptr[first], vectors.indptr[last])
            dense_query[terms] = weights
            products = dense_query.take(vectors.indices[entries]) * vectors.data[entries]
            dense_query[terms] = 0
            yield np.add.reduceat(products, starts - entries.start)

    def _vectors(self, contexts: Sequence[Context]) -> sparse.csr_array:
        parts = [vectorizer.transform(contexts) for vectorizer in self.vectorizers]
        return sparse.csr_array(sparse.hstack(parts, "csr"))

    @property
    def _examples_per_term(self) -> int:
        """The most examples per term in the pruned index. It grows with the corpus, to keep recall steady."""
        return max(_MIN_EXAMPLES_PER_TERM, math.isqrt(self.inverted_index.shape[1]) // 5)

    @cached_property
    def _pruned_index(self) -> sparse.csr_array:
        """The inverted index, in which each term lists only the examples in which its weight is highest.

        Such lists are known as champion lists (Manning et al. 2008, section 7.1.3).
        """
        pruned = self.inverted_index.copy()
        for term in np.flatnonzero(np.diff(pruned.indptr) > self._examples_per_term):
            _, weights = _stored_in_row(pruned, int(term))
            weights[np.argsort(-weights, kind="stable")[self._examples_per_term :]] = 0
        pruned.eliminate_zeros()
        return pruned


def _stored_in_row(matrix: sparse.csr_array, row: int) -> tuple[np.ndarray, np.ndarray]:
    """Return views of a row's column indices and values, which is much faster than `matrix[row]`."""
    start, end = matrix.indptr[row : row + 2]
    return matrix.indices[start:end], matrix.data[start:end]


def _shortlist(examples: np.ndarray, scores: np.ndarray, size: int) -> np.ndarray:
    """Return the `size` examples with the highest scores, in their order in the corpus."""
    return np.sort(examples[np.argpartition(scores, -size)[-size:]] if len(examples) > size else examples)


def _top_indices(scores: np.ndarray, n: int) -> np.ndarray:
    """Return the indices of the `n` highest scores, highest first. Ties go to the lower index."""
    best = np.flatnonzero(scores >= np.partition(scores, -n)[-n])
    return best[np.argsort(-scores[best], kind="stable")[:n]]


# Cached, because up to four consecutive contexts of a dialogue need the words of the same utterance.
_cached_words = lru_cache(maxsize=4096)(word_tokens)


def _last_terms(context: Context) -> list[str]:
    """Return the last utterance's words and bigrams, including bigrams with start and end markers."""
    words = _cached_words(context[-1])
    return [*words, *map(" ".join, pairwise(["", *words, ""]))]


def _earlier_terms(context: Context) -> list[str]:
    """Return the words of the three utterances before the last one.

    If there are none, as at the start of a dialogue, return an empty term, so that such contexts match.
    """
    return [word for text in context[-1 - _EARLIER_UTTERANCES : -1] for word in _cached_words(text)] or [""]


class Random(ExemplarRetriever):
    """A control that picks random examples. The draw depends only on the context's text and the seed."""

    def index(self, contexts: Sequence[Context], responses: Sequence[str]) -> None:
        self.size = len(contexts)

    def search(self, contexts: Sequence[Context], n: int) -> list[list[int]]:
        seeds = ([self.seed, zlib.crc32("\n".join(context).encode(errors="replace"))] for context in contexts)
        return [np.random.default_rng(seed).choice(self.size, n, replace=False).tolist() for seed in seeds]
