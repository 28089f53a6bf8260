"""What a stock Trainer logs of the replies, against the scores of the replies that it predicts."""

import os
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from evaluation.metric import Metric
from evaluation.scores.catalogue import METRICS
from evaluation.scores.subsets import score_predictions
from evaluation.training_text import TrainingText
from lightning_modules.model_spec import ModelSpec
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import DecodeSettings, OptimSettings
from tests.small_models import quiet_trainer


class AboveAverage(Metric):
    """It depends on all of a task's replies, so a rank's share would give another score."""

    def values(self, replies):
        lengths = np.array([len(row.prediction) for row in replies])
        return lengths > lengths.mean()


@pytest.fixture(scope="module")
def scored(half_trained):
    backbone, data = half_trained
    metrics, decode = METRICS | {"above": AboveAverage()}, DecodeSettings(max_tokens=8)
    return ModelSpec(Seq2Seq, OptimSettings(), decode=decode, metrics=metrics).build(backbone), data


def predictions_of(method, loader):
    rows = [row for batch in quiet_trainer().predict(method, loader) for row in batch]
    return sorted(rows, key=lambda row: (row.task, *map(int, row.id.split(":"))))


def test_the_test_logs_every_metric_of_every_task_and_subset(scored):
    method, data = scored
    (logged,) = quiet_trainer().test(method, data, verbose=False)
    training = TrainingText(data.divided.training_text())
    rows = predictions_of(method, data.contexts("test"))
    assert logged == pytest.approx(
        {
            f"test/model/{task}/{subset}/{name}": value
            for task, subsets in score_predictions(rows, training, method.spec.metrics).items()
            for subset, scores in subsets.items()
            for name, value in scores.items()
        }
    )
    assert all(any(logged[key] for key in logged if key.endswith(name)) for name in ("bleu2", "above"))
    assert {"test/model/en-de/novel/verbatim", "test/model/en-de/all/wrong_language"} < set(logged)


def test_validation_logs_the_scores_of_each_subsets_sample(scored, monkeypatch):
    method, data = scored
    monkeypatch.setattr(data, "evaluation_settings", replace(data.evaluation_settings, validation_replies=12))
    (logged,) = quiet_trainer().validate(method, data, verbose=False)
    for subset, rows in data.validation_samples(12).items():
        sample = predictions_of(method, data.contexts("valid", rows))
        scores, prefix = score_predictions(sample, None, method.spec.metrics), f"{subset}_"
        for name in ("bleu2", "dist2", "f1_word", "sacrebleu", "above"):
            key = prefix * (subset != "all") + name
            expected = {task: scores[task]["all"][name] for task in ("en-en", "en-de")}
            assert {task: logged[f"valid/{task}/{key}"] for task in expected} == pytest.approx(expected)
            assert logged[f"valid/{key}"] == pytest.approx(np.mean(list(expected.values())))


@pytest.mark.parametrize(
    ("job", "split"), [("validate", "valid"), pytest.param("test", "test", marks=pytest.mark.release)]
)
def test_three_ranks_log_what_one_does_though_one_has_no_reply(scored, monkeypatch, job, split):
    method, data = scored
    monkeypatch.setattr(
        data,
        "evaluation_settings",
        replace(data.evaluation_settings, validation_replies=8, decoded_together=16),
    )
    sample = np.union1d(*(data.divided.sample(split, 8, subset) for subset in ("all", "novel")))
    loader = data.contexts(split, sample)
    assert len(loader.batches) == 2
    alone = getattr(quiet_trainer(), job)(method, loader, verbose=False)[0]
    with patch.dict(os.environ):  # Lightning leaves its port there
        trainer = quiet_trainer(strategy="ddp_fork", devices=3)
        together = getattr(trainer, job)(method, loader, verbose=False)[0]
    assert together == pytest.approx(alone) and any("bleu2" in key for key in alone)
