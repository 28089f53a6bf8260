"""Maximum mutual information (Li et al. 2016): a reply should also make the last utterance likely."""

from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

import numpy as np

from datamodules.settings import Task
from datamodules.tokens.tokenizer import DialogueTokenizer
from evaluation.counts import bleu, count_replies
from lightning_modules.inference.reranker import Candidate, Reranker, Trial
from lightning_modules.inference.texts import TextScorer
from retort.config.composition import read_config
from retort.run.folder import RunFolder
from retort.run.labels import training_labels
from retort.run.opened import OpenedRun
from retort.run.systems import SystemPlan
from retort_core.errors import UserError, require
from retort_core.text import word_tokens

_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0)
_LENGTH_BONUSES = (0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0)
_UNTUNED = {"weight": 0.5, "length_bonus": 0.0}  # with no novel validation example to choose on


@dataclass
class MmiOptions:
    backward: str | None = None  # a run with data.turns=reversed; null is HDLD's own backward model
    # Whichever of these two is null is chosen by BLEU-2 on validation data.
    weight: float | None = None
    length_bonus: float | None = None
    tune_examples: int = 300

    def __post_init__(self) -> None:
        require(self.tune_examples > 0, "rerank.tune_examples", self.tune_examples, "at least 1")


class Mmi(Reranker):
    """log p(reply | past) + weight * log p(last utterance | reply) + length_bonus * words."""

    def __init__(self, options: MmiOptions) -> None:
        self.options = options
        self.tune_examples = options.tune_examples if None in (options.weight, options.length_bonus) else 0
        if options.backward is None:
            self.companion_name = "backward"
        else:
            self.companion = _reversed_run(Path(options.backward))

    def require_companion(self, is_there: bool) -> None:
        if not is_there:
            raise UserError(
                "rerank=mmi needs a backward model, and this run has none of its own, as HDLD's have. Train "
                "one with data.turns=reversed, and set rerank.backward to that run."
            )

    def check_tasks(self, tasks: list[Task]) -> None:
        if self.options.backward is not None:
            for needed in (f"{task.response}-{task.context}" for task in tasks):
                if needed not in self.companion.settings.tasks:
                    raise UserError(f"rerank.backward={self.options.backward} must have the task {needed}.")

    def batch_scores(
        self, task: str, contexts: list[list[str]], candidates: list[list[Candidate]]
    ) -> list[list[float]]:
        chosen = self.tuned if self.tune_examples else vars(self.options)
        return [
            (own @ [1, chosen["weight"], chosen["length_bonus"]]).tolist()
            for own in self._terms(task, contexts, candidates)
        ]

    def tune(self, trials: list[Trial]) -> dict[str, float]:
        fixed = (self.options.weight, self.options.length_bonus)
        if not trials:
            return {
                name: usual if own is None else own
                for (name, usual), own in zip(_UNTUNED.items(), fixed, strict=True)
            }
        terms, counts = [], []
        for task in dict.fromkeys(trial.task for trial in trials):
            own = [trial for trial in trials if trial.task == task]
            terms += self._terms(task, [trial.context for trial in own], [trial.candidates for trial in own])
            for trial in own:
                texts = [candidate.text for candidate in trial.candidates]
                counts.append(
                    count_replies(texts, [trial.reference] * len(texts), Task.parse(task).response).rows
                )

        def score(pair: tuple[float, float]) -> float:
            return float(
                bleu(
                    np.sum(
                        [rows[(own @ [1, *pair]).argmax()] for own, rows in zip(terms, counts, strict=True)],
                        axis=0,
                    ),
                    2,
                )
            )

        weights, bonuses = (
            grid if own is None else [own]
            for own, grid in zip(fixed, (_WEIGHTS, _LENGTH_BONUSES), strict=True)
        )
        best = max(product(weights, bonuses), key=score)
        return {"weight": best[0], "length_bonus": best[1], "bleu2": score(best)}

    def _terms(
        self, task: str, contexts: list[list[str]], candidates: list[list[Candidate]]
    ) -> list[np.ndarray]:
        """For each context, (candidates, 3)."""
        replies = [[candidate.text] for own in candidates for candidate in own]
        lasts = [context[-1] for context, own in zip(contexts, candidates, strict=True) for _ in own]
        backward = iter(self.companion(Task(*reversed(Task.parse(task))), replies, lasts))
        return [
            np.array(
                [
                    (one.log_probability, score, len(word_tokens(one.text)))
                    for one, score in zip(own, islice(backward, len(own)), strict=True)
                ]
            )
            for own in candidates
        ]


def _reversed_run(path: Path) -> TextScorer:
    folder = RunFolder.open(path)
    folder.require_stage("fit")
    run = OpenedRun(folder, read_config(folder.config), DialogueTokenizer.load(folder.tokenizer))
    if run.config.data.turns != "reversed":
        raise UserError(f"rerank.backward={path} must be a run that was trained with data.turns=reversed.")
    if folder.has_own_generator:
        raise UserError(
            f"rerank.backward={path} has a generator of its own, whose code is not imported for this."
        )
    return TextScorer(
        run.system(SystemPlan(retrieval=False)), run.config.data, training_labels(folder, run.config.data)
    )
