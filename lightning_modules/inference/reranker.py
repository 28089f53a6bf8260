"""Choosing a reply among a generator's candidates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_modules.settings import DecodeSettings


@dataclass(frozen=True)
class Candidate:
    """One reply that a system offers.

    Attributes:
        text: The reply.
        log_probability: Of its tokens and its end. A system that has none leaves it at 0.
        evidence: Why the system gave it, as values that JSON can hold. Its keys join the prediction's, and
            `/why` shows them.
        ids: Its tokens, if the run's model wrote it.
    """

    text: str
    log_probability: float = 0.0
    evidence: Mapping[str, Any] = field(default_factory=dict, hash=False)
    ids: tuple[int, ...] = field(default=(), repr=False)


class Trial(NamedTuple):
    """A validation example, with the candidates that were decoded for it.

    Attributes:
        context: The utterances so far, oldest first.
        reference: The corpus's response.
        candidates: In the order of the system that is reranked.
        task: Such as `en-en`.
    """

    context: list[str]
    reference: str
    candidates: list[Candidate]
    task: str


class Reranker:
    """Subclass it and define `scores`. One that is also an `nn.Module` goes to the run's device.

    Attributes:
        reads_grounding: Whether its contexts include the grounding and other system messages. Without them,
            the context of a reply that opens a dialogue is empty.
        tune_examples: How many novel validation examples of each task `tune` gets. With 0 it is not called.
        tuned: What `tune` gave for this system.
    """

    reads_grounding = True
    tune_examples = 0
    tuned: Any = None

    def scores(self, context: list[str], candidates: list[Candidate]) -> Sequence[float]:
        """Judge one context's candidates.

        Args:
            context: The utterances so far, oldest first, after any grounding.
            candidates: In the order of the system that is reranked.

        Returns:
            A score for each candidate. The highest wins, and of equals the first.
        """
        raise NotImplementedError(f"{type(self).__name__} must define scores or batch_scores.")

    def batch_scores(
        self, task: str, contexts: list[list[str]], candidates: list[list[Candidate]]
    ) -> Sequence[Sequence[float]]:
        """Judge several contexts' candidates at once.

        Args:
            task: That of all the contexts.
            contexts: As `scores` gets one.
            candidates: Each context's.

        Returns:
            Each context's scores.
        """
        return list(map(self.scores, contexts, candidates))

    def decoding(self, decode: DecodeSettings) -> DecodeSettings:
        """Choose how the candidates are decoded.

        Args:
            decode: The run's own settings.

        Returns:
            Those, or a copy from `dataclasses.replace`.
        """
        return decode

    def tune(self, trials: list[Trial]) -> Any:
        """Choose values on validation data.

        Args:
            trials: Novel validation examples. If there is none, the result must be fixed values.

        Returns:
            What JSON can hold. It comes back as `self.tuned`.
        """
        raise NotImplementedError(f"{type(self).__name__} sets tune_examples, so it must define tune.")

    # For one that needs more of the run. They follow its system's hooks, under names that no subclass has.

    def check_for_run(self, run: Any) -> None:
        pass

    def check_for_method(self, method: Any) -> None:
        pass

    def load_for_run(self, run: Any) -> None:
        pass
