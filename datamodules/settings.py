"""The `data.*` settings."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from retort_core.errors import UserError, require, require_choice

# The most tokens besides text in a source (the model's input): a start token, three labels, a language tag.
SOURCE_CONTROL_TOKENS = 5
# The subsets that tuning and validation can use. A clean dialogue is not a near copy of training data. A
# novel dialogue is clean, and is not a paraphrase of training data either.
HELD_OUT_SUBSETS = ("all", "clean", "novel")
# The splits that a run can be evaluated on, each with its name in messages.
SPLIT_TITLES = {"valid": "validation", "test": "test"}
_DEDUPE = {
    **dict.fromkeys(("false", "no", "n", "off", "0"), False),
    **dict.fromkeys(("true", "yes", "y", "on", "1"), True),
    "novel": "novel",
}


class Task(NamedTuple):
    """A pair of languages: one for the context, and one for the response."""

    context: str
    response: str

    @classmethod
    def parse(cls, name: str) -> "Task":
        languages = name.strip().lower().split("-")
        if len(languages) != 2 or not all(language.isidentifier() for language in languages):
            raise UserError(
                f"data.tasks has the invalid task {name}. Write the context's language, a hyphen and the "
                "response's language, such as en-en or zh-en."
            )
        return cls(*languages)

    def __str__(self) -> str:
        return f"{self.context}-{self.response}"


@dataclass(frozen=True)
class Limits:
    """Length limits in tokens, used where a length setting is null.

    Limits derived from the training split are at least these defaults, unless the model's maximum length or
    another length setting is too small.
    """

    utterance: int = 128  # one utterance, with its EOS
    source: int = 256  # the model's whole input
    future: int = 128  # the response and the utterances after it, for methods that train on them
    reply: int = 64  # a generated reply


@dataclass
class DataSettings:
    name: str = "demo"
    reader: str = "datamodules.corpora.demo.read"  # the import path of the function that reads the corpus
    # The corpus's folder, file or archive. If null, a known corpus is downloaded.
    root: str | None = None
    tasks: list[str] = field(default_factory=lambda: ["en-en"])
    # Which utterances are responses: `all` but the first, those of XDailyDialog's `released` script, or those
    # of the `hdld` paper. With `reversed`, each utterance is predicted from the ones after it.
    turns: str = "all"
    limit: int | None = None  # use only this many dialogues from the start of each split
    # The split that the systems reply to and are scored on. With `valid`, the validation split takes the test
    # split's place, so that settings can be chosen without seeing any test score.
    evaluate_on: str = "test"
    test_examples: int | None = None  # test on a fixed sample of this many examples per task
    references: str | None = None  # a file of extra reference replies for the test examples
    # A file of preference pairs to train on in place of the training split. The corpus is still used for
    # validation, testing, baselines and retrieval.
    preferences: str | None = None
    split_seed: int = 0  # the seed for creating splits that the corpus lacks
    # If true, remove each training dialogue that has a near copy in the validation or test split. If `novel`,
    # also remove each one that has a paraphrase there.
    dedupe: Any = False
    # A held-out dialogue is leaked if one training dialogue contains at least this share of its 4-grams.
    leak_threshold: float = 0.25
    labels: bool = True  # whether the model reads the response's topic, act and emotion
    # If false, the labels are hidden at test time from a model that was trained with them.
    test_labels: bool = True
    label_dropout: float = 0.1  # the probability that a label is replaced by "unknown" in training
    # The next three are the length limits that `Limits` describes. A null limit is derived from the training
    # split and the model's maximum length.
    source_tokens: int | None = None
    future_tokens: int | None = None
    utterance_tokens: int | None = None
    batch_size: int | None = None  # examples per optimiser step, over all devices
    batch_tokens: int | None = 1024  # padded source tokens per optimiser step, over all devices
    # Tokens per forward pass. If null, the number is derived from the device's memory.
    device_tokens: int | None = None

    def __post_init__(self) -> None:
        self.tasks = [str(Task.parse(name)) for name in self.tasks]
        distinct = 0 < len(self.tasks) == len(set(self.tasks))
        require(distinct, "data.tasks", self.tasks, "one or more different tasks")
        require_choice("data.turns", self.turns, ("all", "released", "hdld", "reversed"))
        require_choice("data.evaluate_on", self.evaluate_on, SPLIT_TITLES)
        if self.preferences is not None:
            require(len(self.tasks) == 1, "data.tasks", self.tasks, "a single task with data.preferences")
            require(
                self.turns != "reversed", "data.turns", self.turns, "a forward order with data.preferences"
            )
        for key in ("limit", "test_examples", "batch_size", "batch_tokens", "device_tokens"):
            value = getattr(self, key)
            require(value is None or value > 0, f"data.{key}", value, "at least 1")
        if (self.batch_size is None) == (self.batch_tokens is None):
            raise UserError(
                "Set exactly one of data.batch_size and data.batch_tokens, and set the other to null."
            )
        dedupe = _DEDUPE.get(str(self.dedupe).lower())
        require(dedupe is not None, "data.dedupe", self.dedupe, "false, true or novel")
        self.dedupe = dedupe
        require(self.split_seed >= 0, "data.split_seed", self.split_seed, "at least 0")
        require(0 < self.leak_threshold <= 1, "data.leak_threshold", self.leak_threshold, "in (0, 1]")
        require(0 <= self.label_dropout <= 1, "data.label_dropout", self.label_dropout, "from 0 to 1")
        utterance = Limits.utterance if self.utterance_tokens is None else self.utterance_tokens
        require(utterance > 1, "data.utterance_tokens", utterance, "at least 2")
        for key, extra in (("source_tokens", SOURCE_CONTROL_TOKENS), ("future_tokens", 0)):
            least, value = utterance + extra, getattr(self, key)
            room = f"at least {least}, to hold one utterance of data.utterance_tokens={utterance}"
            require(value is None or value >= least, f"data.{key}", value, room)

    def limits(self, fitted: Limits | None = None) -> Limits:
        """Return the length limits: each setting that is given, and the `fitted` limit for the rest.

        `fitted` holds the limits that were derived from the training split.
        """
        fitted, source, future = fitted or Limits(), self.source_tokens, self.future_tokens
        caps = filter(None, [source and source - SOURCE_CONTROL_TOKENS, future])
        utterance = self.utterance_tokens or min([fitted.utterance, *caps])
        return Limits(
            utterance,
            source or max(fitted.source, utterance + SOURCE_CONTROL_TOKENS),
            future or max(fitted.future, utterance),
            fitted.reply,
        )

    def within(self, fitted: Limits | None) -> "DataSettings":
        """Return these settings with each null length replaced by its value in `limits(fitted)`."""
        limits = self.limits(fitted)
        return replace(
            self, utterance_tokens=limits.utterance, source_tokens=limits.source, future_tokens=limits.future
        )

    @property
    def parsed_tasks(self) -> list[Task]:
        return [Task.parse(name) for name in self.tasks]

    @property
    def languages(self) -> tuple[str, ...]:
        return tuple(sorted({language for task in self.parsed_tasks for language in task}))

    @property
    def response_languages(self) -> tuple[str, ...]:
        return tuple(sorted({task.response for task in self.parsed_tasks}))


@dataclass(frozen=True)
class Views:
    """The extra inputs that a training method needs besides the context and the response.

    The past is the context before the response. The future is the response and the utterances after it.

    Attributes:
        backward: Adds `Batch.backward`: the reversed future, with the past's last utterance as its target.
        dialogue: Adds `Batch.dialogue`: the past and the future as one sequence.
        length_ratio: If set, the past or the future is trimmed in training, to leave about this many past
            utterances per future utterance.
        future: Adds `Batch.future`: the utterances after the response, in their order.
        rejected: Adds `Batch.rejected`, for preference training. The method then trains only on pairs: the
            examples that have a rejected reply. `data.label_dropout` is not applied, so an example's input is
            the same in every epoch.
    """

    backward: bool = False
    dialogue: bool = False
    length_ratio: float | None = None
    future: bool = False
    rejected: bool = False
