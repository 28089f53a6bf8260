"""Callbacks that log perplexity and reply scores during validation, and reply scores during test.

Scores are logged per task (a language pair such as `en-en`) and per subset. The subset `clean` omits near
copies of training dialogues, and `novel` also omits paraphrases. A row is an example's index in its split.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.audit.judges import subsets_changed_by_judge
from datamodules.batch import Batch
from datamodules.datamodule import DialogueData, SplitLoader
from datamodules.examples import DividedCorpus
from evaluation.metric import Metric
from evaluation.metrics import SubsetScores
from evaluation.predictions import Prediction
from evaluation.scores.subsets import TaskScores
from evaluation.training_text import TrainingText
from lightning_modules.inference.generator import ConfiguredGenerator
from lightning_modules.training import ranks
from retort_core.lightning_internals import run_first

_MAX_LOG_PERPLEXITY = 88  # exp(88) still fits in float32


def as_predictions(data: DialogueData, split: str, replies: Iterable[tuple[int, str]]) -> list[Prediction]:
    """Convert (row, reply) pairs in any order to predictions in the split's order."""
    pairs = sorted(replies)
    examples = data.divided.described(split, [row for row, _ in pairs])
    return [Prediction(**row, prediction=reply) for row, (_, reply) in zip(examples, pairs, strict=True)]


def paired(batch: Batch, results: list[Any]) -> list[tuple[int, Any]]:
    """Pair each result with its example's row. Return no pairs for the dummy batch of an idle device."""
    return [] if batch.filler else list(zip(batch.rows.tolist(), results, strict=True))


def validation_key(name: str, subset: str = "all") -> str:
    """Return the name under which a validation score is logged, such as `valid/novel_perplexity`."""
    return f"valid/{name}" if subset == "all" else f"valid/{subset}_{name}"


def can_monitor(callback: Callback, data: DialogueData) -> bool:
    """Return False if the callback monitors a score on novel examples and there are too few of them."""
    return "/novel_" not in str(getattr(callback, "monitor", "")) or data.divided.can_choose_on("novel")


def subset_scores(
    divided: DividedCorpus,
    split: str,
    rows: Iterable[int],
    metrics: Mapping[str, Metric],
    training: TrainingText | None = None,
) -> SubsetScores:
    """Return a torchmetrics metric that collects and scores the replies to these examples."""
    numbers = list(map(int, rows))
    examples = [Prediction(**example, prediction="") for example in divided.described(split, numbers)]
    return SubsetScores(
        dict(zip(numbers, examples, strict=True)),
        metrics,
        training,
        # `ranks.gather` waits for the slowest rank, where torchmetrics' default gather would time out.
        dist_sync_fn=lambda state, group: ranks.gather(state),
        sync_on_compute=False,
    )


def _compute_on_rank_zero(metric: SubsetScores) -> TaskScores:
    """Score the replies of all ranks on rank 0 only, because a user's metric may be slow or cost money."""
    metric.sync()
    return ranks.on_first(metric.compute)


def _with_judge_overlap(metric: Metric, data: DialogueData) -> Metric:
    """Return a copy of the metric that knows which validation dialogues its judge was trained on.

    A judge is a trained model that scores replies. Other metrics are returned unchanged.
    """
    # If the judge's training text is missing, no example counts as novel, so a fit that
    # monitors this metric could not resume. The check is skipped in that case.
    if metric.judge_data is None or not metric.judge_data[1].is_file():
        return metric
    audited = copy(metric)
    audited.seen_dialogues = subsets_changed_by_judge(
        data.divided.corpus, "valid", metric.judge_data, data.settings.leak_threshold
    )
    return audited


def log_figures(module: LightningModule, figures: Mapping[str, float]) -> None:
    """Log values that are equal on all processes. During fit, the logger's step is `global_step`."""
    step = {"step": float(module.global_step)} if module.trainer.state.fn == "fit" else {}
    module.log_dict({**figures, **step}, batch_size=1, sync_dist=True, reduce_fx="max")


class ValidationScores(Callback):
    """Logs perplexity and reply scores on fixed samples of the validation split and of each subset."""

    def __init__(self, responder: Callable[[], ConfiguredGenerator], metrics: Mapping[str, Metric]) -> None:
        self.responder = responder
        self.metrics = {name: metric for name, metric in metrics.items() if not metric.costly}
        self._metrics_with_overlap: dict[str, Metric] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run_first(trainer, self)  # validate before a weight-averaging callback restores the raw weights

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.loader = cast(SplitLoader, trainer.val_dataloaders)
        # Each example's negative log-likelihood, and its number of tokens.
        self.likelihood = np.zeros((2, len(self.loader.split.examples)))

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, *_: Any, **__: Any
    ) -> None:
        if not batch.filler:
            self.likelihood[:, batch.rows] = [outputs["nll"].tolist(), batch.forward.target.lengths.tolist()]

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = self.loader.data
        nll, tokens = np.sum(ranks.gather(self.likelihood), axis=0)
        scores = {} if trainer.sanity_checking else self._reply_scores(trainer, data)
        for subset, rows in data.validation_samples(data.evaluation_settings.validation_examples).items():
            if tokens[rows].sum():
                mean = nll[rows].sum() / tokens[rows].sum()
                scores[validation_key("perplexity", subset)] = math.exp(min(mean, _MAX_LOG_PERPLEXITY))
        log_figures(pl_module, dict(sorted(scores.items())))

    def _reply_scores(self, trainer: Trainer, data: DialogueData) -> dict[str, float]:
        samples = data.validation_samples(data.evaluation_settings.validation_replies)
        replies = self._replies(trainer, data, np.unique(np.concatenate(list(samples.values()))))
        if self._metrics_with_overlap is None:
            self._metrics_with_overlap = {
                name: _with_judge_overlap(metric, data) for name, metric in self.metrics.items()
            }
        scores: dict[str, float] = {}
        for subset, rows in samples.items():
            metric = subset_scores(data.divided, "valid", rows, self._metrics_with_overlap)
            metric.update(replies)
            by_task = {task: subsets[subset] for task, subsets in _compute_on_rank_zero(metric).items()}
            for name in self.metrics:
                key = validation_key(name, subset)
                values = {task: scored[name] for task, scored in by_task.items() if name in scored}
                scores |= {key.replace("/", f"/{task}/", 1): value for task, value in values.items()}
                scores |= {key: float(np.mean(list(values.values())))} if values else {}
        return scores

    def _replies(self, trainer: Trainer, data: DialogueData, rows: np.ndarray) -> list[tuple[int, str]]:
        """Reply to this rank's share of `rows`."""
        if not len(rows):
            return []
        responder, replies = self.responder(), []
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            for batch in islice(data.contexts("valid", rows), trainer.fast_dev_run or None):  # type: ignore[attr-defined]
                replies += paired(batch, responder.reply(trainer.strategy.batch_to_device(batch)))
        return replies


class ValidationLoss(Callback):
    """Logs the mean loss per validation token. A multi-phase method uses it in every phase but the last."""

    def __init__(self, phase: str) -> None:
        self.key = validation_key(f"{phase}/loss")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run_first(trainer, self)  # validate before a weight-averaging callback restores the raw weights

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.sums = np.zeros(2)  # the total loss and the number of tokens

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, *_: Any, **__: Any
    ) -> None:
        if not batch.filler:
            self.sums += np.array([float(outputs["loss"]), 1]) / batch.forward.token_weight

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loss, tokens = np.sum(ranks.gather(self.sums), axis=0)
        log_figures(pl_module, {self.key: loss / tokens})


class TestScores(Callback):
    """Logs `test/SYSTEM/TASK/SUBSET/METRIC` for the replies of `trainer.test`, over all ranks.

    `system` names what replied, such as `model` or `knn`. With `data.evaluate_on=valid`, the names start with
    `valid/` instead.
    """

    __test__ = False  # stops pytest from collecting this as a test class
    split: str  # the split that the replies come from

    def __init__(self, metrics: Mapping[str, Metric], system: str = "model") -> None:
        self.metrics, self.system = metrics, system

    def make_metric(self, trainer: Trainer) -> SubsetScores:
        """Return the metric for the examples that this test covers."""
        loader = cast(SplitLoader, trainer.test_dataloaders)
        divided, rows = loader.data.divided, range(len(loader.split.examples))
        self.split = divided.settings.evaluate_on if loader.name == "test" else loader.name
        return subset_scores(divided, loader.name, rows, self.metrics, TrainingText(divided.training_text()))

    def replies_in(self, outputs: Any, batch: Any) -> list[tuple[int, str]]:
        """Return the (row, reply) pairs of one test step."""
        return paired(batch, outputs["replies"])

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.metric = self.make_metric(trainer)

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self.metric.update(self.replies_in(outputs, batch))

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = {
            f"{self.split}/{self.system}/{task}/{subset}/{name}": float(value)
            for task, subsets in _compute_on_rank_zero(self.metric).items()
            for subset, scores in subsets.items()
            for name, value in scores.items()
        }
        log_figures(pl_module, logged)
