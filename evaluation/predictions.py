"""One system's reply to one example, and the file that holds such replies."""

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
        id: `<dialogue>:<turn>`, both counted from 0 within the split.
        task: The context's language and the response's, such as `zh-en`.
        context: The utterances before the response, oldest first.
        reference: The corpus's response.
        prediction: The system's reply.
        leaked: Whether the dialogue nearly copies a training dialogue.
        novel: Whether it neither copies nor paraphrases one.
        other_references: Further right replies, from `data.references`.
        evidence: What the system says of its reply. In a file, each entry is a key of its own.
    """

    id: str
    task: str
    context: list[str]
    reference: str
    prediction: str
    leaked: bool
    novel: bool | None = None  # None if it is not known
    other_references: list[str] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)

    @property
    def references(self) -> list[str]:
        return [self.reference, *self.other_references]

    @property
    def subset(self) -> str:
        """The narrowest that holds it."""
        return "leaked" if self.leaked else "novel" if self.novel else "clean"

    def is_in(self, subset: str) -> bool:
        return subset in ("all", self.subset) or (subset == "clean" and not self.leaked)

    @property
    def dialogue(self) -> str:
        return self.id.partition(":")[0]

    @property
    def language(self) -> str:
        return self.task.partition("-")[2]


KEYS = [key.name for key in fields(Prediction) if key.name != "evidence"]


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
            predictions.append(Prediction(**known, evidence=record))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(f"{path}, line {number} is not a prediction: {error}.") from error
    return predictions
