"""A system's reply to one example, and the JSON Lines files of such replies.

A system is a way of replying, such as a model alone, a model with kNN retrieval, or a baseline.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from retort_core.errors import UserError
from retort_core.files import write_text


@dataclass  # not frozen, since `trainer.predict` copies its results field by field
class Prediction:
    """One system's reply to one example.

    Attributes:
        id: The dialogue's index in the split and the response's index in the dialogue, as in `12:3`. Both
            count from 0. If the dialogue has grounding (see `context`), the grounding has index 0.
        task: The context's language and the response's, such as `zh-en`.
        context: The texts before the response, oldest first. Any grounding (background text that nobody
            speaks, such as a persona) comes first.
        reference: The corpus's response.
        prediction: The system's reply.
        leaked: Whether the dialogue nearly copies a training dialogue, or shares its `group` with one.
        novel: Whether the dialogue neither copies nor paraphrases a training dialogue.
        other_references: Additional correct replies, from `data.references`.
        evidence: Details of how the reply was made, such as the retrieved neighbours. In a file, each entry
            is a top-level key.
        messages: The context as chat messages, with `role` and `content`. Grounding has the chat role
            `system`, and the speaker of the response is the `assistant`.
            By default the user and the assistant alternate.
        group: The dialogue's group, such as its conversation id. The bootstrap resamples whole groups.
        labels: The reference's `topic`, `act` and `emotion`, where known, such as `{"act": "question"}`. The
            system did not necessarily see them. None if they were not recorded.
    """

    id: str
    task: str
    context: list[str]
    reference: str
    prediction: str
    leaked: bool
    novel: bool | None = None  # None if unknown
    other_references: list[str] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, str]] = field(default_factory=list)
    group: str | None = None
    labels: dict[str, str] | None = None

    def __post_init__(self) -> None:
        if not self.messages:
            self.messages = [
                {"role": "user" if (len(self.context) - turn) % 2 else "assistant", "content": text}
                for turn, text in enumerate(self.context)
            ]

    @property
    def utterances(self) -> list[str]:
        """The context without its grounding. It is empty if the response opens the dialogue."""
        return [message["content"] for message in self.messages if message["role"] != "system"]

    @property
    def turn(self) -> int:
        """The number of utterances before the response. The reply to the opening utterance is turn 1."""
        return len(self.utterances)

    @property
    def references(self) -> list[str]:
        return [self.reference, *self.other_references]

    @property
    def subset(self) -> str:
        """The example's subset: `leaked`, `novel`, or else `clean`. `is_in` counts `novel` as `clean` too."""
        return "leaked" if self.leaked else "novel" if self.novel else "clean"

    def is_in(self, subset: str) -> bool:
        return subset in ("all", self.subset) or (subset == "clean" and not self.leaked)

    @property
    def dialogue(self) -> str:
        return self.id.partition(":")[0]

    @property
    def language(self) -> str:
        return self.task.partition("-")[2]


# The keys of a line in a file, apart from the evidence. `turn` is written only for users' own scripts.
KEYS = [*(key.name for key in fields(Prediction) if key.name != "evidence"), "turn"]


def write_predictions(path: Path, predictions: Iterable[Prediction]) -> None:
    records = ({key: getattr(row, key) for key in KEYS} | row.evidence for row in predictions)
    write_text(path, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))


def read_predictions(path: Path) -> list[Prediction]:
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    predictions = []
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
            known = {key: record.pop(key) for key in KEYS if key in record}
            known.pop("turn", None)
            predictions.append(Prediction(**known, evidence=record))
            if not all("role" in message and "content" in message for message in predictions[-1].messages):
                raise ValueError("each message needs a role and content")
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(f"{path}, line {number} is not a prediction: {error}.") from error
    return predictions
