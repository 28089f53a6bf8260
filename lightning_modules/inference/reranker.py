"""The Reranker interface, for choosing a reply among a system's candidates.

A system is a way of replying within a run, such as the model alone or the model with kNN retrieval.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_modules.settings import DecodeSettings


@dataclass(frozen=True)
class Candidate:
    """A candidate reply from a system.

    Attributes:
        text: The reply.
        log_probability: The log-probability of the reply's tokens and EOS. It is 0 if the system does not
            compute probabilities.
        evidence: JSON-serialisable values that explain the reply. They are saved with the prediction, and
            the `/why` command of `retort chat` shows them.
        ids: The reply's tokens, if the run's model generated it.
    """

    text: str
    log_probability: float = 0.0
    evidence: Mapping[str, Any] = field(default_factory=dict, hash=False)
    ids: tuple[int, ...] = field(default=(), repr=False)


class Trial(NamedTuple):
    """One example for `Reranker.tune`: a validation example and the candidates that were decoded for it.

    Attributes:
        context: The utterances so far, oldest first.
        reference: The corpus's response.
        candidates: The candidates, in the order that the reranked system gave them.
        task: The languages of the context and the response, such as `en-en`.
    """

    context: list[str]
    reference: str
    candidates: list[Candidate]
    task: str


class Reranker:
    """The base class of rerankers. A subclass defines `scores` or `batch_scores`.

    A reranker that is also an `nn.Module` is moved to the run's device.

    Attributes:
        reads_grounding: Whether the contexts include the grounding, such as a persona or a document, and
            other messages with the chat role `system`. If False, the context of a dialogue's opening reply
            is empty.
        tune_examples: The number of validation examples per task that `tune` receives. If 0, `tune` is not
            called.
        tuned: The result of `tune` for the system that is being reranked.
    """

    reads_grounding = True
    tune_examples = 0
    tuned: Any = None

    def scores(self, context: list[str], candidates: list[Candidate]) -> Sequence[float]:
        """Score one context's candidates.

        Args:
            context: The utterances so far, oldest first, after any grounding.
            candidates: The candidates, in the order that the reranked system gave them.

        Returns:
            A score for each candidate. The highest score wins, and the first candidate wins a tie.
        """
        raise NotImplementedError(f"{type(self).__name__} must define scores or batch_scores.")

    def batch_scores(
        self, task: str, contexts: list[list[str]], candidates: list[list[Candidate]]
    ) -> Sequence[Sequence[float]]:
        """Score the candidates of several contexts at once.

        Args:
            task: The task that all of the contexts belong to.
            contexts: The contexts, each in the form that `scores` receives.
            candidates: The candidates of each context.

        Returns:
            The scores of each context's candidates.
        """
        return list(map(self.scores, contexts, candidates))

    def decoding(self, decode: DecodeSettings) -> DecodeSettings:
        """Choose how the candidates are decoded.

        Args:
            decode: The run's `decode` settings.

        Returns:
            The same settings, or a modified copy from `dataclasses.replace`.
        """
        return decode

    def tune(self, trials: list[Trial]) -> Any:
        """Choose hyperparameters on validation data.

        Args:
            trials: Validation examples that neither copy nor paraphrase training data. If the list is empty,
                return default hyperparameters.

        Returns:
            A JSON-serialisable value, which becomes `self.tuned`.
        """
        raise NotImplementedError(f"{type(self).__name__} sets tune_examples, so it must define tune.")

    # Hooks for a reranker that needs access to the run. The `_for_` in their names avoids clashes with a
    # subclass's own methods.

    def check_for_run(self, run: Any) -> None:
        """Raise a UserError if the reranker cannot work in this run. This is called as the run starts."""

    def check_for_method(self, method: Any) -> None:
        """Raise a UserError if this LightningModule does not suit the reranker. This is called before fit."""

    def load_for_run(self, run: Any) -> None:
        """Load any models that the reranker needs. This is called before tuning and before scoring."""
