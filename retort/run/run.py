"""A run: its config, stages, corpus, systems and results. Opening one imports nothing that it names."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conf.schema import Config
from datamodules.audit.audited import LOST, AuditedCorpus
from datamodules.divided import DividedCorpus
from datamodules.examples import Examples
from datamodules.labels import TrainingLabels
from datamodules.queries import Query, queries_of
from datamodules.settings import Task
from datamodules.tokens.tokenizer import DialogueTokenizer
from evaluation.predictions import Prediction, read_predictions
from retort.config.typed import typed_config
from retort.config.values import Values, flatten, is_under
from retort.run.ancestry import Ancestry, notes_on_unknown_data
from retort.run.folder import SCORES_FORMAT, RunFolder
from retort.run.results import Results
from retort.run.system import System, planned_systems
from retort_core.errors import UserError, require_choice
from retort_core.files import read_json, read_versioned_json

if TYPE_CHECKING:
    from retort.run.model import TrainedModel


class Run:
    """What a stage or a system may ask of the run that it belongs to.

    Attributes:
        values: Every setting, as nested dicts.
        device: This process's device.
    """

    def __init__(self, folder: RunFolder, record: Values, saved: Values) -> None:
        self.folder, self.record, self.saved = folder, record, saved
        self.values = saved  # a chat puts its own here, before it asks for anything else
        self.device: Any = "cpu"

    def upgrade(self) -> None:
        """Bring the folder to today's format, before anything else is written in it."""

    # Its config.

    @cached_property
    def config(self) -> Config:
        return typed_config(self.values)

    @cached_property
    def _saved_settings(self) -> Values:
        return flatten(self.saved)

    @cached_property
    def precision(self) -> str:
        from retort.run.devices import precision_for

        return precision_for(self.config.trainer.precision, self.record.get("precision"), self.device)

    # Its stages.

    @property
    def stages(self) -> dict[str, Values]:
        """Those that have finished, each with all that it read."""
        return self.record["stages"]

    def update(self, **entries: Any) -> None:
        self.folder.update_record(**entries)
        self.record = self.record | entries

    def forget(self, *stages: str) -> None:
        """These stages, and all that rest on them."""
        if gone := [name for name in self.stages if self.rests_on(name).intersection(stages)]:
            self.update(stages={name: entry for name, entry in self.stages.items() if name not in gone})

    def rests_on(self, stage: str) -> set[str]:
        """A finished stage, and all that it needed."""
        found, waiting = set(), [stage]
        while waiting:
            found.add(name := waiting.pop())
            waiting += [need for need in self.stages.get(name, {}).get("needs", ()) if need not in found]
        return found

    def has_read(self, stages: Iterable[str], key: str) -> bool:
        return any(is_under(key, self.stages[name]["reads"]) for name in stages if name in self.stages)

    def setting_in(self, stage: str, key: str) -> str:
        """The value that a finished stage ran with, as JSON text."""
        return self.stages[stage].get("settings", {}).get(key, json.dumps(self._saved_settings.get(key)))

    def require_model(self) -> None:
        if "imported" in self.record:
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
        """The folder for the files of the stage with this name. It is made if it is absent."""
        self.folder.output(stage).mkdir(parents=True, exist_ok=True)
        return self.folder.output(stage)

    def result(self, stage: str) -> Any:
        """What the stage with this name returned."""
        return read_json(self.folder.result(stage))

    # Its corpus.

    @cached_property
    def stored_corpus(self) -> AuditedCorpus:
        return AuditedCorpus.load(self.folder.corpus)

    @property
    def corpus(self) -> AuditedCorpus:
        """With today's leak flags."""
        return self.stored_corpus

    @cached_property
    def divided(self) -> DividedCorpus:
        return DividedCorpus(self.corpus, self.config.data)

    @property
    def examples(self) -> dict[str, Examples]:
        """By split. Each has a length, and gives `past(row)`, `response(row)` and `task_of(row)`."""
        return self.divided.examples

    def queries(self, split: str, rows: Iterable[int] | None = None) -> list[Query]:
        """The contexts of a split, for a system to reply to.

        Args:
            split: `train`, `valid` or `test`.
            rows: Numbers of examples. The default is all of them.

        Returns:
            A query for each, with the labels that the model is told.
        """
        examples = self.examples[split]
        return queries_of(examples, range(len(examples)) if rows is None else rows, self.told_labels(split))

    def told_labels(self, split: str) -> list[str]:
        """The kinds of label that every system gets. A model that never trained has no tokens for any."""
        has_tokens = "imported" in self.record or self.tokenizer.layout.labels
        return self.divided.told_labels(split) if has_tokens else []

    @property
    def has_labelled_examples(self) -> bool:
        return any(query.labels for query in self.queries("test"))

    def ancestry(self, descendants: frozenset[Path]) -> Ancestry:
        """What the model had seen before this run."""
        return Ancestry(self.stored_corpus.earlier or [], notes_on_unknown_data(self.stored_corpus))

    @property
    def has_seen_other_data(self) -> bool:
        """Whether an ancestor run trained on dialogues that this run's training split lacks."""
        return "earlier" in self.record["data"]["hashes"] or LOST in self.record["data"]["notes"]

    @property
    def split_hashes(self) -> dict[str, str]:
        return self.record["data"]["contents"]

    @property
    def training_labels(self) -> TrainingLabels:
        return TrainingLabels(**self.record["labels"])

    # Its systems.

    @cached_property
    def tokenizer(self) -> DialogueTokenizer:
        return DialogueTokenizer.load(self.folder.tokenizer)

    @property
    def has_own_generator(self) -> bool:
        """Whether best.ckpt opens only with the method's code."""
        return bool(self.record.get("own_generator"))

    @cached_property
    def model(self) -> "TrainedModel":
        from retort.run.model import TrainedModel

        return TrainedModel(self)

    def system(self, name: str) -> System:
        """One of the run's systems, ready to reply.

        Args:
            name: Such as `model`, `knn`, `knn+mbr` or `copy`. An unknown name is an error.

        Returns:
            The system. A stage that asks for it must need that system's stages.
        """
        systems = planned_systems(self)
        require_choice("The system", name, systems)
        return systems[name].loaded()

    # Its results.

    def predictions(self, system: str) -> list[Prediction]:
        return read_predictions(self.folder.predictions(system))

    def scores(self) -> Values:
        """The content of metrics.json."""
        if not self.folder.metrics.is_file():
            raise UserError(f"{self.folder.path} has no metrics.json: the run has not finished its tests.")
        content = read_versioned_json(self.folder.metrics, SCORES_FORMAT)
        if not content.get("systems") or "signature" not in content:
            raise UserError(f"{self.folder.metrics} is damaged: it lacks systems or a signature.")
        return content

    @property
    def notes(self) -> list[str]:
        """What a reader of the scores must know."""
        most = self.values["data"]["test_examples"]
        sampled = [f"Each task was tested on a sample of at most {most:,} examples."] if most else []
        knn, tasks = self.values["knn"], self.values["data"]["tasks"]
        stored = {Task.parse(task).response for task in knn["tasks"] or tasks}
        if knn["enabled"] and (alone := [task for task in tasks if Task.parse(task).response not in stored]):
            sampled.append(
                f"knn.tasks leaves {', '.join(alone)} without a datastore, so kNN is the model there."
            )
        return [*self.record.get("data", {}).get("notes", []), *sampled]

    @cached_property
    def results(self) -> Results:
        return Results(self)
