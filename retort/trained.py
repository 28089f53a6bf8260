"""A finished run, ready to reply. This is the Python API behind `retort generate` and `retort chat`."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from datamodules.dialogue import LABELS
from datamodules.queries import Query
from datamodules.settings import Task
from lightning_modules.inference.reranker import Candidate
from lightning_modules.knn.evidence import Explanation
from lightning_modules.training.progress import progress_bar
from retort.config.overrides import parse_overrides
from retort.pipeline.systems.finished import checked_system, open_for_replying
from retort.pipeline.systems.plan import planned_systems
from retort_core.errors import UserError, require, require_choice

log = logging.getLogger(__name__)


class TrainedRun:
    """A finished run, ready to reply.

    The methods that reply or score accept these keyword arguments:

    - `task` gives the languages of the context and the reply, such as `zh-en`. It is one of `tasks`, and is
      optional if the run has only one task.
    - `topic`, `act` and `emotion` give the topic, dialogue act and emotion that the reply should have.
    - `persona` is text that the model reads before each context.

    Args:
        run: The run's folder. It may also be the folder or Hub id of a model from `retort export --knn`.
        settings: `KEY=VALUE` strings, as on the command line, that change decoding, kNN mixing or reranking.
        system: The name of one of the run's ways of replying, such as `model`, `knn` or `copy`. The default
            is the model with all of its wrappers, such as kNN and a reranker.
        device: The torch device. The default is a GPU if there is one.
        config_dir: The folder of any user code that the run needs. Without it, no user code is imported.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        *settings: str,
        system: str | None = None,
        device: str | None = None,
        config_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._run = opened = open_for_replying(
            Path(run),
            parse_overrides(list(settings)),
            None if config_dir is None else Path(config_dir),
            torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")),
        )
        self.system: Any = checked_system(opened, planned_systems(opened), system).loaded()
        self._queries_answered = 0
        if self._reads_labels and (defaults := opened.training_labels.stand_ins):
            names = ", ".join(f"{kind} {LABELS[kind][label]}" for kind, label in defaults.items())
            log.info("This model was never trained on unknown labels, so the default labels are: %s.", names)

    @property
    def tasks(self) -> list[str]:
        """The tasks that the run was trained for, such as `zh-en`."""
        return list(self._run.config.data.tasks)

    @property
    def uses_knn(self) -> bool:
        """Whether the system mixes kNN retrieval into its replies."""
        return any(layer.name == "knn" for layer in self.system.layers())

    def reply(
        self, contexts: Sequence[Sequence[str]], *, progress: bool = False, **choices: Any
    ) -> list[str]:
        """Reply to each context.

        Args:
            contexts: The contexts. Each is a list of utterances, oldest first.
            progress: Whether to show a progress bar.
            choices: `task`, `topic`, `act`, `emotion` and `persona`.

        Returns:
            A reply for each context.
        """
        return [reply.text for reply in self.answer(self.queries(contexts, **choices), progress)]

    def candidates(
        self, contexts: Sequence[Sequence[str]], n: int, *, progress: bool = False, **choices: Any
    ) -> list[list[Candidate]]:
        """Generate several replies to each context, before any reranking.

        Args:
            contexts: The contexts. Each is a list of utterances, oldest first.
            n: The number of replies per context. They are samples if sampling is on, or else the best beams.
            progress: Whether to show a progress bar.
            choices: `task`, `topic`, `act`, `emotion` and `persona`.

        Returns:
            Each context's candidates, the best first.
        """
        require(n > 0, "n", n, "at least 1")
        return self._in_batches(
            self.queries(contexts, **choices), partial(self.system.candidates, n=n), progress, n
        )

    def score(self, contexts: Sequence[Sequence[str]], replies: Sequence[str], **choices: Any) -> list[float]:
        """Compute the log-probabilities of given replies.

        Args:
            contexts: The contexts. Each is a list of utterances, oldest first.
            replies: One reply for each context.
            choices: `task`, `topic`, `act`, `emotion` and `persona`.

        Returns:
            The log-probability of each reply, summed over its tokens and the end-of-sequence token.
        """
        are_texts = not isinstance(replies, str) and all(isinstance(reply, str) for reply in replies)
        if not are_texts or len(replies) != len(contexts):
            raise UserError(f"replies must be a list with one text for each of the {len(contexts)} contexts.")
        return self.system.score(self.queries(contexts, **choices), [reply.strip() for reply in replies])

    def explain(self, context: Sequence[str], **choices: Any) -> Explanation:
        """Reply to one context, and show which training examples the reply came from.

        Args:
            context: The utterances so far, oldest first.
            choices: `task`, `topic`, `act`, `emotion` and `persona`.

        Returns:
            The reply with its evidence: the retrieved kNN neighbours or exemplars. A UserError is raised if
            the system gives no evidence.
        """
        explanation = self.explained(*self.queries([context], **choices))
        if not (explanation.tokens or explanation.evidence):
            raise UserError(
                f"The system {self.system.name} gives no evidence. Use a system with kNN or exemplars."
            )
        return explanation

    # The methods below and the attribute `system` are internal, for `chat`, `generate` and `serve`.

    def queries(
        self,
        contexts: Sequence[Sequence[str]],
        *,
        task: str | None = None,
        topic: str | None = None,
        act: str | None = None,
        emotion: str | None = None,
        persona: str | None = None,
    ) -> list[Query]:
        """Validate the contexts and their options, and return a query for each context."""
        if task is None and len(self.tasks) > 1:
            raise UserError(f"This run has several tasks, so name one: {', '.join(self.tasks)}.")
        task = str(Task.parse(task or self.tasks[0]))
        require_choice("The task", task, self.tasks)
        names = {"topic": topic, "act": act, "emotion": emotion}
        labels = {
            kind: label for kind, name in names.items() if (label := self._label(kind, name)) is not None
        }
        for number, context in enumerate(contexts, start=1):
            if isinstance(context, str) or not context or not all(isinstance(line, str) for line in context):
                raise UserError(f"Context {number} must be a list of one or more utterances.")
        return [
            Query(task, tuple(map(str.strip, context)), persona and persona.strip(), labels, number)
            for number, context in enumerate(contexts)
        ]

    def answer(self, queries: Sequence[Query], progress: bool = False) -> list[Candidate]:
        return self._in_batches(queries, self.system.reply, progress)

    def explained(self, query: Query) -> Explanation:
        """Reply to a query with evidence. Unlike `explain`, this allows the evidence to be empty."""
        (reply,) = self.answer([replace(query, explain=True)])
        evidence = dict(reply.evidence)
        return Explanation(query.task, list(query.context), reply.text, evidence.pop("tokens", []), evidence)

    def _in_batches(
        self,
        queries: Sequence[Query],
        process: Callable[[list[Query]], list[Any]],
        progress: bool,
        n: int = 1,
    ) -> list[Any]:
        # A query's number seeds its sampling. Numbering continues across calls, so a repeated query gets a
        # new sample.
        numbered = [
            replace(query, number=number) for number, query in enumerate(queries, self._queries_answered)
        ]
        self._queries_answered += len(queries)
        results: dict[int, Any] = {}
        with progress_bar("Replying", len(queries), progress) as advance:
            for batch in self.system.batched(numbered, n):
                results.update(zip((query.number for query in batch), process(batch), strict=True))
                advance(len(batch))
        return [results[query.number] for query in numbered]

    @property
    def _reads_labels(self) -> bool:
        run = self._run
        return run.has_model and run.config.data.labels and bool(run.tokenizer.layout.labels)

    def _label(self, kind: str, name: str | None) -> int | None:
        """Return the index of the named topic, act or emotion, or None if it is unknown."""
        name = "_".join((name or "unknown").lower().split())
        if name == "unknown":
            return None
        if not self._reads_labels:
            raise UserError(f"This run was trained without labels, so you cannot set the {kind}.")
        if kind in self._run.training_labels.always_unknown:
            raise UserError(f"This run's training data has no {kind} labels, so you cannot set the {kind}.")
        require_choice(f"The {kind}", name, ("unknown", *LABELS[kind]))
        return LABELS[kind].index(name)
