"""Queries: the contexts, as text, that a system is asked to reply to.

A system is a way of replying, such as the model alone, the model with kNN retrieval, or a baseline.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from datamodules.dialogue import LABELS, Dialogue
from datamodules.examples import Examples
from datamodules.settings import Task


@dataclass(frozen=True)
class Query:
    """One context to reply to. A query is immutable, so change it with `dataclasses.replace`.

    Attributes:
        task: The context's language and the reply's, such as `zh-en`.
        context: The utterances so far, oldest first.
        grounding: Text that the model reads before the context, such as a persona or a document.
        labels: The reply's known labels by kind, as indices into `datamodules.dialogue.LABELS`.
        number: The query's number, such as its example's index. It seeds sampling, so that samples do not
            depend on the batch or the device.
        id: `<dialogue>:<turn>` for an example of a split, and None in a chat.
        explain: Whether to return details of how the reply was chosen, which are costly to compute.
        roles: Who said the context's utterances: `user`, `assistant`, `tool` or `system`. The last role
            belongs to the last utterance, so turns may be added or removed at the context's start. Turns that
            have no role here (all of them, if this is None) alternate between the user and the assistant.
        decoding: The `decode` settings that differ from the run's, such as those that a reranker asks for.
            All the queries in one batch have the same `decoding`.
        listener: A function that receives each token of the reply as it is decoded, and returns whether to
            continue. `retort serve` gives every query one if the system's `streams_tokens` is true.
    """

    task: str
    context: tuple[str, ...]
    grounding: str | None = None
    labels: Mapping[str, int] = field(default_factory=dict)
    number: int = 0
    id: str | None = None
    explain: bool = False
    roles: tuple[str, ...] | None = None
    decoding: Mapping[str, Any] = field(default_factory=dict)
    listener: Callable[[int], bool] | None = field(default=None, compare=False, repr=False)

    @property
    def messages(self) -> list[dict[str, str]]:
        """The grounding, with the role `system`, and the context, as dicts of `role` and `content`."""
        turns = list(zip(all_roles(self.roles or (), len(self.context)), self.context, strict=True))
        if self.grounding:
            turns.insert(0, ("system", self.grounding))
        return [{"role": role, "content": text} for role, text in turns]

    @property
    def utterances(self) -> list[str]:
        """The context's texts, except those with the role `system`. A dialogue's opening reply has none."""
        return [message["content"] for message in self.messages if message["role"] != "system"]


def queries_of(examples: Examples, rows: Iterable[int], label_kinds: Collection[str] = ()) -> list[Query]:
    """Return a query for each example index in `rows`, with only the labels of the kinds in `label_kinds`."""
    queries = []
    for row in rows:
        dialogue, past, labels = examples.dialogue_of(row), examples.past(row), examples.labels(row)
        # `past` starts with the grounding, if any. Split it off, unless that would leave the context empty.
        start = int(dialogue.grounded and len(past) > 1)
        roles = examples.roles(row)[start:]
        queries.append(
            Query(
                str(examples.task_of(row)),
                past[start:],
                past[0] if start else None,
                {kind: label for kind in label_kinds if (label := labels[kind]) is not None},
                int(row),
                examples.id(row),
                roles=None if roles == all_roles((), len(roles)) else roles,
            )
        )
    return queries


def by_task(queries: Sequence[Query]) -> list[list[Query]]:
    """Group the queries by task, keeping their order."""
    tasks = dict.fromkeys(query.task for query in queries)
    return [[query for query in queries if query.task == task] for task in tasks]


def examples_of(queries: Sequence[Query], task: Task) -> Examples:
    """Return an example for each query, with an empty response."""
    dialogues = [dialogue_of(query, task) for query in queries]
    rows = np.arange(len(queries))
    turns = np.array([dialogue.grounded + len(dialogue) - 1 for dialogue in dialogues], np.int64)
    return Examples(dialogues, [task], np.zeros_like(rows), rows, turns)


def dialogue_of(query: Query, task: Task, response: str = "") -> Dialogue:
    """Return a dialogue of the query's context and the response. Every utterance gets the query's labels."""
    text, grounding = (*query.context, response), query.grounding or None
    roles = (*all_roles(query.roles, len(query.context)), "assistant") if query.roles else None
    # If only the grounding precedes the response, `queries_of` put it in the context. Move it back.
    if grounding is None and roles == ("system", "assistant"):
        text, grounding, roles = text[1:], text[0], None
    topic, *turn_labels = map(query.labels.get, LABELS)
    acts, emotions = (None if label is None else (label,) * len(text) for label in turn_labels)
    return Dialogue(dict.fromkeys(task, text), topic, acts, emotions, roles=roles, grounding=grounding)


def all_roles(last: tuple[str, ...], count: int) -> tuple[str, ...]:
    """Return `count` roles that end with `last`. Earlier roles alternate between user and assistant."""
    order = ("user", "assistant") if last[:1] == ("user",) else ("assistant", "user")
    earlier = (order[distance % 2] for distance in range(count - len(last), 0, -1))
    return (*earlier, *last[max(0, len(last) - count) :])
