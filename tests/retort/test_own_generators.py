"""What a method generates with is what validation, test and the reopened run use."""

import math
import sys

import pytest
import torch

from evaluation.predictions import read_predictions
from retort.commands.exporting import export_run
from retort.experiment import build
from retort.launch.planning import evaluation_job
from retort.run.folder import RunFolder
from retort.trained import TrainedRun
from retort_core.errors import UserError
from tests.marks import for_release
from tests.retort.ideas import method
from tests.retort.real_runs import (
    SMALL,
    assert_same_results,
    contexts,
    curves,
    eval_here,
    replies,
    resume_here,
    train_here,
    weights,
)

pytestmark = pytest.mark.usefixtures("without_report")

FEW = "data.limit=3"


def validation_perplexity(run, tmp_path):
    """As the reopened run gives it, through the Python API."""
    _, data = build(*SMALL, FEW, "data.labels=false")
    examples = data.examples["valid"]
    pasts, responses = (
        [read(row) for row in range(len(examples))] for read in (examples.past, examples.response)
    )
    scores = TrainedRun(run.path, "knn=none", config_dir=tmp_path).score(pasts, responses)
    return math.exp(-sum(scores) / sum(len(ids) + 1 for ids in data.tokenizer.encode(responses)))


@pytest.mark.parametrize(
    "name", ["AddedLayer", *for_release("Gru", "Parametrised", "Compiled", "Hooked", "Leaning")]
)
def test_a_changed_backbone_is_the_one_that_is_tested_and_reopened(tmp_path, name, caplog):
    run = train_here(
        tmp_path / "run", method(name), FEW, "data.labels=false", "knn.weight=0.7", "decode.beams=2"
    )
    assert validation_perplexity(run, tmp_path) == pytest.approx(
        curves(run)[-1]["valid/perplexity"], rel=1e-4
    )
    assert TrainedRun(run.path, config_dir=tmp_path).reply(contexts(run)) == replies(run, "knn")
    assert run.read_record().get("own_generator") and "generator of" not in caplog.text
    with pytest.raises(UserError, match="has a custom generator"):
        export_run(run.path, tmp_path / "exported")
    assert not (tmp_path / "exported").exists()


def test_a_generator_without_token_states_replies_but_has_no_knn(tmp_path):
    with pytest.raises(UserError, match=r"Twice is not a Backbone.*knn=none"):
        train_here(tmp_path / "refused", method("Stammering"))
    assert not RunFolder(tmp_path / "refused").curves.exists()
    run = train_here(tmp_path / "run", method("Stammering"), FEW, "knn=none", "trainer.max_steps=30")
    squeezed = ["".join(reply.split()) for reply in replies(run)]
    assert all(reply and reply == reply[: len(reply) // 2] * 2 for reply in squeezed)


@pytest.mark.parametrize(
    ("name", "cause"), [("Forgetful", "neither a parameter nor a buffer"), ("Late", "constructor alone")]
)
def test_what_would_not_reopen_is_refused_before_the_first_step(tmp_path, name, cause):
    with pytest.raises(UserError, match=cause):
        train_here(tmp_path / "run", method(name))
    assert not RunFolder(tmp_path / "run").curves.exists()


def test_a_run_is_trained_further_from_its_best_weights(tmp_path):
    for name in ("Grouped", "Gru"):
        first = train_here(tmp_path / name, method(name), FEW, "knn=none")
        settings = [f"model.pretrained={first.path}", "optim.lr=1e-12", FEW, "knn=none", "seed=1"]
        again = train_here(tmp_path / f"{name} again", method(name), *settings)
        torch.testing.assert_close(weights(again.best_checkpoint), weights(first.best_checkpoint))
    with pytest.raises(UserError, match=r"fine-tuned only as tests\.retort\.ideas\.Gru"):
        train_here(tmp_path / "other", *settings)


@pytest.mark.release
def test_further_training_on_other_data_takes_new_languages_and_keeps_the_earlier_data(small_run, tmp_path):
    settings = [f"model.pretrained={small_run.path}", "data.tasks=zh-de", "model=hdld", FEW]
    again = train_here(tmp_path / "again", *settings)
    assert {row.task for row in read_predictions(again.predictions("knn"))} == {"zh-de"}
    assert "earlier" in again.read_record()["data"]["hashes"]


@pytest.fixture
def strangers_run(tmp_path, monkeypatch):
    """Trains a run whose method is in a module of its own, and then forgets that module."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "stranger", raising=False)

    def train(name):
        (tmp_path / "stranger.py").write_text(
            f"from tests.retort.ideas import {name} as Base\nclass Idea(Base): ..."
        )
        run = train_here(tmp_path / "run", "model._target_=stranger.Idea", FEW, config_dir=tmp_path)
        del sys.modules["stranger"]
        return run

    yield train
    sys.modules.pop("stranger", None)


def test_opening_a_run_imports_no_code_that_it_does_not_need(strangers_run, tmp_path):
    run = strangers_run("Nested")
    assert_same_results(run, eval_here(run.path, tmp_path / "again"))
    assert TrainedRun(run.path, "decode=beam", "knn.k=2").reply([["Hi"]])
    export_run(run.path, tmp_path / "exported")
    with pytest.raises(UserError, match=r"model\.pattern"):
        TrainedRun(run.path, "model.pattern=2:1")
    assert "stranger" not in sys.modules and not run.read_record().get("own_generator")


def test_code_that_a_run_needs_is_imported_only_with_leave(strangers_run, tmp_path, caplog):
    run = strangers_run("Hooked")
    for opening in (lambda: TrainedRun(run.path), lambda: evaluation_job(run.path, {}, "")):
        with pytest.raises(UserError, match=r"stranger\.Idea.*--config-dir"):
            opening()
    assert "stranger" not in sys.modules
    assert_same_results(run, eval_here(run.path, tmp_path / "again", config_dir=tmp_path))
    caplog.set_level("INFO")
    resume_here(run)
    assert "names code from outside Retort" in caplog.text
