"""Choosing a reply among a generator's candidates."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_modules.settings import DecodeSettings


class Candidate(NamedTuple):
    text: str
    log_probability: float


class Trial(NamedTuple):
    """A validation example, with the candidates that were decoded for it."""

    context: list[str]
    reference: str
    candidates: list[Candidate]


class Reranker(ABC):
    tune_examples = 0  # clean validation examples per task that `tune` gets; with 0 it is not called
    tuned: Any = None  # what `tune` gave for this system

    @abstractmethod
    def scores(self, context: list[str], candidates: list[Candidate]) -> Sequence[float]:
        """A score for each candidate. The highest wins, and of equals the first."""

    def decoding(self, decode: DecodeSettings) -> DecodeSettings:
        """How the candidates are decoded, given the run's own settings."""
        return decode

    def tune(self, trials: list[Trial]) -> Any:
        """Choose values on validation data. The result is stored as JSON, and comes back as `self.tuned`."""
        raise NotImplementedError(f"{type(self).__name__} sets tune_examples, so it must define tune.")
