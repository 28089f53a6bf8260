"""Retrieving exemplars: training examples that the model sees before a context (Weston et al., 2018)."""

import zlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from retort_core.text import word_tokens

Context = tuple[str, ...]

_EARLIER_UTTERANCES, _EARLIER_WEIGHT = 3, 0.5
_SCORES_PER_PASS = 2**23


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


class Similar(ExemplarRetriever):
    """Ranks by TF-IDF cosine similarity of the last utterance, plus half that of the three before it."""

    def index(self, contexts: Sequence[Context], responses: Sequence[str]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer  # imported late, as it takes a second

        self.vectorizers = [
            TfidfVectorizer(analyzer=terms, sublinear_tf=True, dtype=np.float32)
            for terms in (_last_terms, _earlier_terms)
        ]
        last, earlier = (vectorizer.fit_transform(contexts) for vectorizer in self.vectorizers)
        # The shape is (terms, training examples).
        self.example_vectors = sparse.hstack([last, _EARLIER_WEIGHT * earlier]).T.tocsr()

    def search(self, contexts: Sequence[Context], n: int) -> list[list[int]]:
        queries = sparse.hstack([vectorizer.transform(contexts) for vectorizer in self.vectorizers], "csr")
        results, step = [], max(1, _SCORES_PER_PASS // self.example_vectors.shape[1])
        for start in range(0, len(contexts), step):
            for scores in (queries[start : start + step] @ self.example_vectors).toarray():
                best = np.flatnonzero(scores >= np.partition(scores, -n)[-n])
                results.append(best[np.argsort(-scores[best], kind="stable")[:n]].tolist())
        return results


def _last_terms(context: Context) -> list[str]:
    """Return the last utterance's words and bigrams. Its start and end count as words in the bigrams."""
    words = word_tokens(context[-1])
    return [*words, *map(" ".join, pairwise(["", *words, ""]))]


def _earlier_terms(context: Context) -> list[str]:
    """Return the words before the last utterance.

    Dialogue openings get an empty term, so they match each other.
    """
    return word_tokens(" ".join(context[-1 - _EARLIER_UTTERANCES : -1])) or [""]


class Random(ExemplarRetriever):
    """A control that picks random examples. The draw depends only on the context's text and the seed."""

    def index(self, contexts: Sequence[Context], responses: Sequence[str]) -> None:
        self.size = len(contexts)

    def search(self, contexts: Sequence[Context], n: int) -> list[list[int]]:
        seeds = ([self.seed, zlib.crc32("\n".join(context).encode(errors="replace"))] for context in contexts)
        return [np.random.default_rng(seed).choice(self.size, n, replace=False).tolist() for seed in seeds]
