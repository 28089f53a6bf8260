"""Retrieving exemplars from the training split, without showing a training example its own response.

An exemplar is a training response and the utterance that it answers. The model reads it before the context,
as a few-shot demonstration. A row is an example's index in its split, and a task is a language pair such as
`en-en`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from datamodules.audit.copies import NearCopies
from datamodules.datamodule import DialogueData
from datamodules.examples import Examples
from datamodules.exemplars import Exemplar, fitting, with_exemplars
from datamodules.settings import Task
from datamodules.tokens.causal_encoding import encode_split
from retort_core.errors import UserError
from retort_core.text import spelling
from retrieval.exemplars import Context, ExemplarRetriever

_CONTEXTS_PER_SEARCH = 256
_INITIAL_SURPLUS = 8  # extra results per context in the first search, since some will be dropped
_MAX_RETRIEVED = 2048  # the search stops widening at this many results per context
_CACHED_TEXTS = 100_000
_CLOSE_F1 = 0.8  # two texts are close if the F1 of their words is at least this

# Takes the indices of some contexts and the rows retrieved for each. Returns each context's allowed rows.
RowFilter = Callable[[list[int], list[np.ndarray]], list[Any]]


def _allow_all(_: list[int], retrieved: list[np.ndarray]) -> list[Any]:
    return retrieved


class ExemplarPool:
    """Finds up to `count` exemplars per context in the training split.

    `threshold` is `data.leak_threshold`, the similarity at which two dialogues count as near copies.
    """

    def __init__(
        self, train: Examples, make_retriever: Callable[[], ExemplarRetriever], count: int, threshold: float
    ) -> None:
        self.train, self.make_retriever, self.count, self.threshold = train, make_retriever, count, threshold
        self._indexed: dict[Task, tuple[ExemplarRetriever, np.ndarray]] = {}

    def nearest(
        self,
        task: Task,
        contexts: Sequence[Context],
        row_filter: RowFilter = _allow_all,
        approximate: bool = False,
    ) -> list[list[Exemplar]]:
        """Find each context's exemplars, best first.

        If `row_filter` and the removal of duplicates leave too few, the search is repeated with more results.
        """
        retriever, rows = self._retriever(task)
        search = retriever.approximate_search if approximate else retriever.search
        chosen: list[list[Exemplar]] = [[] for _ in contexts]
        for start in range(0, len(contexts) if len(rows) else 0, _CONTEXTS_PER_SEARCH):
            waiting = list(range(len(contexts))[start : start + _CONTEXTS_PER_SEARCH])
            n = self.count + _INITIAL_SURPLUS
            while waiting:
                waiting_contexts = [contexts[position] for position in waiting]
                results = _checked_search(search, waiting_contexts, min(n, len(rows)), len(rows))
                for position, allowed in zip(
                    waiting, row_filter(waiting, [rows[indices] for indices in results]), strict=True
                ):
                    chosen[position] = self._distinct(allowed)
                has_more = [len(indices) == n < _MAX_RETRIEVED for indices in results]
                waiting = [
                    position
                    for position, more in zip(waiting, has_more, strict=True)
                    if more and len(chosen[position]) < self.count
                ]
                n *= 4
        return chosen

    def for_training(self, task: Task, rows: np.ndarray) -> list[list[Exemplar]]:
        """Find the exemplars of these training examples. None of them reveals its example's response."""
        contexts = [_context(self.train, row) for row in rows]
        return self.nearest(task, contexts, self._leak_filter(rows), approximate=True)

    def add_exemplars(self, data: DialogueData, split: str, examples: Examples) -> Examples:
        """Return the split with exemplars in each example's context, for training with exemplars."""
        exemplars = []
        for task, rows in examples.rows_by_task().items():
            if split == "train":
                exemplars += self.for_training(task, rows)
            else:
                exemplars += self.nearest(task, [_context(examples, row) for row in rows])
        plain = encode_split(examples, data.tokenizer, data.settings)
        return with_exemplars(plain, fitting(plain, exemplars, data.tokenizer))

    def _leak_filter(self, rows: np.ndarray) -> RowFilter:
        """Return a filter that stops exemplars from leaking a training example's response.

        It drops exemplars from the example's dialogue or its near copies, and exemplars whose text is close
        to the response.
        """
        train = self.train

        def not_close_to(response: str, candidates: np.ndarray) -> Any:
            exemplar_texts = ((row, (train.past(row)[-1], train.response(row))) for row in candidates)
            return (
                row for row, texts in exemplar_texts if not any(_is_close(response, text) for text in texts)
            )

        def allowed_rows(positions: list[int], retrieved: list[np.ndarray]) -> list[Any]:
            found_dialogues = np.unique(train.dialogue[np.concatenate(retrieved)])
            copies = self._copies.between(train.dialogue[rows[positions]], found_dialogues)
            return [
                not_close_to(
                    train.response(rows[position]),
                    found_rows[~is_copy[np.searchsorted(found_dialogues, train.dialogue[found_rows])]],
                )
                for position, found_rows, is_copy in zip(positions, retrieved, copies, strict=True)
            ]

        return allowed_rows

    @cached_property
    def _copies(self) -> NearCopies:
        return NearCopies(self.train.dialogues, self.threshold)

    def _distinct(self, rows: Any) -> list[Exemplar]:
        """Return the exemplars of the first `count` rows whose texts differ."""
        chosen: dict[tuple[str, str], Exemplar] = {}
        for row in rows:
            exemplar = Exemplar(self.train.id(row), self.train.past(row)[-1:], self.train.response(row))
            chosen.setdefault((_spelling(exemplar.context[0]), _spelling(exemplar.response)), exemplar)
            if len(chosen) == self.count:
                break
        return list(chosen.values())

    def _retriever(self, task: Task) -> tuple[ExemplarRetriever, np.ndarray]:
        if task not in self._indexed:
            train, retriever = self.train, self.make_retriever()
            # Skip responses that follow only a persona or a system prompt, since they show no exchange.
            rows = [
                row for row in train.rows_by_task()[task] if train.turn[row] > train.dialogue_of(row).grounded
            ]
            if rows:
                retriever.index([_context(train, row) for row in rows], list(map(train.response, rows)))
            self._indexed[task] = retriever, np.array(rows, np.int64)
        return self._indexed[task]


def _context(examples: Examples, row: int) -> Context:
    """Return the utterances before a response. If there are none, return the persona or document."""
    past = examples.past(row)
    return past[examples.dialogue_of(row).grounded :] or past


def _checked_search(search: Any, contexts: list[Context], n: int, size: int) -> list[np.ndarray]:
    """Call a retriever's search method, and check its result, since it may be a user's code."""
    results = [
        [index.item() if hasattr(index, "item") else index for index in indices]
        for indices in search(contexts, n)
    ]
    are_valid = all(isinstance(index, int) and 0 <= index < size for indices in results for index in indices)
    if len(results) != len(contexts) or not are_valid:
        raise UserError(
            f"{type(search.__self__).__name__}.search must return one list per context, with indices "
            f"from 0 to {size - 1}."
        )
    return [np.array(indices[:n], np.int64) for indices in results]


_spelling = lru_cache(maxsize=_CACHED_TEXTS)(spelling)


@lru_cache(maxsize=_CACHED_TEXTS)
def _words(text: str) -> frozenset[str]:
    """Return the text's words with their occurrence numbers, so that a set intersection counts repeats."""
    counts = Counter(_spelling(text).split())
    # Strings are cheaper to cache than tuples, because the garbage collector does not track them.
    return frozenset([f"{word} {repeat}" for word, count in counts.items() for repeat in range(count)])


def _is_close(text: str, other_text: str) -> bool:
    words, other_words = _words(text), _words(other_text)
    return 2 * len(words & other_words) >= _CLOSE_F1 * (len(words) + len(other_words))
