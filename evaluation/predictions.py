"""One system's reply to one example, and the file that holds such replies."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from retort_core.errors import UserError
from retort_core.files import write_text


@dataclass  # not frozen, since `trainer.predict` copies its results field by field
class Prediction:
    id: str  # "<dialogue>:<turn>", both counted from 0 within the split
    task: str  # "<context language>-<response language>"
    context: list[str]
    reference: str
    prediction: str
    leaked: bool
    novel: bool | None = None  # the first release's files do not say
    other_references: list[str] = field(default_factory=list)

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


def write_predictions(path: Path, predictions: Iterable[Prediction]) -> None:
    write_text(path, "".join(json.dumps(asdict(row), ensure_ascii=False) + "\n" for row in predictions))


def read_predictions(path: Path) -> list[Prediction]:
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    predictions = []
    for number, line in enumerate(lines, start=1):
        try:
            predictions.append(Prediction(**json.loads(line)))
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(f"{path}, line {number} is not a prediction: {error}.") from error
    return predictions
