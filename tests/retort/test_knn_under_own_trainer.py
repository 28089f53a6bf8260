"""BuildIndex and KnnChat under a plain Trainer, against the kNN of a run with the same weights."""

import os
from unittest.mock import patch

import pytest
import torch

from evaluation.predictions import read_predictions
from lightning_modules.callbacks import BuildIndex
from lightning_modules.methods.knn_chat import KnnChat
from lightning_modules.seq2seq import Seq2Seq
from retort.experiment import build
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json
from retrieval.datastore import Datastore
from retrieval.meta_k import MetaK, MetaKOptions
from retrieval.settings import KnnSettings
from tests.retort.real_runs import LEARNS, SMALL, assert_same_entries, contexts, replies
from tests.small_models import quiet_trainer


@pytest.fixture(scope="module")
def indexed(learned_run, tmp_path_factory):
    """The run's best weights as a method, its data, and the folder that BuildIndex wrote for them."""
    method, (_, data) = Seq2Seq.load_from_checkpoint(learned_run.best_checkpoint), build(*SMALL, *LEARNS)
    folder = tmp_path_factory.mktemp("index")
    quiet_trainer(max_steps=0, callbacks=[BuildIndex(folder)]).fit(method, data)
    return method, data, folder


def predicted(chat, data):
    return {row.id: row.prediction for batch in quiet_trainer().predict(chat, data) for row in batch}


def logged_by(run):
    """The run's kNN scores under their names in a logger. Another stage measures the likelihoods."""
    return {
        f"test/knn/en-en/{subset}/{name}": score
        for subset, scores in read_json(run.metrics)["systems"]["knn"]["en-en"].items()
        for name, score in scores.items()
        if name not in ("perplexity", "bits_per_byte")
    }


def test_it_gives_the_keys_tuning_replies_and_scores_of_a_run(learned_run, indexed):
    method, data, folder = indexed
    assert_same_entries(Datastore(folder / "en"), Datastore(learned_run.datastore("en")))
    chat, expected = KnnChat(method, folder), read_predictions(learned_run.predictions("knn"))
    assert predicted(chat, data) == {row.id: row.prediction for row in expected}
    assert replies(learned_run, "knn") != replies(learned_run)
    assert chat.tuning["en"]["chosen"] == read_json(learned_run.tuning("en"))["chosen"]
    assert quiet_trainer().test(chat, data, verbose=False) == [pytest.approx(logged_by(learned_run))]


def test_given_values_are_not_tuned_and_give_the_runs_replies_under_those_values(learned_run, indexed):
    method, data, folder = indexed
    chat = KnnChat(method, folder, KnnSettings(k=2, weight=0.9, temperature=5))
    trained = TrainedRun(learned_run.path, "knn.k=2", "knn.weight=0.9", "knn.temperature=5")
    found = predicted(chat, data)
    in_order = [found[row.id] for row in read_predictions(learned_run.predictions("knn"))]
    assert in_order == trained.reply(contexts(learned_run)) != replies(learned_run, "knn")
    assert not chat.tuning


def test_a_mixer_may_learn_by_gradients_inside_the_test_loop(indexed, monkeypatch):
    monkeypatch.setattr("retrieval.meta_k._STEPS", 50)
    method, data, folder = indexed
    chat = KnnChat(method, folder, mixer=MetaK(MetaKOptions(k=4)))
    assert predicted(chat, data) != predicted(method, data)
    assert chat.tuning["en"]["perplexity"] < chat.tuning["en"]["model_perplexity"]
    with pytest.raises(UserError, match=r"must not set k, weight or temperature\. Pass them to MetaK"):
        KnnChat(method, folder, KnnSettings(k=4), MetaK(MetaKOptions()))


def test_two_ranks_index_tune_and_test_as_the_run_did(learned_run, indexed, tmp_path):
    method, data, _ = indexed
    with patch.dict(os.environ):  # Lightning leaves its port there
        trainer = quiet_trainer(strategy="ddp_fork", devices=2, max_steps=0, callbacks=[BuildIndex(tmp_path)])
        trainer.fit(method, data)
        scores = trainer.test(KnnChat(method, tmp_path), data, verbose=False)
    assert scores == [pytest.approx(logged_by(learned_run))]


def test_one_trainer_fits_indexes_and_tests_and_later_weights_are_refused(tmp_path):
    method, data = build(*SMALL, "data.limit=3", "decode.max_tokens=2")
    trainer, chat = quiet_trainer(max_steps=2, callbacks=[BuildIndex(tmp_path)]), KnnChat(method, tmp_path)
    trainer.fit(method, data)
    for system, module in (("knn", chat), ("model", method)):
        (scores,) = trainer.test(module, data, verbose=False)
        assert {key.split("/")[1] for key in scores} == {system}
    with torch.no_grad():
        next(method.parameters()).add_(1)
    with pytest.raises(UserError, match=r"differs from this method in its weights.*BuildIndex"):
        trainer.test(chat, data)
