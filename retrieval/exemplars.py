"""Finding the training examples to show a model before a context (Weston et al. 2018)."""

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
    """Ranks one task's training examples for a context. Subclass it and define `index` and `search`.

    Its constructor may take `options`. Retort itself drops repeats, and whatever would leak in training.

    Attributes:
        seed: The run's. Retort sets it, and `device`, before `index`.
        device: This process's device.
    """

    seed = 0
    device: Any = "cpu"

    def index(self, contexts: Sequence[Context], responses: Sequence[str]) -> None:
        """Read the examples. Each process calls this once.

        Args:
            contexts: Each example's utterances so far, oldest first.
            responses: Each example's response.
        """
        raise NotImplementedError(f"{type(self).__name__} must define index.")

    def search(self, contexts: Sequence[Context], n: int) -> Sequence[Sequence[int]]:
        """Choose examples. What one context gets must not depend on the others.

        Args:
            contexts: Those to reply to.
            n: How many are wanted for each. It is never more than there are.

        Returns:
            For each context, up to `n` places in the lists that `index` got, the best first.
        """
        raise NotImplementedError(f"{type(self).__name__} must define search.")


class Similar(ExemplarRetriever):
    """Ranks by TF-IDF: the cosine of the last utterances, and half that of the few before them."""

    def index(self, contexts: Sequence[Context], responses: Sequence[str]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer  # which takes a second to import

        self.vectorizers = [
            TfidfVectorizer(analyzer=terms, sublinear_tf=True, dtype=np.float32)
            for terms in (_last_terms, _earlier_terms)
        ]
        last, earlier = (vectorizer.fit_transform(contexts) for vectorizer in self.vectorizers)
        self.holders = sparse.hstack([last, _EARLIER_WEIGHT * earlier]).T.tocsr()

    def search(self, contexts: Sequence[Context], n: int) -> list[list[int]]:
        queries = sparse.hstack([vectorizer.transform(contexts) for vectorizer in self.vectorizers], "csr")
        found, step = [], max(1, _SCORES_PER_PASS // self.holders.shape[1])
        for start in range(0, len(contexts), step):
            for scores in (queries[start : start + step] @ self.holders).toarray():
                best = np.flatnonzero(scores >= np.partition(scores, -n)[-n])
                found.append(best[np.argsort(-scores[best], kind="stable")[:n]].tolist())
        return found


def _last_terms(context: Context) -> list[str]:
    words = word_tokens(context[-1])
    return [*words, *map(" ".join, pairwise(["", *words, ""]))]


def _earlier_terms(context: Context) -> list[str]:
    """An opening has the empty term, and so is like other openings."""
    return word_tokens(" ".join(context[-1 - _EARLIER_UTTERANCES : -1])) or [""]


class Random(ExemplarRetriever):
    """The control. A context's draw follows from its text and the seed."""

    def index(self, contexts: Sequence[Context], responses: Sequence[str]) -> None:
        self.size = len(contexts)

    def search(self, contexts: Sequence[Context], n: int) -> list[list[int]]:
        seeds = ([self.seed, zlib.crc32("\n".join(one).encode(errors="replace"))] for one in contexts)
        return [np.random.default_rng(seed).choice(self.size, n, replace=False).tolist() for seed in seeds]
