"""What a finished run has left in its folder, read for reporting."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from datamodules.audit.audited import AuditedCorpus
from datamodules.divided import DividedCorpus
from evaluation.baselines import BASELINES
from evaluation.catalogue import METRICS
from evaluation.metric import Metric
from evaluation.predictions import Prediction, read_predictions
from evaluation.protocols import is_first_rule
from evaluation.training_text import TrainingText
from retort.config.composition import read_config
from retort.config.targets import make_metrics
from retort.config.typed import typed_config
from retort.config.values import flatten
from retort.run.extra_metrics import RecordedMetric
from retort.run.folder import SCORES_FORMAT, RunFolder
from retort.run.scoring import baseline_predictions, has_labelled_baselines, with_novel_flags
from retort.run.systems import SystemPlan
from retort_core.errors import UserError
from retort_core.files import read_json, read_versioned_json

REFERENCE = "reference"
_OF_IMPORTED_RUNS = ("name", "seed", "run_dir", "model.name", "data.", "metrics.")
_FIRST_BLEURT = {"title": "BLEURT", "higher_is_better": True, "tested": False, "is_mean": True}


@dataclass(frozen=True, eq=False)
class RunResults:
    folder: RunFolder
    settings: dict[str, Any]  # the config under dotted keys
    record: dict[str, Any]
    metrics: dict[str, Any]
    code: Mapping[str, Metric]  # of the run's own metrics, where it is at hand
    _predictions: dict[str, list[Prediction]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def open(cls, path: Path, config_dir: Path | None = None) -> "RunResults":
        folder = RunFolder.open(path)
        if config_dir is None:
            return cls.read(folder)
        run = cls.read(folder)
        settings = {name: own["settings"] for name, own in run.own_metrics.items() if not own["is_mean"]}
        return replace(
            run,
            code=make_metrics({"metrics": settings, "config_dir": str(config_dir.expanduser().resolve())}),
        )

    @classmethod
    def read(cls, folder: RunFolder, code: Mapping[str, Metric] = METRICS) -> "RunResults":
        if not folder.metrics.is_file():
            raise UserError(f"{folder.path} has no metrics.json: the run has not finished its tests.")
        metrics = read_versioned_json(folder.metrics, SCORES_FORMAT)
        if not metrics.get("systems") or "signature" not in metrics:
            raise UserError(f"{folder.metrics} is damaged: it lacks systems or a signature.")
        settings, record = flatten(read_config(folder.config)), folder.read_record()
        if source := record.get("imported"):
            settings = {key: own for key, own in settings.items() if key.startswith(_OF_IMPORTED_RUNS)}
            settings |= {} if source["named"] else {"replies": source["hash"]}
        return cls(folder, settings, record, metrics, code)

    @cached_property
    def outdated_corpus(self) -> DividedCorpus | None:
        """Of a run that the first release scored. What that left out is worked out from this, in memory."""
        if not is_first_rule(self.signature) or not self.folder.corpus.exists():
            return None
        return DividedCorpus(
            AuditedCorpus.load(self.folder.corpus), typed_config(read_config(self.folder.config)).data
        )

    @cached_property
    def has_labelled_baselines(self) -> bool:
        if self.outdated_corpus is not None:
            return has_labelled_baselines(self.outdated_corpus)
        return self.metrics.get("labelled_baselines", False)

    @cached_property
    def training(self) -> TrainingText | None:
        """Only where the stored scores that rest on it are outdated."""
        return None if self.outdated_corpus is None else TrainingText(self.outdated_corpus.training_text())

    @property
    def own_metrics(self) -> dict[str, dict[str, Any]]:
        """How metrics.json describes those that not every run has."""
        model = self.metrics.get("bleurt_model")
        return ({"bleurt": _FIRST_BLEURT | {"identity": model}} if model else {}) | self.metrics.get(
            "metrics", {}
        )

    def metrics_of(self, system: str) -> dict[str, Metric]:
        return METRICS | {
            name: RecordedMetric(name, description, self.folder, system, self.code.get(name))
            for name, description in self.own_metrics.items()
        }

    @property
    def name(self) -> str:
        return self.folder.path.resolve().name

    @property
    def seed(self) -> int | str:
        """Imported replies have none, so their file's hash tells one training from another."""
        return self.record["imported"]["hash"] if "imported" in self.record else self.settings["seed"]

    @property
    def signature(self) -> str:
        return self.metrics["signature"]

    @property
    def notes(self) -> list[str]:
        most = self.settings.get("data.test_examples")
        sampled = [f"Each task was tested on a sample of at most {most:,} examples."] if most else []
        return [*self.record.get("data", {}).get("notes", []), *sampled]

    @property
    def systems(self) -> list[str]:
        return [
            *self.trained_systems,
            *(name for name in BASELINES if name in self.metrics["systems"] or self.outdated_corpus),
        ]

    @property
    def trained_systems(self) -> list[str]:
        plans = {name: SystemPlan.named(name) for name in self.metrics["systems"] if name not in BASELINES}
        return sorted(plans, key=lambda name: (plans[name].reranker or "", plans[name].retrieval))

    @property
    def tasks(self) -> list[str]:
        return list(self.metrics["systems"][self.systems[0]])

    def recall(self, task: str) -> float | None:
        """The share of the nearest keys that the task's index finds, if it is an approximate one."""
        manifest = self.folder.datastores / task.partition("-")[2] / "manifest.json"
        return (
            read_json(manifest).get("index", {}).get("recall", {}).get("value")
            if manifest.is_file()
            else None
        )

    def sizes(self, task: str) -> dict[str, int]:
        """The number of examples in each subset that has any."""
        return {subset: int(scores["n"]) for subset, scores in self.scores(self.systems[0], task).items()}

    def scores(self, system: str, task: str) -> dict[str, dict[str, float]]:
        """By subset and metric. The references' own figures go by the name REFERENCE."""
        tasks = (
            self.metrics.get("references", {})
            if system == REFERENCE
            else self.metrics["systems"].get(system, {})
        )
        return tasks.get(task, {})

    def predictions(self, system: str) -> list[Prediction]:
        if system not in self._predictions:
            corpus = self.outdated_corpus
            if corpus is not None and system in BASELINES:
                rows = baseline_predictions(corpus, system, self.settings["seed"])
            else:
                rows = read_predictions(self.folder.predictions(system))
            self._predictions[system] = rows if corpus is None else with_novel_flags(rows, corpus)
        return self._predictions[system]

    def replies(self, systems: list[str]) -> list[dict[str, Prediction]]:
        """For each example, the given systems' predictions."""
        columns = {system: self.predictions(system) for system in systems}
        examples = [(row.task, row.id) for row in columns[systems[0]]]
        for system, rows in columns.items():
            if [(row.task, row.id) for row in rows] != examples:
                raise UserError(
                    f"{self.folder.predictions(system)} and {self.folder.predictions(systems[0])} "
                    f"hold different examples ({len(rows)} and {len(examples)})."
                )
        return [dict(zip(columns, rows, strict=True)) for rows in zip(*columns.values(), strict=True)]


def open_runs(paths: Iterable[Path], config_dir: Path | None = None) -> list[RunResults]:
    """A folder that is named twice counts once."""
    unique: dict[Path, Path] = {}
    for path in paths:
        unique.setdefault(path.expanduser().resolve(), path)
    return [RunResults.open(path, config_dir) for path in unique.values()]
