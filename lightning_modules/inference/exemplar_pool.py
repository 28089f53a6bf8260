"""The training split as a source of exemplars, from which no training example gets its own answer."""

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
from retort_core.text import spelling, word_tokens
from retrieval.exemplars import Context, ExemplarRetriever

_CONTEXTS_PER_SEARCH = 256
_FIRST_SURPLUS, _MOST_ASKED = 8, 2048
_CLOSE_F1 = 0.8  # of two texts' words

# For the places of some contexts and the rows found for each, those that it may see.
Screen = Callable[[list[int], list[np.ndarray]], list[Any]]


def _allow_all(_: list[int], found: list[np.ndarray]) -> list[Any]:
    return found


class ExemplarPool:
    def __init__(
        self, train: Examples, make_retriever: Callable[[], ExemplarRetriever], count: int, threshold: float
    ) -> None:
        self.train, self.make_retriever, self.count, self.threshold = train, make_retriever, count, threshold
        self._indexed: dict[Task, tuple[ExemplarRetriever, np.ndarray]] = {}

    def nearest(
        self, task: Task, contexts: Sequence[Context], screen: Screen = _allow_all
    ) -> list[list[Exemplar]]:
        """Find each context's exemplars, the best first, and search further where many are dropped."""
        retriever, rows = self._retriever(task)
        chosen: list[list[Exemplar]] = [[] for _ in contexts]
        for start in range(0, len(contexts) if len(rows) else 0, _CONTEXTS_PER_SEARCH):
            waiting, n = (
                list(range(len(contexts))[start : start + _CONTEXTS_PER_SEARCH]),
                self.count + _FIRST_SURPLUS,
            )
            while waiting:
                found = _searched(retriever, [contexts[at] for at in waiting], min(n, len(rows)), len(rows))
                for at, allowed in zip(waiting, screen(waiting, [rows[one] for one in found]), strict=True):
                    chosen[at] = self._distinct(allowed)
                has_more = [len(one) == n < _MOST_ASKED for one in found]
                waiting = [
                    at
                    for at, more in zip(waiting, has_more, strict=True)
                    if more and len(chosen[at]) < self.count
                ]
                n *= 4
        return chosen

    def shown_in(self, data: DialogueData, split: str, examples: Examples) -> Examples:
        """Return a split with each example's exemplars in its context, for a model that trains with them."""
        found = []
        for task, rows in examples.rows_by_task().items():
            contexts = [_context(examples, row) for row in rows]
            found += self.nearest(task, contexts, self._screen(rows) if split == "train" else _allow_all)
        plain = encode_split(examples, data.tokenizer, data.settings)
        return with_exemplars(plain, fitting(plain, found, data.tokenizer))

    def _screen(self, rows: np.ndarray) -> Screen:
        """Training examples see nothing of their dialogues, of near copies, or like their responses."""
        train = self.train

        def unlike(response: str, candidates: np.ndarray) -> Any:
            shown = ((row, (train.past(row)[-1], train.response(row))) for row in candidates)
            return (row for row, texts in shown if not any(_is_close(response, text) for text in texts))

        def screen(places: list[int], found: list[np.ndarray]) -> list[Any]:
            others = np.unique(train.dialogue[np.concatenate(found)])
            copies = self._copies.between(train.dialogue[rows[places]], others)
            return [
                unlike(
                    train.response(rows[at]), some[~is_copy[np.searchsorted(others, train.dialogue[some])]]
                )
                for at, some, is_copy in zip(places, found, copies, strict=True)
            ]

        return screen

    @cached_property
    def _copies(self) -> NearCopies:
        return NearCopies(self.train.dialogues, self.threshold)

    def _distinct(self, rows: Any) -> list[Exemplar]:
        chosen: dict[tuple[str, str], Exemplar] = {}
        for row in rows:
            one = Exemplar(self.train.id(row), self.train.past(row)[-1:], self.train.response(row))
            chosen.setdefault((spelling(one.context[0]), spelling(one.response)), one)
            if len(chosen) == self.count:
                break
        return list(chosen.values())

    def _retriever(self, task: Task) -> tuple[ExemplarRetriever, np.ndarray]:
        if task not in self._indexed:
            train, retriever = self.train, self.make_retriever()
            # A response that answers only a persona or a system prompt shows no exchange.
            rows = [
                row for row in train.rows_by_task()[task] if train.turn[row] > train.dialogue_of(row).grounded
            ]
            if rows:
                retriever.index([_context(train, row) for row in rows], list(map(train.response, rows)))
            self._indexed[task] = retriever, np.array(rows, np.int64)
        return self._indexed[task]


def _context(examples: Examples, row: int) -> Context:
    past = examples.past(row)
    return past[examples.dialogue_of(row).grounded :] or past


def _searched(retriever: ExemplarRetriever, contexts: list[Context], n: int, size: int) -> list[np.ndarray]:
    found = [
        [one.item() if hasattr(one, "item") else one for one in each]
        for each in retriever.search(contexts, n)
    ]
    are_places = all(isinstance(one, int) and 0 <= one < size for each in found for one in each)
    if len(found) != len(contexts) or not are_places:
        raise UserError(
            f"{type(retriever).__name__}.search must give each context a list of places from 0 to {size - 1}."
        )
    return [np.array(each[:n], np.int64) for each in found]


@lru_cache(maxsize=65_536)
def _words(text: str) -> Counter[str]:
    return Counter(word_tokens(text))


def _is_close(one: str, other: str) -> bool:
    words, others = _words(one), _words(other)
    return 2 * (words & others).total() >= _CLOSE_F1 * (words.total() + others.total())
