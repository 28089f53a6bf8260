"""Choosing a reply among a generator's candidates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from datamodules.settings import Task
from lightning_modules.settings import DecodeSettings
from retort_core.errors import UserError


class Candidate(NamedTuple):
    text: str
    log_probability: float


class Trial(NamedTuple):
    """A validation example, with the candidates that were decoded for it."""

    context: list[str]
    reference: str
    candidates: list[Candidate]
    task: str


class Reranker:
    """One that is also an `nn.Module` goes to the device with its system."""

    # Of a model that the method must have saved, which comes as `companion`.
    companion_name: str | None = None
    companion: Any = None  # a `TextScorer`
    tune_examples = 0  # novel validation examples per task that `tune` gets; with 0 it is not called
    tuned: Any = None  # what `tune` gave for this system

    def scores(self, context: list[str], candidates: list[Candidate]) -> Sequence[float]:
        """A score for each candidate. The highest wins, and of equals the first."""
        raise NotImplementedError(f"{type(self).__name__} must define scores or batch_scores.")

    def batch_scores(
        self, task: str, contexts: list[list[str]], candidates: list[list[Candidate]]
    ) -> Sequence[Sequence[float]]:
        """The same for several contexts of one task."""
        return list(map(self.scores, contexts, candidates))

    def check_tasks(self, tasks: list[Task]) -> None:
        """Raise a UserError if it cannot serve these. This runs before any training."""

    def require_companion(self, is_there: bool) -> None:
        if not is_there:
            raise UserError(
                f"{type(self).__name__} needs a {self.companion_name} model, which this run lacks."
            )

    def decoding(self, decode: DecodeSettings) -> DecodeSettings:
        """How the candidates are decoded, given the run's own settings."""
        return decode

    def tune(self, trials: list[Trial]) -> Any:
        """Choose values on validation data. The result is stored as JSON, and comes back as `self.tuned`.

        If no validation example is novel, `trials` is empty, and the result must be fixed values.
        """
        raise NotImplementedError(f"{type(self).__name__} sets tune_examples, so it must define tune.")
