"""Perplexity and reply scores during validation, and reply scores at test."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.batch import Batch
from datamodules.datamodule import DialogueData
from evaluation.predictions import Prediction
from evaluation.subsets import score_predictions
from lightning_modules import ranks
from lightning_modules.callbacks.curves import log_figures
from lightning_modules.knn_chat import Responder
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import DecodeSettings


def as_predictions(data: DialogueData, split: str, replies: Iterable[tuple[int, str]]) -> list[Prediction]:
    """From (example, reply) pairs in any order to predictions in the split's order."""
    examples, leaked = data.examples[split], data.leaked(split)
    return [
        Prediction(
            id=examples.id(row),
            task=str(examples.task_of(row)),
            context=list(examples.past(row)),
            reference=examples.response(row),
            prediction=reply,
            leaked=bool(leaked[row]),
        )
        for row, reply in sorted(replies)
    ]


def _paired(batch: Batch, replies: list[str]) -> list[tuple[int, str]]:
    return [] if batch.filler else list(zip(batch.rows.tolist(), replies, strict=True))


def _from_all_ranks(replies: list[tuple[int, str]]) -> list[tuple[int, str]]:
    return [pair for of_rank in ranks.gather(replies) for pair in of_rank]


class ValidationScores(Callback):
    """Logs perplexity, and the reply scores of a fixed sample, also for the clean examples alone.

    `latest` holds the newest values on the data's validation subset, reply scores averaged over the tasks.
    """

    def __init__(self, data: DialogueData, decode: DecodeSettings, replies_per_task: int) -> None:
        self.data, self.decode = data, decode
        self.rows = data.sample("valid", replies_per_task, data.validation_subset)
        self.latest: dict[str, float] = {}

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.likelihood = np.zeros((2, len(self.data.examples["valid"])))

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, *_: Any, **__: Any
    ) -> None:
        if not batch.filler:
            self.likelihood[:, batch.rows] = [outputs["nll"].tolist(), outputs["tokens"].tolist()]

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Seq2Seq)
        nll, tokens = np.sum(ranks.gather(self.likelihood), axis=0)
        scores = self._reply_scores(trainer, pl_module)
        figures = {}
        subsets = {"clean": ("clean_", ~self.data.leaked("valid")), "all": ("", tokens > 0)}
        for subset, (prefix, rows) in subsets.items():
            if not tokens[rows].sum():
                continue
            latest = {"perplexity": math.exp(min(nll[rows].sum() / tokens[rows].sum(), 700))}
            figures[f"valid/{prefix}perplexity"] = latest["perplexity"]
            by_task = {task: own[subset] for task, own in scores.items() if subset in own}
            for task, metrics in by_task.items():
                for name in metrics.keys() - {"n"}:
                    figures[f"valid/{task}/{prefix}{name}"] = metrics[name]
                    latest[name] = latest.get(name, 0.0) + metrics[name] / len(by_task)
            if subset == self.data.validation_subset:
                self.latest = latest
                break
        log_figures(trainer, dict(sorted(figures.items())))

    def _reply_scores(
        self, trainer: Trainer, method: Seq2Seq
    ) -> Mapping[str, Mapping[str, Mapping[str, float]]]:
        if not len(self.rows):
            return {}
        responder = Responder(method.backbone, self.data.tokenizer, self.decode, seed=method.seed)
        replies = []
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            for batch in self.data.batches("valid", self.rows, self.decode.batch_size):
                replies += _paired(batch, responder.reply(trainer.strategy.batch_to_device(batch)))
        return score_predictions(as_predictions(self.data, "valid", _from_all_ranks(replies)))


class ScoreReplies(Callback):
    """Gathers the test split's replies from all processes; the first process scores them."""

    def __init__(self, data: DialogueData) -> None:
        self.data = data
        self.replies: list[tuple[int, str]] = []
        self.predictions: list[Prediction] = []
        self.scores: dict[str, dict[str, dict[str, float]]] = {}

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, *_: Any, **__: Any
    ) -> None:
        self.replies += _paired(batch, outputs["replies"])

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        replies = _from_all_ranks(self.replies)
        if trainer.is_global_zero:
            self.predictions = as_predictions(self.data, "test", replies)
            self.scores = score_predictions(self.predictions, self.data.training_responses)
