"""What a finished run has left in its folder, read for reporting."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evaluation.baselines import BASELINES
from evaluation.catalogue import METRICS
from evaluation.metric import Metric
from evaluation.predictions import Prediction, read_predictions
from retort.config.composition import read_config
from retort.config.targets import make_metrics
from retort.config.values import flatten
from retort.run.extra_metrics import RecordedMetric
from retort.run.folder import SCORES_FORMAT, RunFolder
from retort.run.systems import SystemPlan
from retort_core.errors import UserError
from retort_core.files import read_versioned_json

REFERENCE = "reference"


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
        values = read_config(folder.config) | {"config_dir": str(config_dir.expanduser().resolve())}
        return cls.read(folder, make_metrics(values))

    @classmethod
    def read(cls, folder: RunFolder, code: Mapping[str, Metric] = METRICS) -> "RunResults":
        if not folder.metrics.is_file():
            raise UserError(f"{folder.path} has no metrics.json: the run has not finished its tests.")
        metrics = read_versioned_json(folder.metrics, SCORES_FORMAT)
        if not metrics.get("systems") or "signature" not in metrics:
            raise UserError(f"{folder.metrics} is damaged: it lacks systems or a signature.")
        return cls(folder, flatten(read_config(folder.config)), folder.read_record(), metrics, code)

    @property
    def own_metrics(self) -> dict[str, dict[str, Any]]:
        """How metrics.json describes those that the run's config adds."""
        return self.metrics.get("metrics", {})

    def metrics_of(self, system: str) -> dict[str, Metric]:
        return METRICS | {
            name: RecordedMetric(name, description, self.folder, system, self.code.get(name))
            for name, description in self.own_metrics.items()
        }

    @property
    def name(self) -> str:
        return self.folder.path.resolve().name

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
        return [*self.trained_systems, *(name for name in BASELINES if name in self.metrics["systems"])]

    @property
    def trained_systems(self) -> list[str]:
        plans = {name: SystemPlan.named(name) for name in self.metrics["systems"] if name not in BASELINES}
        return sorted(plans, key=lambda name: (plans[name].reranker or "", plans[name].retrieval))

    @property
    def tasks(self) -> list[str]:
        return list(self.metrics["systems"][self.systems[0]])

    def sizes(self, task: str) -> dict[str, int]:
        """The number of examples in each subset that has any."""
        return {subset: int(scores["n"]) for subset, scores in self.scores(self.systems[0], task).items()}

    def scores(self, system: str, task: str) -> dict[str, dict[str, float]]:
        """By subset and metric. The references' own figures go by the name REFERENCE."""
        tasks = self.metrics.get("references", {}) if system == REFERENCE else self.metrics["systems"][system]
        return tasks.get(task, {})

    def context_use(self, task: str) -> str | None:
        """A sentence on the model's perplexity with true and shuffled contexts, if that was measured."""
        if (own := self.metrics.get("context", {}).get(task)) is None:
            return None
        low, high = own["ratio_interval"]
        return (
            f"Perplexity on {own['n']:,} {'clean ' * (own['subset'] == 'clean')}test examples: "
            f"{own['perplexity']:.1f}, and {own['shuffled_perplexity']:.1f} with shuffled contexts "
            f"({low:.2f} to {high:.2f} times as high)."
            + " The model shows no use of its context."
            * (low <= 1)
        )

    def predictions(self, system: str) -> list[Prediction]:
        if system not in self._predictions:
            self._predictions[system] = read_predictions(self.folder.predictions(system))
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
