"""What a system is asked: a context as text, without its response."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from datamodules.dialogue import LABELS, Dialogue
from datamodules.examples import Examples
from datamodules.settings import Task


@dataclass(frozen=True)
class Query:
    """One context to reply to. A wrapper passes on a changed one with `dataclasses.replace`.

    Attributes:
        task: The context's language and the reply's, such as `zh-en`.
        context: The utterances so far, oldest first.
        grounding: Text that the model reads before the context, such as a persona or a document.
        labels: The reply's known labels by kind, as positions in `datamodules.dialogue.LABELS`.
        number: Seeds the samples, so that they do not depend on the batch or the device.
        id: `<dialogue>:<turn>` for an example of a split, and None in a chat.
        explain: Asks for evidence that is too costly to give with every reply.
        roles: Who said the utterances of the context: `user`, `assistant`, `tool` or `system`. They are
            matched from the end, and before the first of them the user and the assistant alternate. So they
            still fit a context that has gained or lost turns at its start. None leaves all to alternate.
        decoding: The `decode` settings that differ from the run's, such as those that a reranker asks for.
            Queries that are answered together have the same.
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

    @property
    def messages(self) -> list[dict[str, str]]:
        """The grounding and the context as `role` and `content`. Grounding has the role `system`."""
        turns = list(zip(all_roles(self.roles or (), len(self.context)), self.context, strict=True))
        if self.grounding:
            turns.insert(0, ("system", self.grounding))
        return [{"role": role, "content": text} for role, text in turns]

    @property
    def utterances(self) -> list[str]:
        """The context without its system messages. It is empty if the reply opens the dialogue."""
        return [message["content"] for message in self.messages if message["role"] != "system"]


def queries_of(examples: Examples, rows: Iterable[int], label_kinds: Collection[str] = ()) -> list[Query]:
    """Return a query for each of these examples, with only these kinds of its response's labels."""
    queries = []
    for row in rows:
        dialogue, past, labels = examples.dialogue_of(row), examples.past(row), examples.labels(row)
        # A context is never empty: a response that opens the talk answers the grounding.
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
    """An example for each query, with an empty response."""
    dialogues = [dialogue_of(query, task) for query in queries]
    rows = np.arange(len(queries))
    turns = np.array([dialogue.grounded + len(dialogue) - 1 for dialogue in dialogues], np.int64)
    return Examples(dialogues, [task], np.zeros_like(rows), rows, turns)


def dialogue_of(query: Query, task: Task, response: str = "") -> Dialogue:
    """The query's context and then the response, which every utterance shares its labels with."""
    text, grounding = (*query.context, response), query.grounding or None
    roles = (*all_roles(query.roles, len(query.context)), "assistant") if query.roles else None
    if grounding is None and roles == ("system", "assistant"):  # as `queries_of` holds an opening
        text, grounding, roles = text[1:], text[0], None
    topic, *others = map(query.labels.get, LABELS)
    acts, emotions = (None if label is None else (label,) * len(text) for label in others)
    return Dialogue(dict.fromkeys(task, text), topic, acts, emotions, roles=roles, grounding=grounding)


def all_roles(last: tuple[str, ...], count: int) -> tuple[str, ...]:
    """So many roles that end as `last` does."""
    order = ("user", "assistant") if last[:1] == ("user",) else ("assistant", "user")
    earlier = (order[distance % 2] for distance in range(count - len(last), 0, -1))
    return (*earlier, *last[max(0, len(last) - count) :])
