"""What a system is asked: a context as text, without its response."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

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
    """

    task: str
    context: tuple[str, ...]
    grounding: str | None = None
    labels: Mapping[str, int] = field(default_factory=dict)
    number: int = 0
    id: str | None = None
    explain: bool = False


def queries_of(examples: Examples, rows: Iterable[int], label_kinds: Collection[str] = ()) -> list[Query]:
    """Of the responses' labels, they hold only these kinds."""
    queries = []
    for row in rows:
        past, labels = examples.past(row), examples.labels(row)
        has_persona = examples.dialogues[examples.dialogue[row]].has_persona and len(past) > 1
        queries.append(
            Query(
                str(examples.task_of(row)),
                past[1:] if has_persona else past,
                past[0] if has_persona else None,
                {kind: label for kind in label_kinds if (label := labels[kind]) is not None},
                int(row),
                examples.id(row),
            )
        )
    return queries


def examples_of(queries: Sequence[Query], task: Task) -> Examples:
    """An example for each query, with an empty response."""
    dialogues = []
    for query in queries:
        text = (*filter(None, [query.grounding]), *query.context, "")
        topic, *others = map(query.labels.get, LABELS)
        acts, emotions = (None if label is None else (label,) * len(text) for label in others)
        dialogues.append(
            Dialogue(dict.fromkeys(task, text), topic, acts, emotions, has_persona=bool(query.grounding))
        )
    rows, turns = np.arange(len(queries)), np.array([len(one) - 1 for one in dialogues], np.int64)
    return Examples(dialogues, [task], np.zeros_like(rows), rows, turns)
