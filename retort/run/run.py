"""A run's config, stages, corpus, systems and results. Opening a run imports none of its user code.

A stage is a cached step of a run. A system is a way of replying, such as the model, the model with kNN or a
baseline. The ancestors of a run are the runs that its model was fine-tuned from.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from conf.schema import Config
from datamodules.audit.audited import AuditedCorpus
from datamodules.audit.pairs import extra_training_dialogues
from datamodules.dialogue import Dialogue
from datamodules.examples import DividedCorpus, Examples, TrainingLabels
from datamodules.queries import Query, queries_of
from datamodules.settings import Task
from datamodules.tokens.tokenizer import DialogueTokenizer
from evaluation.predictions import Prediction, read_predictions
from retort.config.typed import typed_config
from retort.config.values import Values
from retort.run.fingerprint import with_needs
from retort.run.folder import RunFolder
from retort_core.errors import UserError, require_choice
from retort_core.files import read_json

T = TypeVar("T")

VALIDATION_NOTE = (
    "These are validation scores, for choosing settings. Do not report them as results. "
    "Test the settings that you choose with data.evaluate_on=test."
)


def _model_target_is_system(values: Values) -> bool:
    return str(values["model"]["_target_"]).startswith("retort.pipeline.systems.")


def calls_server(values: Values) -> bool:
    """Return whether these settings describe a run with `model=api`."""
    return _model_target_is_system(values) and "url" in values["model"]


def _read_corpus(run: "Run") -> AuditedCorpus:
    return run.stored_corpus


def _read_predictions(run: "Run", system: str) -> list[Prediction]:
    return read_predictions(run.folder.predictions(system))


def _read_scores(run: "Run") -> Values:
    return run.folder.read_scores()


def _no_notes(run: "Run") -> list[str]:
    return []


@dataclass(frozen=True)
class LazyReaders:
    """The functions that read a run's larger parts on first use.

    For a run folder in an older format, the migrations supply functions that convert what they read.
    """

    corpus: Callable[["Run"], AuditedCorpus] = _read_corpus
    predictions: Callable[["Run", str], list[Prediction]] = _read_predictions
    scores: Callable[["Run"], Values] = _read_scores
    notes: Callable[["Run"], list[str]] = _no_notes  # notes on what a migration has changed


class Run:
    """A run's settings, corpus and results, as its stages and systems see them.

    `open_run` returns a run whose systems are not set up. To generate replies, first call `planned_systems`
    and `place_on`, which are in `retort.pipeline`.

    Attributes:
        values: Every setting, as nested dicts.
        device: This process's device.
    """

    def __init__(self, folder: RunFolder, record: Values, saved: Values) -> None:
        # `record` is the content of run.json, and `saved` is the content of config.yaml.
        self.folder, self.record, self.saved = folder, record, saved
        self.values = saved  # a caller may add overrides to `values`, but only before `config` is first read
        self.readers = LazyReaders()
        self.device: Any = "cpu"
        self.precision = "32-true"
        self.system_factories: Mapping[str, Callable[[], Any]] = {}  # each gives a new, unloaded `System`
        self.partner_factory: Callable[[Run], Any]  # gives the `System` of `conversations.partner`
        self._cache: dict[Callable[[Run], Any], Any] = {}

    def cached(self, make: Callable[["Run"], T]) -> T:
        """Return `make(run)`, which is computed once and then shared by the run's systems and stages."""
        if make not in self._cache:
            self._cache[make] = make(self)
        return self._cache[make]

    # The config.

    @cached_property
    def config(self) -> Config:
        return typed_config(self.values)

    @property
    def has_model(self) -> bool:
        """Whether `model._target_` names a LightningModule, rather than a server or a file of replies."""
        return not _model_target_is_system(self.values)

    @property
    def evaluated_split(self) -> str:
        """The split that the run's scores come from: `test`, or `valid` for choosing settings."""
        return self.values["data"]["evaluate_on"]

    @property
    def uses_api(self) -> bool:
        """Whether a model on a server gives the run's replies, as with `model=api`."""
        return calls_server(self.values)

    @property
    def has_conversations(self) -> bool:
        """Whether the run's systems also hold whole conversations, as with `conversations=self`."""
        return bool(self.values["conversations"]["name"] != "none")

    @property
    def seed(self) -> int | str:
        """The training seed. A run that imports its replies from a file uses the start of the file's hash."""
        file_hash = self.stages.get("test model", {}).get("files", {}).get("model.file")
        return file_hash[:8] if file_hash else self.values["seed"]

    # The stages.

    @property
    def stages(self) -> dict[str, Values]:
        """What run.json records about each finished stage, by the stage's name."""
        return self.record["stages"]

    def update(self, **entries: Any) -> None:
        """Set these entries of run.json, on disk and in `record`."""
        self.folder.update_record(**entries)
        self.record = self.record | entries

    def forget(self, *stages: str) -> None:
        """Mark these stages, and the stages that depend on them, as unfinished."""
        if stale := [name for name in self.stages if self.stage_and_needs(name).intersection(stages)]:
            self.update(stages={name: entry for name, entry in self.stages.items() if name not in stale})

    def stage_and_needs(self, stage: str) -> set[str]:
        """Return the names of this finished stage and of its dependencies."""
        return set(with_needs({name: entry["needs"] for name, entry in self.stages.items()}, [stage]))

    def require_model(self) -> None:
        if self.uses_api:
            raise UserError(
                f"{self.folder.path} calls a server and holds no model. To test other settings, give them to "
                "`retort train model=api`, which repeats no call that was answered."
            )
        if not self.has_model:
            raise UserError(
                f"{self.folder.path} holds imported replies and no model. Use compare, measure or ratings."
            )

    def require_stage(self, stage: str) -> None:
        self.require_model()
        if stage not in self.stages:
            raise UserError(
                f"{self.folder.path} has not finished its {stage} stage. "
                f"Continue it with resume=true run_dir={self.folder.path}."
            )

    def output(self, stage: str) -> Path:
        """Return the folder for the named stage's files, creating it if necessary."""
        self.folder.output(stage).mkdir(parents=True, exist_ok=True)
        return self.folder.output(stage)

    def result(self, stage: str) -> Any:
        """Return the value that the named stage's `run` returned."""
        return read_json(self.folder.result(stage))

    # The corpus.

    @property
    def has_corpus(self) -> bool:
        """Whether the corpus is in the folder. A copy of a run may lack it."""
        return "data" in self.record and self.folder.corpus.is_file()

    @cached_property
    def stored_corpus(self) -> AuditedCorpus:
        """The corpus as it was saved. Its flags for copies of training data may be outdated: see `corpus`."""
        return AuditedCorpus.load(self.folder.corpus)

    @cached_property
    def corpus(self) -> AuditedCorpus:
        """The corpus, with up-to-date flags for the dialogues that copy or paraphrase training data."""
        return self.readers.corpus(self)

    @cached_property
    def divided(self) -> DividedCorpus:
        """The corpus, cut into examples of a context and a response."""
        return DividedCorpus(self.corpus, self.config.data)

    @property
    def examples(self) -> dict[str, Examples]:
        """Each split's examples, which support `len`, `past(row)`, `response(row)` and `task_of(row)`.

        `row` is an example's index, and `past(row)` is its context. With `data.evaluate_on=valid`, the name
        `test` gives validation examples.
        """
        return self.divided.examples

    def queries(self, split: str, rows: Iterable[int] | None = None) -> list[Query]:
        """Return the contexts of a split, for a system to reply to.

        Args:
            split: `train`, `valid` or `test`.
            rows: The indices of the examples. The default is every example in the split.

        Returns:
            A query for each example, with the labels that the model receives.
        """
        examples = self.examples[split]
        return queries_of(examples, range(len(examples)) if rows is None else rows, self.told_labels(split))

    def told_labels(self, split: str) -> list[str]:
        """Return the kinds of label (topic, act, emotion) that systems receive with their queries.

        There are none for a model that cannot read them: one on a server, or one that was not fine-tuned.
        """
        if self.uses_api or (self.has_model and not self.tokenizer.layout.labels):
            return []
        return self.divided.told_labels(split)

    @property
    def has_labelled_examples(self) -> bool:
        return any(query.labels for query in self.queries("test"))

    def seen_dialogues(self) -> list[Dialogue]:
        """Return every dialogue that this run or one of its ancestors trained on."""
        # `earlier` holds the ancestors' dialogues, apart from those that are in this run's training split.
        earlier = self.corpus.earlier or []
        if self.values["trainer"]["max_steps"] == 0 and not self.corpus.inherits_train:
            return earlier  # neither this run nor an ancestor trained on the training split
        # Dialogues from `retort add` went only into the kNN datastore, so the weights never saw them.
        train = (dialogue for dialogue in self.corpus.splits["train"] if not dialogue.added)
        return [*earlier, *train, *extra_training_dialogues(self.corpus.splits)]

    @property
    def split_hashes(self) -> dict[str, str]:
        """The hash of each part of the corpus that a stage may read. `test` is the evaluated split."""
        hashes = self.record["data"]["contents"]
        return hashes | {"test": hashes[self.evaluated_split]}

    @property
    def training_labels(self) -> TrainingLabels:
        """Which kinds of label the training data had, and the defaults for unknown labels."""
        return TrainingLabels(**self.record["labels"])

    # The systems.

    @cached_property
    def tokenizer(self) -> DialogueTokenizer:
        # `fixed_cuts` marks a run that was trained with an earlier release's rule for truncating inputs.
        return DialogueTokenizer.load(self.folder.tokenizer).with_layout(
            legacy_truncation="fixed_cuts" in self.record
        )

    @property
    def has_own_generator(self) -> bool:
        """Whether replies come from a custom network, so that loading best.ckpt needs the user's code."""
        return bool(self.record.get("own_generator"))

    def system(self, name: str) -> Any:
        """Return one of the run's systems, ready to reply.

        Args:
            name: The system's name, such as `model`, `knn+mbr` or `copy`. An unknown name raises a UserError.

        Returns:
            The loaded system. A stage that calls this must list that system's stages in its `needs`.
        """
        require_choice("The system", name, self.system_factories)
        return self.system_factories[name]().loaded()

    # The results.

    def predictions(self, system: str) -> list[Prediction]:
        return self.readers.predictions(self, system)

    def scores(self) -> Values:
        """Return the content of metrics.json."""
        return self.readers.scores(self)

    @property
    def notes(self) -> list[str]:
        """The caveats that a reader of the scores must know."""
        data, knn = self.values["data"], self.values["knn"]
        notes = list(self.record.get("data", {}).get("notes", []))
        if self.evaluated_split == "valid":
            notes.append(VALIDATION_NOTE)
        if data["test_examples"]:
            notes.append(f"Each task was tested on a sample of at most {data['test_examples']:,} examples.")
        store_languages = {Task.parse(task).response for task in knn["tasks"] or data["tasks"]}
        without_store = [task for task in data["tasks"] if Task.parse(task).response not in store_languages]
        if knn["enabled"] and without_store:
            notes.append(
                f"knn.tasks builds no datastore for {', '.join(without_store)}, so the kNN replies there "
                "come from the model alone."
            )
        return [*notes, *self.readers.notes(self)]
