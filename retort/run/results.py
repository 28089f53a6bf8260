"""A finished run's replies and scores, in the forms that tables and pages ask for."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from evaluation.counts import unknown_words_note
from evaluation.metric import Metric
from evaluation.predictions import Prediction
from evaluation.scores.baselines import BASELINES
from evaluation.scores.catalogue import METRICS
from evaluation.statistics.units import Seen
from retort.config.values import flatten
from retort.run.extra_metrics import recorded_metrics, reference_losses, unscored_replies
from retort.run.migrations.scores import score_records
from retort.run.reference_tokens import token_hashes
from retort.run.run import Run
from retort.run.score_record import ScoreRecord
from retort_core.files import read_json

REFERENCE = "reference"
_WITHOUT_A_MODEL = ("name", "seed", "run_dir", "model.name", "model.file", "model.hash", "data.", "metrics.")


class Results:
    def __init__(self, run: Run) -> None:
        self.run, self.folder, self.record, self.metrics = run, run.folder, run.record, run.scores()
        self.code: Mapping[str, Metric] = {}  # of the extra metrics, where it is at hand
        self.settings = flatten(run.values)
        if not run.has_model:
            self.settings = {
                key: self.settings[key] for key in self.settings if key.startswith(_WITHOUT_A_MODEL)
            }
        self._predictions: dict[str, list[Prediction]] = {}

    @cached_property
    def records(self) -> dict[str, ScoreRecord]:
        """The score record of each system, baselines included."""
        return score_records(self.run)

    @property
    def extra_metrics(self) -> dict[str, dict[str, Any]]:
        """How metrics.json describes those that not every run has."""
        return self.metrics.get("metrics", {})

    def metrics_of(self, system: str) -> dict[str, Metric]:
        return METRICS | recorded_metrics(self.folder, system, self.metrics, self.code)

    @property
    def name(self) -> str:
        return self.folder.path.resolve().name

    @property
    def seed(self) -> int | str:
        return self.run.seed

    @property
    def signature(self) -> str:
        return self.metrics["signature"]

    @property
    def notes(self) -> list[str]:
        unscored = sum(self.reference_tokens(task).count(0) for task in self.tasks)
        counted = self.lengths | {
            f"References too long for the model, which perplexity leaves out: {unscored:,}.": unscored
        }
        sentences = (sentence for sentence, count in counted.items() if count)
        notes = [*self.run.notes, *sentences, *unscored_replies(self.folder, self.metrics).values()]
        if unknown := self.metrics.get("unknown_words"):
            counts = ", ".join(f"{count:,} of {system}" for system, count in unknown.items())
            notes.append(unknown_words_note(counts))
        for name, seen in self.seen_by_metrics.items():
            notes.append(
                f"{name} may have been trained on {len(seen):,} of the test dialogues, or on paraphrases of "
                "them, so its novel scores leave those out."
            )
        return notes

    @property
    def seen_by_metrics(self) -> dict[str, Seen]:
        """Map each learned metric to the test dialogues that overlap its training data, if any do."""
        return {name: seen for name, metric in self.extra_metrics.items() if (seen := metric.get("seen"))}

    def token_hashes(self, task: str) -> dict[str, str | None]:
        pieces = self.metrics.get("reference_tokens", {}).get(task, {}).get("pieces")
        return token_hashes(self.reference_tokens(task), pieces)

    def reference_tokens(self, task: str) -> list[int]:
        """How many of each test reference's tokens its perplexity counts."""
        return [tokens for _, tokens in reference_losses(self.folder, "model", self.metrics).get(task, ())]

    @property
    def lengths(self) -> dict[str, int]:
        """A sentence on each limit, with how much it cut."""
        if not (counts := self.metrics.get("lengths")):
            return {}
        limits, train, test, cut = (counts[key] for key in ("limits", "train", "test", "cut_replies"))
        replies = ", ".join(f"{count:,} of {system}" for system, count in cut.items()) or "none"
        contexts = (
            f"Contexts that lost turns to data.source_tokens={limits['source']}: {test['lost_turns']:,} of "
            f"{test['examples']:,} in test, and {train['lost_turns']:,} of {train['examples']:,} in training."
        )
        responses = f"Training responses that data.utterance_tokens={limits['utterance']} cut"
        return {
            contexts: test["lost_turns"] + train["lost_turns"],
            f"{responses}: {train['cut_responses']:,}.": train["cut_responses"],
            f"Test replies that ran into decode.max_tokens={limits['reply']}: {replies}.": sum(cut.values()),
        }

    @property
    def systems(self) -> list[str]:
        return [*self.trained_systems, *(name for name in BASELINES if name in self.metrics["systems"])]

    @property
    def trained_systems(self) -> list[str]:
        return [name for name in self.metrics["systems"] if name not in BASELINES]

    @property
    def tasks(self) -> list[str]:
        return list(self.metrics["systems"][self.systems[0]])

    def recall(self, task: str) -> float | None:
        """The share of the nearest keys that the task's index finds, if it is an approximate one."""
        manifest = self.folder.datastore(task.partition("-")[2]) / "manifest.json"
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
            self._predictions[system] = self.run.predictions(system)
        return self._predictions[system]
