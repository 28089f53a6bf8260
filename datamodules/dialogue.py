"""What every corpus reader takes and gives."""

from dataclasses import dataclass, field
from pathlib import Path

from retort_core.errors import UserError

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

    Attributes:
        utterances: What was said, oldest first, by language.
        topic: The dialogue's label.
        acts: A label for each utterance.
        emotions: A label for each utterance.
        bad_labels: Whether the corpus gave labels that could not be used.
        response_turns: The utterances, counted from 0, that may be learnt. None allows each that has an
            utterance or the grounding before it.
        roles: Who said each utterance: `user`, `assistant`, `tool`, `system`, or a speaker's name. None
            stands for two speakers who alternate.
        grounding: Text that the model reads first and the audit ignores, such as a persona or a document.
            It is one text, or one for each language.
        added: True if the dialogue joined the datastore after training.
        turns: In place of `data.turns`, for a run that is tested on another corpus.
        group: A key that related dialogues share, such as the id of the conversation that they were cut
            from. A group stays in one carved split, and is one unit in the bootstrap.
    """

    utterances: dict[str, tuple[str, ...]]
    topic: int | None = None
    acts: tuple[int, ...] | None = None
    emotions: tuple[int, ...] | None = None
    bad_labels: bool = False
    response_turns: tuple[int, ...] | None = None
    roles: tuple[str, ...] | None = None
    grounding: str | dict[str, str] | None = None
    added: bool | None = None
    turns: str | None = None
    group: str | None = None

    def __post_init__(self) -> None:
        if self.roles is not None and len(self.roles) != len(self):
            raise UserError(f"A Dialogue has {len(self)} utterances, but {len(self.roles)} roles.")

    def __len__(self) -> int:
        return len(next(iter(self.utterances.values())))

    @property
    def grounded(self) -> bool:
        return self.grounding is not None

    def texts(self, language: str) -> tuple[str, ...]:
        """All that a model may read in this language: any grounding, then the utterances."""
        utterances = self.utterances[language]
        return utterances if self.grounding is None else (self.text(language, 0), *utterances)

    def text(self, language: str, place: int) -> str:
        """One of `texts`."""
        if self.grounding is None or place:
            return self.utterances[language][place - self.grounded]
        return self.grounding if isinstance(self.grounding, str) else self.grounding[language]


@dataclass(frozen=True)
class ReadRequest:
    """What a corpus reader is asked for.

    Attributes:
        root: `data.root`. None asks for the corpus's download.
        languages: Those that the tasks need.
        split_seed: For splits that the corpus does not bring.
        for_testing: True if only the test split is wanted, so a lone file need not be divided.
    """

    root: Path | None
    languages: tuple[str, ...]
    split_seed: int = 0
    for_testing: bool = False


# Right replies besides the corpus's own: by task, then by the id of a test example.
References = dict[str, dict[str, list[str]]]


@dataclass
class Corpus:
    """What a corpus reader gives.

    Attributes:
        splits: The dialogues of `train`, `valid` and `test`.
        notes: What a reader of the scores must know about this data. They appear in the report.
        references: Further right replies, by task and then by the id of a test example.
        earlier: What the model's ancestor runs trained on.
        lost_hash: The hash of an ancestor run's training data, if that data is gone. Retort sets it.
    """

    splits: dict[str, list[Dialogue]]
    notes: list[str] = field(default_factory=list)
    references: References = field(default_factory=dict)
    earlier: list[Dialogue] = field(default_factory=list)
    lost_hash: str | None = None
