"""Perplexity and reply scores during validation, and reply scores at test."""

import math
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.audit.judges import seen_by_judge
from datamodules.batch import Batch
from datamodules.datamodule import DialogueData
from datamodules.loaders import SplitLoader
from evaluation.metric import Metric
from evaluation.metrics import SubsetScores
from evaluation.predictions import Prediction
from evaluation.scores.catalogue import beyond_reply_scores
from evaluation.scores.subsets import SUBSETS, TaskScores, score_predictions
from evaluation.training_text import TrainingText
from lightning_modules.inference.responder import Responder
from lightning_modules.training import ranks

_LARGEST_LOG = 88  # whose exponential float32 holds


def as_predictions(data: DialogueData, split: str, replies: Iterable[tuple[int, str]]) -> list[Prediction]:
    """From (example, reply) pairs in any order to predictions in the split's order."""
    pairs = sorted(replies)
    examples = data.divided.described(split, [row for row, _ in pairs])
    return [Prediction(**row, prediction=reply) for row, (_, reply) in zip(examples, pairs, strict=True)]


def paired(batch: Batch, results: list[Any]) -> list[tuple[int, Any]]:
    """Each result with its example's number. A filler has none."""
    return [] if batch.filler else list(zip(batch.rows.tolist(), results, strict=True))


def from_all_ranks(pairs: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
    return [pair for of_rank in ranks.gather(pairs) for pair in of_rank]


def validation_key(name: str, subset: str = "all") -> str:
    return f"valid/{name}" if subset == "all" else f"valid/{subset}_{name}"


def can_monitor(callback: Callback, data: DialogueData) -> bool:
    """False for a callback that would choose by a figure of the novel examples, if there are too few."""
    return "/novel_" not in str(getattr(callback, "monitor", "")) or data.divided.can_choose_on("novel")


def _subset_scores(
    data: DialogueData, split: str, subsets: Mapping[str, np.ndarray], device: torch.device
) -> SubsetScores:
    rows = np.unique(np.concatenate(list(subsets.values()))).tolist()
    examples = dict(zip(rows, as_predictions(data, split, ((row, "") for row in rows)), strict=True))
    return SubsetScores(examples, {name: set(rows.tolist()) for name, rows in subsets.items()}, device)


def _audited(metric: Metric, data: DialogueData) -> Metric:
    """Return the metric with the validation dialogues that its judge has seen."""
    # A judge without its text would leave nothing novel, and a fit that monitors it could not resume.
    if metric.judge_data is None or not metric.judge_data[1].is_file():
        return metric
    audited = copy(metric)
    audited.seen_dialogues = seen_by_judge(
        data.divided.corpus, "valid", metric.judge_data, data.settings.leak_threshold
    )
    return audited


def _log(module: LightningModule, figures: Mapping[str, float]) -> None:
    """All processes hold the same figures. While fitting, they stand at the number of steps taken."""
    step = {"step": float(module.global_step)} if module.trainer.state.fn == "fit" else {}
    module.log_dict({**figures, **step}, batch_size=1, sync_dist=True, reduce_fx="max")


class ValidationScores(Callback):
    """Logs perplexity, and the reply scores of a fixed sample, also by subset.

    Each rank counts its replies into torchmetrics metrics. A user's metric gets those of all ranks.
    """

    def __init__(self, responder: Callable[[], Responder], metrics: Mapping[str, Metric]) -> None:
        self.responder = responder
        self.metrics = {name: metric for name, metric in metrics.items() if not metric.costly}
        self._audited: dict[str, Metric] | None = None

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.loader = cast(SplitLoader, trainer.val_dataloaders)
        self.likelihood = np.zeros((2, len(self.loader.split.examples)))

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, *_: Any, **__: Any
    ) -> None:
        if not batch.filler:
            self.likelihood[:, batch.rows] = [outputs["nll"].tolist(), batch.forward.target.lengths.tolist()]

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = self.loader.data
        nll, tokens = np.sum(ranks.gather(self.likelihood), axis=0)
        figures = {} if trainer.sanity_checking else self._reply_scores(trainer, data)
        for subset, rows in data.validation_samples(data.sampling.validation_examples).items():
            if tokens[rows].sum():
                mean = nll[rows].sum() / tokens[rows].sum()
                figures[validation_key("perplexity", subset)] = math.exp(min(mean, _LARGEST_LOG))
        _log(pl_module, dict(sorted(figures.items())))

    def _reply_scores(self, trainer: Trainer, data: DialogueData) -> dict[str, float]:
        samples = data.validation_samples(data.sampling.validation_replies)
        metric = _subset_scores(data, "valid", samples, trainer.strategy.root_device)
        replies = self._replies(trainer, data, np.array(list(metric.examples), dtype=np.int64))
        metric.update(replies)
        # This waits for the slowest rank without a timeout, which `compute` would not.
        gathered = dict(from_all_ranks(replies))
        scores = metric.compute()
        figures: dict[str, float] = {}
        if self._audited is None:
            self._audited = {
                name: _audited(one, data) for name, one in beyond_reply_scores(self.metrics).items()
            }
        for subset, rows in samples.items():
            by_task = {task: subsets[subset] for task, subsets in scores.items() if subset in subsets}
            sampled = [(row, gathered[row]) for row in rows.tolist() if row in gathered]
            predictions = as_predictions(data, "valid", sampled)
            for task, others in score_predictions(predictions, None, self._audited).items():
                by_task[task] |= others[subset]
            for name in self.metrics:
                key = validation_key(name, subset)
                values = {task: scored[name] for task, scored in by_task.items() if name in scored}
                figures |= {key.replace("/", f"/{task}/", 1): value for task, value in values.items()}
                figures |= {key: float(np.mean(list(values.values())))} if values else {}
        return figures

    def _replies(self, trainer: Trainer, data: DialogueData, rows: np.ndarray) -> list[tuple[int, str]]:
        """To this rank's share of `rows`."""
        if not len(rows):
            return []
        responder, replies = self.responder(), []
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            for batch in islice(data.contexts("valid", rows), trainer.fast_dev_run or None):  # type: ignore[attr-defined]
                replies += paired(batch, responder.reply(trainer.strategy.batch_to_device(batch)))
        return replies


class ValidationLoss(Callback):
    """For a phase before the last: its own loss, as a mean over the validation tokens."""

    def __init__(self, phase: str) -> None:
        self.key = validation_key(f"{phase}/loss")

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.sums = np.zeros(2)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, *_: Any, **__: Any
    ) -> None:
        if not batch.filler:
            self.sums += np.array([float(outputs["loss"]), 1]) / batch.forward.token_weight

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loss, tokens = np.sum(ranks.gather(self.sums), axis=0)
        _log(pl_module, {self.key: loss / tokens})


class TestScores(Callback):
    """Logs `test/model/TASK/SUBSET/METRIC` for the replies of `trainer.test`.

    Each rank counts its replies into torchmetrics metrics. A metric that needs all of a task's replies at
    once, as a user's may, is computed by the first rank.
    """

    __test__ = False  # for pytest, which would take it for a class of tests

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self.metrics = metrics

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.loader = loader = cast(SplitLoader, trainer.test_dataloaders)
        subsets = {name: np.flatnonzero(loader.data.divided.in_subset(loader.name, name)) for name in SUBSETS}
        self.metric = _subset_scores(loader.data, loader.name, subsets, trainer.strategy.root_device)
        self.replies: list[tuple[int, str]] = []

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, *_: Any, **__: Any
    ) -> None:
        replies = paired(batch, outputs["replies"])
        self.metric.update(replies)
        self.replies += replies

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data, replies = self.loader.data, from_all_ranks(self.replies)

        def score_others() -> TaskScores:
            training = TrainingText(data.divided.training_text())
            predictions = as_predictions(data, self.loader.name, replies)
            return score_predictions(predictions, training, beyond_reply_scores(self.metrics))

        others = ranks.on_first(score_others)
        figures = {
            f"test/model/{task}/{subset}/{name}": float(value)
            for task, subsets in self.metric.compute().items()
            for subset, scores in subsets.items()
            for name, value in (others[task][subset] | scores).items()
            if name == "n" or name in self.metrics
        }
        _log(pl_module, figures)
