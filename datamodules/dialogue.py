"""The input and output types of a corpus reader."""

from dataclasses import dataclass, field
from pathlib import Path

from retort_core.errors import UserError

SPLITS = ("train", "valid", "test")
# `data.preferences` adds two splits of preference pairs to a corpus, for training and for validation.
PAIR_SPLITS = {"train": "train_pairs", "valid": "valid_pairs"}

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

    Labels are indices into TOPICS, ACTS and EMOTIONS, counted from 0; None means unknown.

    Attributes:
        utterances: What was said, oldest first, by language.
        topic: The dialogue's topic label.
        acts: A label for each utterance.
        emotions: A label for each utterance.
        bad_labels: Whether the corpus gave unusable labels, such as fewer acts than utterances.
        response_turns: The utterances, counted from 0, that may be used as responses. If None, every
            utterance that follows another utterance or the grounding may be used.
        roles: Who said each utterance: `user`, `assistant`, `tool`, `system`, or a speaker's name. None
            means that two speakers alternate.
        grounding: Text that the model reads first, such as a persona or a document. Give one text, or a
            dict with a text for each language. The check for train-test overlap ignores the grounding.
        added: True if the dialogue was added to the kNN datastore after training, by `retort add`.
        turns: Overrides `data.turns`, the rule for which utterances are responses. When a run is tested on
            another corpus, Retort sets it so that the training and validation dialogues keep their rule.
        group: A key that related dialogues share, such as the id of the conversation that they came from.
            Retort keeps a group in one split, and bootstrap tests resample it as one unit.
        rejected: A worse reply than the last utterance, for preference training. Give one text, or a dict
            with a text for each language. Several pairs for one context are several dialogues.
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
    rejected: str | dict[str, str] | None = None

    def __post_init__(self) -> None:
        if self.roles is not None and len(self.roles) != len(self):
            raise UserError(f"A Dialogue has {len(self)} utterances, but {len(self.roles)} roles.")

    def __len__(self) -> int:
        return len(next(iter(self.utterances.values())))

    @property
    def grounded(self) -> bool:
        return self.grounding is not None

    def texts(self, language: str) -> tuple[str, ...]:
        """Return all the text in this language: the grounding, if any, and then the utterances."""
        utterances = self.utterances[language]
        return utterances if self.grounding is None else (self.text(language, 0), *utterances)

    def text(self, language: str, index: int) -> str:
        """Return `texts(language)[index]` without building the tuple."""
        if self.grounding is None or index:
            return self.utterances[language][index - self.grounded]
        return self.grounding if isinstance(self.grounding, str) else self.grounding[language]

    def rejected_text(self, language: str) -> str | None:
        """Return the rejected reply in this language, or None if there is none."""
        return self.rejected.get(language) if isinstance(self.rejected, dict) else self.rejected


@dataclass(frozen=True)
class ReadRequest:
    """The arguments of a corpus reader.

    Attributes:
        root: The value of `data.root`. None means that the corpus should be downloaded.
        languages: The languages that `data.tasks` needs.
        split_seed: The seed for creating any splits that the corpus lacks.
        for_testing: True if only the test split will be used, so a single file need not be divided.
    """

    root: Path | None
    languages: tuple[str, ...]
    split_seed: int = 0
    for_testing: bool = False


# Extra reference replies, by task and then by test example id.
References = dict[str, dict[str, list[str]]]


@dataclass
class Corpus:
    """The result of a corpus reader.

    Attributes:
        splits: The dialogues of `train`, `valid` and `test`.
        notes: Caveats about this data, which appear in the report.
        references: Extra reference replies, by task and then by test example id.
        earlier: The training dialogues of ancestor runs, which are the runs that this model's weights came
            from.
        lost_hash: The recorded hash of an ancestor run's training data, if Retort cannot find that data.
            Readers leave it unset.
    """

    splits: dict[str, list[Dialogue]]
    notes: list[str] = field(default_factory=list)
    references: References = field(default_factory=dict)
    earlier: list[Dialogue] = field(default_factory=list)
    lost_hash: str | None = None
