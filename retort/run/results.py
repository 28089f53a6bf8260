"""A finished run's replies, score records and metrics.json."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from evaluation.metric import Metric
from evaluation.predictions import Prediction
from evaluation.scores.baselines import BASELINES
from retort.config.targets import option_values
from retort.config.values import flatten
from retort.run.diagnostics import length_sentences
from retort.run.migrations.scores import score_records
from retort.run.run import Run
from retort.run.score_record import ScoreRecord

REFERENCE = "reference"  # a system name that selects the reference responses
# The prefixes of the settings that apply to a run without a model, such as one from `retort import`.
_IMPORT_SETTINGS = ("name", "seed", "run_dir", "model.name", "model.file", "model.hash", "data.", "metrics.")

# With `model=api`, these apply too.
_API_SETTINGS = ("decode.", "exemplars.", "rerank.", "conversations.", "systems.")


class Results:
    """The parts of a finished run that a report reads.

    Attributes:
        metrics: The content of metrics.json.
        settings: The run's settings by dotted key. A run without a model has only those that apply to it.
        code: The optional metrics' `Metric` objects by name, whose formulas a comparison needs. It is empty
            until the caller sets it.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.folder, self.record, self.metrics = run, run.folder, run.record, run.scores()
        self.code: Mapping[str, Metric] = {}
        self.settings = {key: value for key, value in flatten(run.values).items() if _applies(key, run)}
        self._predictions: dict[str, list[Prediction]] = {}

    @cached_property
    def records(self) -> dict[str, ScoreRecord]:
        """Each system's score record, which holds its statistics for each test dialogue."""
        return score_records(self.run)

    @property
    def name(self) -> str:
        return self.folder.path.resolve().name

    def name_among(self, runs: Sequence["Results"]) -> str:
        """Return the run's name, with its parent folder's if another run has that name, as in a study."""
        has_namesake = any(other.name == self.name for other in runs if other is not self)
        return f"{self.folder.path.resolve().parent.name}/{self.name}" if has_namesake else self.name

    @property
    def split(self) -> str:
        """The split that the scores come from: `test` or `valid`."""
        return self.run.evaluated_split

    @property
    def signature(self) -> str:
        """A string that says how the scores were computed, like the signature of sacreBLEU."""
        return self.metrics["signature"]

    @property
    def notes(self) -> list[str]:
        """The caveats about the scores. They may quote the corpus, which a score record's notes never do."""
        return list(dict.fromkeys([*self.run.notes, *self.records["model"].notes]))

    @property
    def lengths(self) -> list[str]:
        """A sentence for each token limit, saying how many texts were truncated."""
        return list(length_sentences(self.metrics["lengths"])) if "lengths" in self.metrics else []

    @property
    def systems(self) -> list[str]:
        return [*self.trained_systems, *(name for name in BASELINES if name in self.metrics["systems"])]

    @property
    def trained_systems(self) -> list[str]:
        """The names of all systems except the baselines."""
        return [name for name in self.metrics["systems"] if name not in BASELINES]

    @property
    def tasks(self) -> list[str]:
        return list(self.metrics["systems"]["model"])

    def scores(self, system: str, task: str) -> dict[str, dict[str, float]]:
        """Return the scores by subset and metric. The system name `REFERENCE` selects the references."""
        systems = self.metrics["systems"] | {REFERENCE: self.metrics.get("references", {})}
        return systems.get(system, {}).get(task, {})

    def predictions(self, system: str) -> list[Prediction]:
        if system not in self._predictions:
            self._predictions[system] = self.run.predictions(system)
        return self._predictions[system]


def _applies(key: str, run: Run) -> bool:
    """Return whether a setting has a meaning for the run. Training settings have none without a model."""
    if run.has_model or key.startswith(_IMPORT_SETTINGS):
        return True
    api_options = tuple(f"model.{name}" for name in ("revision", *option_values(run.values, "model")))
    return run.uses_api and key.startswith((*_API_SETTINGS, *api_options))
