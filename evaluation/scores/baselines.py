"""Untrained baselines, which put a model's scores in context. To add a baseline, list it in BASELINES."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from retort_core.errors import UserError
from retort_core.text import word_tokens

_TRAIN_BLOCK = 16_384
_QUERY_BLOCK = 512
_COMMON_TERMS = 128
_LATEST_UTTERANCES = 50  # without a limit, the work would be quadratic in a dialogue's length
# `constant_reply` scores each candidate response against a sample of the other responses.
_MAX_CANDIDATES, _SAMPLE_SIZE = 100_000, 2000
_NO_CONTEXT = ""  # the TF-IDF term of an empty context, so that dialogue openings match each other

Labels = frozenset[tuple[str, int]]  # a response's known act, emotion and topic, as (kind, value) pairs


@dataclass(frozen=True)
class TrainingExamples:
    """Training contexts and their responses. What the baselines derive from them is computed only once.

    Contexts hold only utterances, without background text such as a persona.
    """

    contexts: Sequence[Sequence[str]]
    responses: Sequence[str]

    @cached_property
    def tfidf(self) -> tuple[Any, csr_matrix]:
        """A TF-IDF vectorizer that was fitted to the contexts, and the contexts' vectors."""
        from sklearn.feature_extraction.text import TfidfVectorizer  # imported late: it takes a second

        vectorizer = TfidfVectorizer(analyzer=_context_terms, sublinear_tf=True, dtype=np.float32)
        return vectorizer, vectorizer.fit_transform(self.contexts)

    @cached_property
    def constant_reply(self) -> str:
        return constant_reply(self.responses)


class Task(NamedTuple):
    """The training examples of one language pair, and the test contexts to reply to."""

    train: TrainingExamples
    contexts: Sequence[Sequence[str]]
    seed: int


class Baseline(NamedTuple):
    meaning: str  # a description for tables
    replies: Callable[[Task], list[str]]
    reads_labels: bool = False  # whether it can pick among the training responses with the reference's labels


BASELINES = {
    "copy": Baseline(
        "the response to the nearest training context",
        lambda task: copy_replies(task.train, task.contexts),
        reads_labels=True,
    ),
    "parrot": Baseline("the last utterance again", lambda task: parrot_replies(task.contexts)),
    "random": Baseline(
        "any training response",
        lambda task: random_replies(task.train.responses, len(task.contexts), task.seed),
        reads_labels=True,
    ),
    "constant": Baseline(
        "always the same training response",
        lambda task: [task.train.constant_reply] * len(task.contexts),
        reads_labels=True,
    ),
}


def labelled_replies(
    baseline: Baseline, task: Task, train_labels: Sequence[Labels], labels: Sequence[Labels]
) -> list[str]:
    """Run the baseline for each test example on the training examples that share its known labels.

    If no training example matches, the topic is ignored, then the emotion, then the dialogue act.
    """
    train_rows: dict[Labels, list[int]] = {}
    for row, present in enumerate(train_labels):
        train_rows.setdefault(present, []).append(row)
    test_rows: dict[Labels, list[int]] = {}
    for row, wanted in enumerate(labels):
        for kind in ("topic", "emotion", "act"):
            if not any(wanted <= present for present in train_rows):
                wanted = frozenset(pair for pair in wanted if pair[0] != kind)
        test_rows.setdefault(wanted, []).append(row)
    replies: dict[int, str] = {}
    for wanted, rows in test_rows.items():
        pool = sorted(
            row for present, matching in train_rows.items() if wanted <= present for row in matching
        )
        train = TrainingExamples(
            [task.train.contexts[row] for row in pool], [task.train.responses[row] for row in pool]
        )
        narrowed = Task(train, [task.contexts[row] for row in rows], task.seed)
        replies.update(zip(rows, baseline.replies(narrowed), strict=True))
    return [replies[row] for row in range(len(labels))]


def copy_replies(train: TrainingExamples, contexts: Sequence[Sequence[str]]) -> list[str]:
    """Return the response of each context's nearest training context, by TF-IDF of 1- and 2-grams."""
    if len(train.contexts) != len(train.responses):
        raise ValueError(f"{len(train.contexts)} contexts do not match {len(train.responses)} responses.")
    _require_responses(train.responses)
    if not contexts:
        return []
    vectorizer, vectors = train.tfidf
    return [train.responses[row] for row in _nearest_rows(vectors, vectorizer.transform(contexts))]


def parrot_replies(contexts: Sequence[Sequence[str]]) -> list[str]:
    """Return the last utterance of each context."""
    return [context[-1] if context else "" for context in contexts]


def random_replies(train_responses: Sequence[str], count: int, seed: int) -> list[str]:
    """Draw training responses with replacement."""
    _require_responses(train_responses)
    return random.Random(seed).choices(train_responses, k=count)


def constant_reply(train_responses: Sequence[str]) -> str:
    """Return the training response with the best word F1 against a sample of the other responses.

    The result does not depend on the run's seed.
    """
    _require_responses(train_responses)
    order = random.Random(0).sample(range(len(train_responses)), min(len(train_responses), _MAX_CANDIDATES))
    responses = [_numbered_words(train_responses[row]) for row in order]
    sample = responses[:_SAMPLE_SIZE]
    frequencies = Counter(word for response in sample for word in response)
    sample_words = sum(map(len, sample))

    def f1(index: int) -> float:
        length, is_sampled = len(responses[index]), index < len(sample)
        shared = sum(map(frequencies.__getitem__, responses[index])) - is_sampled * length
        return shared / max(1, (len(sample) - 2 * is_sampled) * length + sample_words)

    return train_responses[order[max(range(len(order)), key=f1)]]


def _numbered_words(text: str) -> list[tuple[str, int]]:
    """Number each word's occurrences, so that a repeated word matches only as often as both texts have it."""
    return [(word, number) for word, count in Counter(word_tokens(text)).items() for number in range(count)]


def _require_responses(train_responses: Sequence[str]) -> None:
    if not train_responses:
        raise UserError("The baselines need at least one training response.")


@lru_cache(maxsize=256)  # an utterance recurs in every later context of its dialogue
def _utterance_terms(utterance: str) -> tuple[list[str], list[str]]:
    tokens = word_tokens(utterance)
    return tokens, [f"{first} {second}" for first, second in pairwise(tokens)]


def _context_terms(context: Sequence[str]) -> list[str]:
    """Return the 1- and 2-grams of the latest utterances, including bigrams that span two utterances."""
    tokens: list[str] = []
    bigrams: list[str] = []
    for turn_tokens, turn_bigrams in map(_utterance_terms, context[-_LATEST_UTTERANCES:]):
        if tokens and turn_tokens:
            bigrams.append(f"{tokens[-1]} {turn_tokens[0]}")
        tokens += turn_tokens
        bigrams += turn_bigrams
    return tokens + bigrams or [_NO_CONTEXT]


def _nearest_rows(train: csr_matrix, queries: csr_matrix) -> np.ndarray:
    """Return the index of the training row with the largest inner product with each query.

    The search runs in blocks. A few terms occur in most rows and would make a sparse product dense, so those
    terms are multiplied as dense matrices.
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
