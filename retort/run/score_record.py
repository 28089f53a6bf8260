"""The score record of one system: all that a table, a confidence interval or a verdict needs.

A system is a way of replying, such as the model or a baseline. A record holds no text of the corpus or the
replies, and no path, so users can commit it. A study keeps these records in its `scores/` folder.
"""

import gzip
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter

from evaluation.metric import Metric
from evaluation.protocols import VALIDATION_PART
from evaluation.scores.catalogue import METRICS
from evaluation.scores.perplexity import LIKELIHOODS
from evaluation.scores.published import ExperimentalSetup
from evaluation.scores.subsets import DialogueCounts, TaskDialogues
from evaluation.statistics.per_dialogue import Means, Statistic, statistic_from_json
from retort.config.values import Values
from retort.run.fingerprint import Fingerprint
from retort_core.errors import UserError
from retort_core.files import atomic_path, text_hash

RECORD_FORMAT = 3

SubsetScores = dict[str, dict[str, int | float]]  # by subset and metric, with the number of examples as `n`


@dataclass(frozen=True)
class MetricDescription:
    """The properties of an optional metric that tables and significance tests need, without its code.

    Attributes:
        tested: Whether differences in this metric get a significance test.
        identity: What determines the metric's scores, such as its model. Scores are comparable only if
            their identities are equal. A record stores only the identity's hash.
        value_range: The lowest and the highest score, or None where there is no bound.
        is_mean: Whether the score is a ratio of two sums. Any other formula needs the metric's code.
        counts_replies: Whether that ratio's denominator is the number of replies that have a value.
    """

    title: str
    higher_is_better: bool | None
    tested: bool
    is_mean: bool
    identity: str | None
    value_range: tuple[float | None, float | None] = (None, None)
    counts_replies: bool = False

    @classmethod
    def of(cls, metric: Metric) -> "MetricDescription":
        lowest, highest = (float(end) if math.isfinite(end) else None for end in metric.value_range)
        metric_class = type(metric)
        return cls(
            metric.title,
            metric.higher_is_better,
            metric.tested,
            metric_class.score is Metric.score,
            metric.identity,
            (lowest, highest),
            metric_class.counts is Metric.counts and metric_class.statistic is Metric.statistic,
        )

    @classmethod
    def in_summary(cls, content: Values) -> "MetricDescription":
        """Read a description from metrics.json. The identity is hashed, since it may hold a path."""
        return _DESCRIPTION.validate_python(content | {"identity": short_hash([content["identity"]])})

    def as_metric(self) -> Metric:
        """Return a metric with this description. It cannot score new replies."""
        metric, (lowest, highest) = Metric(), self.value_range
        metric.title, metric.higher_is_better, metric.tested = self.title, self.higher_is_better, self.tested
        metric.value_range = -math.inf if lowest is None else lowest, math.inf if highest is None else highest
        return metric


@dataclass(frozen=True)
class ScoreWarning:
    """A warning about a system, which a report shows beside that system's verdicts.

    Attributes:
        kind: A short name, such as `pretraining`, `index`, `context` or `repetition`.
        text: A sentence for the reader.
        task: The task that the warning is about, or None for every task.
    """

    kind: str
    text: str
    task: str | None = None


@dataclass(frozen=True)
class ConversationSetup:
    """How a system's conversations on one task were held. Scores are comparable only under equal setups.

    Attributes:
        count: The number of conversations.
        turns: How many turns the system wrote in each conversation.
        openings: The hash of the conversations' openings.
        are_novel: Whether the openings come from novel test dialogues. Openings from a file are not checked
            against the training data.
        partner: The hash of the partner's model and settings, or None for self-chat.
    """

    count: int
    turns: int
    openings: str
    are_novel: bool
    partner: str | None

    @property
    def subsets(self) -> tuple[str, ...]:
        """The subsets of the test set that the conversations belong to, with the narrowest last."""
        return ("all", "clean", "novel") if self.are_novel else ("all",)


@dataclass(frozen=True)
class ConversationScores:
    """The scores of one system's whole conversations on one task.

    Attributes:
        setup: How the conversations were held.
        metrics: The description of each metric.
        values: Each metric's value for each conversation, in the order of the system's file of conversations.
        by_turn: The mean at the system's first turn, its second and so on, for the metrics that score turns.
        turn_titles: The title of each plot of `by_turn`.
        seen: The conversations whose openings come from dialogues that overlap a learned metric's training
            data, as in `TaskDialogues.seen`. That metric's `by_turn` and its novel score exclude them.
        people: The scores of the corpus's own continuations of the same openings, by subset and metric.
    """

    setup: ConversationSetup
    metrics: dict[str, MetricDescription]
    values: dict[str, list[float | None]]
    by_turn: dict[str, list[float | None]]
    turn_titles: dict[str, str]
    seen: dict[str, dict[int, str]]
    people: dict[str, dict[str, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        lengths = {name: len(values) for name, values in self.values.items()}
        if lengths != dict.fromkeys(self.metrics, self.setup.count):
            raise ValueError("each metric needs a value for each conversation")

    @property
    def counts(self) -> DialogueCounts:
        """The statistics for significance tests, in which each conversation is a dialogue of one example."""
        statistics: dict[str, Statistic] = {
            name: Means.of([[value] for value in values]) for name, values in self.values.items()
        }
        tested = [name for name in statistics if self.metrics[name].tested]
        return DialogueCounts(np.ones(self.setup.count, dtype=int), statistics, tested)

    @property
    def dialogues(self) -> TaskDialogues:
        """The conversations, described as the dialogues of `counts`."""
        count = self.setup.count
        return TaskDialogues([1] * count, ["novel"] * count, [None] * count, self.seen)

    def means(self, subset: str) -> dict[str, float]:
        """Return each metric's score on one of `setup.subsets`."""
        scores = self.counts.of_subset(self.dialogues, subset).scores()
        return {name: score for name, score in scores.items() if name != "n"}


# Without conversations, the key is left out of the file. A study names a baseline's file after the hash of
# its content, so a new key would rename the files of existing studies.
OptionalConversationScores = Annotated[
    ConversationScores | None, Field(exclude_if=lambda scores: scores is None)
]


@dataclass(frozen=True)
class TaskRecord:
    """One system's results on one task.

    Attributes:
        contexts: The hash of the test examples' contexts.
        responses: The hash of the test examples' ids and references.
        dialogues: Each test dialogue's size, subset (such as novel) and group of related dialogues.
        published: The test setup, for matching a paper's figures. None if the run altered its corpus.
        scores: The scores as metrics.json has them.
        statistics: The statistics for each dialogue, in JSON form. Metrics with equal statistics share one
            entry, whose key `metrics` lists them.
        diagnostics: Numbers that no table shows, such as `context`, `index` and `reference_tokens`.
        conversations: The scores of the system's whole conversations, if it held any.
    """

    contexts: str
    responses: str
    dialogues: TaskDialogues
    published: ExperimentalSetup | None
    scores: SubsetScores
    statistics: list[Values]
    diagnostics: Values = field(default_factory=dict)
    conversations: OptionalConversationScores = None

    @property
    def replies(self) -> str:
        """A hash of the BLEU statistics. It stands in for the replies, since equal replies share it."""
        return short_hash(self.packed_statistics["bleu1"].values())

    @property
    def packed_statistics(self) -> dict[str, Values]:
        """Each metric's entry of `statistics`, still in JSON form, by the metric's name."""
        return {
            name: {key: entry[key] for key in entry if key != "metrics"}
            for entry in self.statistics
            for name in entry["metrics"]
        }


@dataclass(frozen=True)
class ScoreRecord:
    """The results of one system of one run.

    A baseline's record holds nothing about the run's model, so several runs can share that record.

    Attributes:
        corpus: The corpus's name.
        system: The system's name, such as `knn` or `copy`.
        signature: The facts about how scores were computed that must be equal in a comparison.
        metrics: The descriptions of the metrics that not every run has.
        tasks: The results by task.
        corpus_hash: The hash of the whole corpus. It is None if unknown, as are the next two hashes.
        training_data: The hash of the training split.
        earlier_data: The hash of the training data of the runs that the model was fine-tuned from.
        knows_labels: Whether this is a baseline that received each reference's topic, act or emotion.
        is_main: Whether this is the run's main system: the model with all add-ons, such as kNN.
        seed: The training seed or, for imported replies, the hash of their file.
        model: The hash of the checkpoint or, if there is none, of the imported replies.
        fingerprint: All that the system's replies depend on.
        run_fingerprint: All that the whole run depends on. Only records in a study's `scores/` have it.
        source: The hash of the metrics.json that was written with this record.
        notes: What a reader of the run's scores should know.
        warnings: The warnings to show beside this system's verdicts.
        cost: The seconds, epochs, devices and bytes that the run took.
        baselines: The file in a study's `scores/` of each baseline's record for the same training data.
    """

    corpus: str
    system: str
    signature: list[str]
    metrics: dict[str, MetricDescription]
    tasks: dict[str, TaskRecord]
    corpus_hash: str | None = None
    training_data: str | None = None
    earlier_data: str | None = None
    knows_labels: bool = False
    is_main: bool = False
    seed: int | str | None = None
    model: str | None = None
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    run_fingerprint: Fingerprint | None = None
    source: str | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[ScoreWarning] = field(default_factory=list)
    cost: dict[str, int | float] = field(default_factory=dict)
    baselines: dict[str, str] = field(default_factory=dict)
    format: int = RECORD_FORMAT

    @property
    def split(self) -> str:
        """The split that the scores come from: `test`, or `valid` with `data.evaluate_on=valid`."""
        return "valid" if VALIDATION_PART in self.signature else "test"

    @property
    def conversation_metrics(self) -> dict[str, MetricDescription]:
        """The descriptions of the metrics that the system's conversations were scored with, by name."""
        by_task = [results.conversations.metrics for results in self.tasks.values() if results.conversations]
        return {name: description for metrics in by_task for name, description in metrics.items()}

    def described(self, code: Mapping[str, Metric]) -> dict[str, Metric]:
        """Return the built-in metrics and the optional metrics that the record describes, by name.

        A record stores no formulas, so a metric that is not a mean takes its formula from the `Metric` of
        the same name in `code`.
        """
        metrics = METRICS | LIKELIHOODS
        for name, description in self.metrics.items():
            metrics[name] = description.as_metric()
            if name in code and not description.is_mean:
                metrics[name].score = code[name].score  # type: ignore[method-assign]
        return metrics

    def counts(self, task: str, code: Mapping[str, Metric]) -> DialogueCounts:
        """Return a task's statistics for each dialogue.

        A metric that is not a mean is left out, unless `code` holds the metric object with its formula.
        """
        unknown = [
            name for name, description in self.metrics.items() if not description.is_mean and name not in code
        ]
        metrics = {name: metric for name, metric in self.described(code).items() if name not in unknown}
        stored, sizes = self.tasks[task].packed_statistics, self.tasks[task].dialogues.sizes
        statistics = {
            name: statistic_from_json(stored[name], metrics[name].score) for name in metrics if name in stored
        }
        return DialogueCounts(
            np.array(sizes), statistics, [name for name in statistics if metrics[name].tested]
        )

    @property
    def shared_file(self) -> str:
        """The file name of this baseline's record in a study's `scores/`. Equal records share a file."""
        return f"{self.system}-{short_hash([_RECORD.dump_json(self).decode()])}.json.gz"

    def write(self, path: Path) -> None:
        write_compressed(path, _RECORD.dump_json(self))

    @classmethod
    def from_json(cls, content: Values) -> "ScoreRecord":
        """Parse and validate the content of a record's file. Raise a ValueError if it is damaged."""
        record = _RECORD.validate_python(content)
        for task, results in record.tasks.items():
            dialogues = results.dialogues
            statistics = record.counts(task, {}).statistics.values()
            parts: list[Sized] = [dialogues.subsets, dialogues.groups, *statistics]
            if any(len(part) != len(dialogues.sizes) for part in parts):
                raise ValueError(f"{task} needs statistics for each test dialogue")
        return record

    @classmethod
    def read(cls, path: Path) -> "ScoreRecord":
        with reading_compressed(path) as content:
            return cls.from_json(content)


_RECORD, _DESCRIPTION = TypeAdapter(ScoreRecord), TypeAdapter(MetricDescription)


def write_compressed(path: Path, content: bytes) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(gzip.compress(content, compresslevel=6, mtime=0))


@contextmanager
def reading_compressed(path: Path) -> Iterator[Values]:
    """Yield the JSON content of a score file. Errors in the block are reported as damage to that file."""
    try:
        content = json.loads(gzip.decompress(path.read_bytes()))
        if content["format"] > RECORD_FORMAT:
            raise UserError(f"{path} is from a later Retort. Upgrade Retort.")
        yield content
    except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged. Restore it, or delete it so that Retort rebuilds it.") from error


def short_hash(parts: Iterable[Any]) -> str:
    return text_hash(json.dumps(list(parts)))[:16]
