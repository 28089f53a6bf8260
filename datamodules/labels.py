"""Which labels a model has trained on, so that it is given no others."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from datamodules.dialogue import LABELS, Dialogue
from datamodules.examples import Examples
from datamodules.settings import DataSettings

# Without label dropout, a corpus's few faulty lines do not teach a model what an unknown label means.
_LEAST_UNKNOWN_SHARE = 0.05
_FIELDS = {"topic": "topic", "act": "acts", "emotion": "emotions"}


@dataclass(frozen=True)
class TrainingLabels:
    always_unknown: list[str] = field(default_factory=list)  # kinds of label
    # For each kind that was never unknown, the commonest label, which takes an unknown one's place.
    stand_ins: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, train: Examples, settings: DataSettings) -> "TrainingLabels":
        if not settings.labels:
            return cls()
        rows = [row for row, number in enumerate(train.dialogue) if not train.dialogues[number].added]
        counts = Counter(pair for row in rows for pair in train.labels(row).items())
        always_unknown, stand_ins = [], {}
        for kind, names in LABELS.items():
            if settings.label_dropout == 1 or counts[kind, None] == len(rows):
                always_unknown.append(kind)
            elif settings.label_dropout == 0 and counts[kind, None] < _LEAST_UNKNOWN_SHARE * len(rows):
                by_label = [counts[kind, label] for label in range(len(names))]
                stand_ins[kind] = by_label.index(max(by_label))
        return cls(always_unknown, stand_ins)

    def filled(self, dialogue: Dialogue) -> Dialogue:
        changes: dict[str, Any] = {
            _FIELDS[kind]: label if kind == "topic" else (label,) * len(dialogue)
            for kind, label in self.stand_ins.items()
            if getattr(dialogue, _FIELDS[kind]) is None
        }
        return replace(dialogue, **changes) if changes else dialogue


def without_labels(dialogue: Dialogue, kinds: Collection[str]) -> Dialogue:
    changes: dict[str, Any] = {
        _FIELDS[kind]: None for kind in kinds if getattr(dialogue, _FIELDS[kind]) is not None
    }
    return replace(dialogue, **changes) if changes else dialogue
