"""What every corpus reader takes and gives."""

from dataclasses import dataclass, field
from pathlib import Path

SPLITS = ("train", "valid", "test")

TOPICS = (
    "ordinary_life",
    "school_life",
    "culture_and_education",
    "attitude_and_emotion",
    "relationship",
    "tourism",
    "health",
    "work",
    "politics",
    "finance",
)
ACTS = ("inform", "question", "directive", "commissive")
EMOTIONS = ("none", "anger", "disgust", "fear", "happiness", "sadness", "surprise")
LABELS = {"topic": TOPICS, "act": ACTS, "emotion": EMOTIONS}


@dataclass(frozen=True, slots=True)
class Dialogue:
    """One conversation, with the same number of utterances in each of its languages.

    Labels are positions in TOPICS, ACTS and EMOTIONS, counted from 0; None means unknown.
    """

    utterances: dict[str, tuple[str, ...]]
    topic: int | None = None
    acts: tuple[int, ...] | None = None
    emotions: tuple[int, ...] | None = None
    bad_labels: bool = False
    response_turns: tuple[int, ...] | None = None  # the turns that may be responses; None allows all
    added: bool | None = None  # true if it joined the datastore after training
    has_persona: bool | None = None  # true if the first utterance is a persona or system prompt
    turns: str | None = None  # in place of data.turns, for a run that is tested on another corpus

    def __len__(self) -> int:
        return len(next(iter(self.utterances.values())))


@dataclass(frozen=True)
class ReadRequest:
    root: Path | None  # None asks for the corpus's download
    languages: tuple[str, ...]
    split_seed: int = 0  # for splits that the corpus does not bring
    for_testing: bool = False  # only the test split is wanted, so a lone file is not divided


# Right replies besides the corpus's own: by task, then by the id of a test example.
References = dict[str, dict[str, list[str]]]


@dataclass
class Corpus:
    splits: dict[str, list[Dialogue]]  # keyed by SPLITS
    notes: list[str] = field(default_factory=list)  # what a reader of the scores must know about this data
    references: References = field(default_factory=dict)
    earlier: list[Dialogue] = field(default_factory=list)  # what the model's ancestor runs trained on
