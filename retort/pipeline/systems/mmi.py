"""Maximum mutual information (Li et al. 2016): a reply should also make the last utterance likely."""

import gc
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.queries import Query
from datamodules.settings import Task
from evaluation.counts import bleu, count_replies
from lightning_modules.inference.generator import Generator
from lightning_modules.inference.reranker import Candidate, Reranker, Trial
from lightning_modules.saving import load_backbone
from retort.pipeline.systems.model import GeneratorSystem
from retort.run.opening import open_run
from retort.run.run import Run
from retort_core.errors import UserError, require
from retort_core.text import word_tokens

_GRID = {
    "weight": [0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0],
    "length_bonus": [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0],
}
# Tuning skips validation examples that copy or paraphrase training data. These apply if none is left.
_UNTUNED = {"weight": 0.5, "length_bonus": 0.0}


@dataclass
class MmiOptions:
    # The backward model, which scores p(last utterance | reply): the folder of a run that was trained with
    # data.turns=reversed. If null, this run must have saved a backward model, as the HDLD method does.
    backward: str | None = None
    # If either of these is null, it is tuned for BLEU-2 on the validation set.
    weight: float | None = None
    length_bonus: float | None = None
    tune_examples: int = 300

    def __post_init__(self) -> None:
        require(self.tune_examples > 0, "rerank.tune_examples", self.tune_examples, "at least 1")


class _SavedBackwardModel(GeneratorSystem):
    """The backward model that HDLD saves beside its best checkpoint. It was trained without labels."""

    def load_generator(self) -> Generator:
        return load_backbone(self.run.folder.companion("backward"), self.tokenizer).to(self.run.device)

    def load(self) -> None:
        super().load()
        self.data = replace(self.data, labels=False)


class Mmi(Reranker):
    """A reranker that adds a backward model's score and a length bonus to each reply's log-probability.

    The score is log p(reply | context) + weight * log p(last utterance | reply) + length_bonus * words.

    A reply that opens a dialogue follows no utterance, so it has no backward term.
    """

    reads_grounding = False  # the contexts hold only utterances, without any persona or system prompt

    def __init__(self, options: MmiOptions) -> None:
        self.options = options
        self.tune_examples = options.tune_examples if None in (options.weight, options.length_bonus) else 0

    def check_for_run(self, run: Run) -> None:
        if self.options.backward is None:
            # Before training, no backward model is saved yet, so `check_for_method` does the check.
            will_train = run.has_model and "fit" not in run.stages
            self._require_backward_model(will_train or run.folder.companion("backward").exists())
            return
        backward_run = open_run(Path(self.options.backward))
        setting = f"rerank.backward={self.options.backward}"
        backward_run.require_stage("fit")
        if backward_run.config.data.turns != "reversed":
            raise UserError(f"{setting} must be a run that was trained with data.turns=reversed.")
        if backward_run.has_own_generator:
            raise UserError(f"{setting} has a custom generator, which MMI cannot use as a backward model.")
        for needed in (f"{task.response}-{task.context}" for task in run.config.data.parsed_tasks):
            if needed not in backward_run.config.data.tasks:
                raise UserError(f"{setting} must have the task {needed}.")

    def check_for_method(self, method: Any) -> None:
        self._require_backward_model(
            bool(self.options.backward) or "backward" in method.configure_companions()
        )

    def _require_backward_model(self, has_backward_model: bool) -> None:
        if not has_backward_model:
            raise UserError(
                "rerank=mmi needs a backward model. HDLD trains one, but this run's method does not. Train "
                "another run with data.turns=reversed, and set rerank.backward to its folder."
            )

    def load_for_run(self, run: Run) -> None:
        gc.collect()  # an earlier stage's backward model may still be on the device
        if self.options.backward is None:
            self.backward: GeneratorSystem = _SavedBackwardModel()
            self.backward.run = run
        else:
            self.backward = GeneratorSystem()
            self.backward.run = backward_run = open_run(Path(self.options.backward))
            backward_run.device, backward_run.precision = run.device, run.precision
        self.backward.load()

    def backward_scores(self, task: str, replies: list[str], utterances: list[str]) -> list[float]:
        """Return log p(last utterance | reply). A long utterance is truncated, as in training."""
        backward, reverse = self.backward, str(Task(*reversed(Task.parse(task))))
        tokenizer, limit = backward.tokenizer, backward.data.limits().utterance
        # A run with `legacy_truncation` used an older rule of truncation, which always left room for the EOS.
        text_limit = limit - 1 if tokenizer.layout.legacy_truncation else limit
        targets = [[*ids[:text_limit], tokenizer.layout.eos][:limit] for ids in tokenizer.encode(utterances)]
        return backward.score_ids([Query(reverse, (reply.strip(),)) for reply in replies], targets)

    def batch_scores(
        self, task: str, contexts: list[list[str]], candidates: list[list[Candidate]]
    ) -> list[list[float]]:
        chosen = self.tuned if self.tune_examples else vars(self.options)
        weights = [1, chosen["weight"], chosen["length_bonus"]]
        return [(terms @ weights).tolist() for terms in self._terms(task, contexts, candidates)]

    def tune(self, trials: list[Trial]) -> dict[str, float]:
        """Grid-search the weights for the best BLEU-2. A trial is a validation example with candidates."""
        given = {name: value for name in _GRID if (value := getattr(self.options, name)) is not None}
        if not trials:
            return _UNTUNED | given
        terms, counts = [], []
        for task in dict.fromkeys(trial.task for trial in trials):
            task_trials = [trial for trial in trials if trial.task == task]
            language = Task.parse(task).response
            contexts = [trial.context for trial in task_trials]
            terms += self._terms(task, contexts, [trial.candidates for trial in task_trials])
            for trial in task_trials:
                texts = [candidate.text for candidate in trial.candidates]
                counts.append(count_replies(texts, [trial.reference] * len(texts), language).rows)

        def bleu2(pair: tuple[float, ...]) -> float:
            winners = [rows[(parts @ [1, *pair]).argmax()] for parts, rows in zip(terms, counts, strict=True)]
            return float(bleu(np.sum(winners, axis=0), 2))

        grid = [[given[name]] if name in given else values for name, values in _GRID.items()]
        best = max(product(*grid), key=bleu2)
        return dict(zip(_GRID, best, strict=True)) | {"bleu2": bleu2(best)}

    def _terms(
        self, task: str, contexts: list[list[str]], candidates: list[list[Candidate]]
    ) -> list[np.ndarray]:
        """Return a (candidates, 3) array per context: the forward and backward scores, and the word count."""
        pairs = list(zip(contexts, candidates, strict=True))
        replies = [reply.text for context, proposed in pairs if context for reply in proposed]
        utterances = [context[-1] for context, proposed in pairs if context for _ in proposed]
        backward = iter(self.backward_scores(task, replies, utterances) if replies else ())
        return [
            np.array(
                [
                    (reply.log_probability, next(backward) if context else 0.0, len(word_tokens(reply.text)))
                    for reply in proposed
                ]
            )
            for context, proposed in pairs
        ]
