"""Systems that learn nothing, to show what a score is worth. A new one is one more entry of BASELINES."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from retort_core.errors import UserError
from retort_core.text import word_tokens

_TRAIN_BLOCK = 16_384
_QUERY_BLOCK = 512
_COMMON_TERMS = 128
_LATEST_UTTERANCES = 50  # or the work would grow with the square of a dialogue's length
_CANDIDATES, _SAMPLE = 100_000, 2000  # for the constant reply
_NO_CONTEXT = ""  # a term of its own, so that one dialogue's opening finds another's

Labels = frozenset[tuple[str, int]]  # those of a response that are known, each with its kind


class Task(NamedTuple):
    """One task's training examples, and the test contexts to reply to. Contexts hold no grounding."""

    train_contexts: Sequence[Sequence[str]]
    train_responses: Sequence[str]
    contexts: Sequence[Sequence[str]]
    seed: int


class Baseline(NamedTuple):
    meaning: str
    replies: Callable[[Task], list[str]]
    reads_labels: bool = False  # it chooses among training examples, which labels narrow down


BASELINES = {
    "copy": Baseline(
        "the response to the nearest training context",
        lambda task: copy_replies(task.train_contexts, task.train_responses, task.contexts),
        reads_labels=True,
    ),
    "parrot": Baseline("the last utterance again", lambda task: parrot_replies(task.contexts)),
    "random": Baseline(
        "any training response",
        lambda task: random_replies(task.train_responses, len(task.contexts), task.seed),
        reads_labels=True,
    ),
    "constant": Baseline(
        "always the same training response",
        lambda task: [constant_reply(task.train_responses)] * len(task.contexts),
        reads_labels=True,
    ),
}


def labelled_replies(
    baseline: Baseline, task: Task, train_labels: Sequence[Labels], labels: Sequence[Labels]
) -> list[str]:
    """Each reply comes from the training examples that share its known labels.

    If there is none, the topic is let go, then the emotion, then the act.
    """
    holders: dict[Labels, list[int]] = {}
    for row, own in enumerate(train_labels):
        holders.setdefault(own, []).append(row)
    askers: dict[Labels, list[int]] = {}
    for row, wanted in enumerate(labels):
        for kind in ("topic", "emotion", "act"):
            if not any(wanted <= own for own in holders):
                wanted = frozenset(pair for pair in wanted if pair[0] != kind)
        askers.setdefault(wanted, []).append(row)
    replies: dict[int, str] = {}
    for wanted, rows in askers.items():
        pool = sorted(row for own, held in holders.items() if wanted <= own for row in held)
        narrowed = Task(
            [task.train_contexts[row] for row in pool],
            [task.train_responses[row] for row in pool],
            [task.contexts[row] for row in rows],
            task.seed,
        )
        replies.update(zip(rows, baseline.replies(narrowed), strict=True))
    return [replies[row] for row in range(len(labels))]


def copy_replies(
    train_contexts: Sequence[Sequence[str]], train_responses: Sequence[str], contexts: Sequence[Sequence[str]]
) -> list[str]:
    """The response of the training example whose context is nearest by TF-IDF over 1- and 2-grams."""
    if len(train_contexts) != len(train_responses):
        raise ValueError(f"{len(train_contexts)} contexts do not match {len(train_responses)} responses.")
    _require_responses(train_responses)
    if not contexts:
        return []
    from sklearn.feature_extraction.text import TfidfVectorizer  # a second that reports need not spend

    vectorizer = TfidfVectorizer(analyzer=_context_terms, sublinear_tf=True, dtype=np.float32)
    train = vectorizer.fit_transform(train_contexts)
    return [train_responses[row] for row in _nearest_rows(train, vectorizer.transform(contexts))]


def parrot_replies(contexts: Sequence[Sequence[str]]) -> list[str]:
    """The last utterance of each context."""
    return [context[-1] if context else "" for context in contexts]


def random_replies(train_responses: Sequence[str], count: int, seed: int) -> list[str]:
    """Training responses, drawn with replacement."""
    _require_responses(train_responses)
    return random.Random(seed).choices(train_responses, k=count)


def constant_reply(train_responses: Sequence[str]) -> str:
    """The training response with the best word F1 against a sample of the others, the same for every seed."""
    _require_responses(train_responses)
    order = random.Random(0).sample(range(len(train_responses)), min(len(train_responses), _CANDIDATES))
    responses = [_numbered_words(train_responses[row]) for row in order]
    sample = responses[:_SAMPLE]
    holders, words = Counter(word for own in sample for word in own), sum(map(len, sample))

    def f1(place: int) -> float:
        length, is_sampled = len(responses[place]), place < len(sample)
        shared = sum(map(holders.__getitem__, responses[place])) - is_sampled * length
        return shared / max(1, (len(sample) - 2 * is_sampled) * length + words)

    return train_responses[order[max(range(len(order)), key=f1)]]


def _numbered_words(text: str) -> list[tuple[str, int]]:
    """Each word with the number of its occurrence, so that sets overlap as the multisets do."""
    return [(word, number) for word, count in Counter(word_tokens(text)).items() for number in range(count)]


def _require_responses(train_responses: Sequence[str]) -> None:
    if not train_responses:
        raise UserError("The baselines need at least one training response.")


@lru_cache(maxsize=256)  # an utterance returns in each later context of its dialogue
def _utterance_terms(utterance: str) -> tuple[list[str], list[str]]:
    tokens = word_tokens(utterance)
    return tokens, [f"{first} {second}" for first, second in pairwise(tokens)]


def _context_terms(context: Sequence[str]) -> list[str]:
    """The 1- and 2-grams of the latest utterances, read as one text."""
    tokens: list[str] = []
    bigrams: list[str] = []
    for own_tokens, own_bigrams in map(_utterance_terms, context[-_LATEST_UTTERANCES:]):
        if tokens and own_tokens:
            bigrams.append(f"{tokens[-1]} {own_tokens[0]}")
        tokens += own_tokens
        bigrams += own_bigrams
    return tokens + bigrams or [_NO_CONTEXT]


def _nearest_rows(train: csr_matrix, queries: csr_matrix) -> np.ndarray:
    """For each query, the training row with the largest inner product, found block by block.

    A few terms occur in most rows and would fill a sparse product, so those are multiplied densely.
    """
    terms = train.shape[1]
    work = np.bincount(train.indices, minlength=terms) * np.bincount(queries.indices, minlength=terms)
    by_work = np.argsort(-work, kind="stable")[: np.count_nonzero(work)]
    common, rare = by_work[:_COMMON_TERMS], np.sort(by_work[_COMMON_TERMS:])
    common_queries, rare_queries = queries[:, common].toarray(), queries[:, rare]

    nearest = np.zeros(queries.shape[0], dtype=np.int64)
    best = np.zeros(queries.shape[0], dtype=np.float32)
    for offset in range(0, train.shape[0], _TRAIN_BLOCK):
        block = train[offset : offset + _TRAIN_BLOCK]
        common_block, rare_block = block[:, common].toarray().T, block[:, rare].T.tocsr()
        for start in range(0, queries.shape[0], _QUERY_BLOCK):
            rows = slice(start, start + _QUERY_BLOCK)
            similarity = (rare_queries[rows] @ rare_block).toarray()
            similarity += common_queries[rows] @ common_block
            block_best = similarity.max(axis=1)
            nearest[rows] = np.where(
                block_best > best[rows], offset + similarity.argmax(axis=1), nearest[rows]
            )
            best[rows] = np.maximum(block_best, best[rows])
    return nearest
