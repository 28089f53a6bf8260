"""Lightning's tools for debugging and logging, from the command line."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_modules.inference.generator import ConfiguredGenerator
from lightning_modules.seq2seq import Seq2Seq
from retort_core.files import read_json
from tests.retort.ideas import Nested, method
from tests.retort.real_runs import curves, train_here

pytestmark = pytest.mark.usefixtures("without_report")

EMBEDDINGS = "backbone.model.model.shared.weight"


def test_a_fast_dev_run_goes_through_each_phase_and_keeps_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO")
    train_here("run", method("Phased"), "trainer.fast_dev_run=true", "trainer.val_replies=3")
    assert "valid/teacher/loss" in caplog.text and "valid/perplexity" in caplog.text
    assert not list(tmp_path.iterdir())


def test_tensorboard_gets_the_curves_and_scores_and_each_stage_a_profile(tmp_path):
    run = train_here(tmp_path, "data.limit=4", "logger=tensorboard", "trainer.profiler=simple")
    events = EventAccumulator(str(run.logs / "tensorboard")).Reload()
    for name in ("train/loss", "valid/perplexity"):
        expected = [(record["step"], pytest.approx(record[name])) for record in curves(run) if name in record]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected
    score = read_json(run.metrics)["systems"]["copy"]["en-en"]["clean"]["bleu1"]
    assert events.Scalars("test/copy/en-en/clean/bleu1")[0].value == pytest.approx(score)
    assert "training_step" in (run.logs / "profiles" / "fit-training.txt").read_text()
    assert "test_step" in (run.logs / "profiles" / "test-testing_knn.txt").read_text()


@pytest.mark.filterwarnings("ignore:Error detected", "ignore:Anomaly Detection")
def test_anomaly_detection_names_the_operation(tmp_path, monkeypatch):
    def root_of_zero(self, batch):
        return {"main": (self.backbone.target_states(batch.forward) * 0).sqrt().sum()}

    monkeypatch.setattr(Nested, "loss_terms", root_of_zero)
    with pytest.raises(RuntimeError, match="MulBackward0' returned nan"):
        train_here(tmp_path, method("Nested"), "trainer.detect_anomaly=true")


# "eager" traces the forward pass, and "aot_eager" also the backward pass. Neither builds torch's C++ kernels,
# which takes minutes.
@pytest.mark.parametrize("backend", ["eager", pytest.param("aot_eager", marks=pytest.mark.release)])
def test_a_compiled_run_takes_the_same_steps_and_stays_a_stock_model(tmp_path, backend):
    from torch._dynamo.utils import counters

    settings = ["model.dropout=0", "model.layers=1", "data.limit=3", "knn=none", "trainer.val_replies=2"]
    plain, graphs = train_here(tmp_path / "plain", *settings), counters["stats"]["unique_graphs"]
    with torch.compiler.set_stance(force_backend=backend):
        compiled = train_here(tmp_path / "compiled", *settings, "trainer.compile=true")
    assert counters["stats"]["unique_graphs"] > graphs and not compiled.read_record().get("own_generator")
    assert curves(compiled) == [pytest.approx(record, rel=1e-3) for record in curves(plain)]


def averaged_run(folder, kind, *settings):
    target = f"callbacks.average._target_=lightning.pytorch.callbacks.{kind}"
    run = train_here(folder, target, "knn=none", "data.limit=2", "data.batch_size=64", *settings)
    best = Seq2Seq.load_from_checkpoint(run.best_checkpoint).state_dict()
    return best, torch.load(run.last_checkpoint, weights_only=True)


def test_a_moving_average_is_scored_decoded_with_and_saved(tmp_path, monkeypatch):
    decoded_with, reply = [], ConfiguredGenerator.reply

    def noted(self, *arguments):
        decoded_with.append(self.generator.token_embeddings().detach().clone())
        return reply(self, *arguments)

    monkeypatch.setattr(ConfiguredGenerator, "reply", noted)
    settings = ["trainer.monitor_subset=all", "trainer.val_replies=2", "trainer.val_check_interval=4"]
    best, last = averaged_run(tmp_path, "EMAWeightAveraging", "callbacks.average.decay=0.5", *settings)
    torch.testing.assert_close(best, last["state_dict"])
    torch.testing.assert_close(decoded_with[0], best[EMBEDDINGS])
    assert not torch.allclose(best[EMBEDDINGS], last["current_model_state"][EMBEDDINGS])


@pytest.mark.filterwarnings("ignore:SWA is currently only supported every epoch")
def test_the_average_that_swa_leaves_after_fit_is_validated_and_can_be_saved(tmp_path):
    # So few examples choose no checkpoint, and the last validated weights are kept.
    settings = ["callbacks.average.swa_lrs=0.01", "callbacks.average.swa_epoch_start=2"]
    best, last = averaged_run(tmp_path, "StochasticWeightAveraging", *settings)
    torch.testing.assert_close(best, last["callbacks"]["StochasticWeightAveraging"]["average_model_state"])
