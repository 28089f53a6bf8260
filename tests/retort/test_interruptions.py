"""A run that is stopped by real signals, and resumed each time, ends as the unbroken run does."""

import os
import signal
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.callbacks import Timer

from lightning_modules.callbacks.checkpoints import Interrupted
from retort.run.folder import RunFolder
from tests.processes import Process
from tests.retort.real_runs import SMALL, assert_same_results, curves, train_here, weights

pytestmark = pytest.mark.usefixtures("without_report")

TRAINING = [
    *("data.batch_size=4", "trainer.max_steps=130", "trainer.val_check_interval=45"),
    *("trainer.log_every_n_steps=1", "trainer.val_examples=8", "knn.weight=0.5"),
]
# Small batches and a slow index, so that each stage lasts long enough to be caught in the act.
SLOW_STAGES = ["data.limit=40", "data.device_tokens=60", "decode.batch_size=1", "knn.index=IVF16,PQ16"]


def stop_when(folder, settings, condition, number, whole_group=True, fresh=False):
    """Start or resume the run, signal it once `condition` holds, and wait for all its processes to end."""
    words = ["train", *SMALL, *settings, "resume=true", f"run_dir={folder.path}"]
    with Process("retort", *words, fresh=fresh) as process:
        process.wait_until(condition)
        (os.killpg if whole_group else os.kill)(process.pid, number)
        return process.wait().returncode, process.output


def steps_logged(folder):
    return folder.curves.read_text().count("train/loss") if folder.curves.exists() else 0


def saved_step(folder):
    return torch.load(folder.last_checkpoint, weights_only=True)["global_step"]


def finished_stages(folder):
    return list(folder.read_record()["stages"])


def stop_training_three_times(run, settings, fresh=False):
    code, output = stop_when(run, settings, lambda: steps_logged(run) >= 5, signal.SIGINT, fresh=fresh)
    assert (code, saved_step(run)) == (130, steps_logged(run))
    assert "resume=true" in output and "Traceback" not in output

    code, _ = stop_when(run, settings, lambda: steps_logged(run) >= 60, signal.SIGTERM, whole_group=False)
    assert (code, saved_step(run)) == (130, steps_logged(run))

    # Only the command is killed here, so its worker must notice and end too.
    timed = [*settings, "trainer.checkpoint_minutes=0.001"]
    stop_when(run, timed, lambda: steps_logged(run) >= 78, signal.SIGKILL, whole_group=False)
    assert finished_stages(run) == ["prepare"] and 70 < saved_step(run) < 130


def assert_ends_as_unbroken(broken, settings, folder):
    train_here(broken.path, *settings, "resume=true")
    unbroken = train_here(folder, *settings)
    torch.testing.assert_close(
        weights(broken.last_checkpoint), weights(unbroken.last_checkpoint), rtol=0, atol=0
    )
    assert_same_results(broken, unbroken)
    assert curves(broken) == curves(unbroken)


def test_a_run_stopped_in_training_ends_as_the_unbroken_one(tmp_path):
    run, settings = RunFolder(tmp_path / "broken"), [*TRAINING, "data.limit=4"]
    stop_training_three_times(run, settings)
    assert_ends_as_unbroken(run, settings, tmp_path / "unbroken")


# These hooks run just before and just after the final save, when no further step would notice the signal.
@pytest.mark.parametrize("hook", ["on_validation_end", "on_train_end"])
@pytest.mark.filterwarnings("ignore:SWA is currently only supported every epoch")
def test_a_signal_after_the_last_step_stops_the_run_once_its_training_is_recorded(tmp_path, hook):
    # SWA's weights are validated and saved only after fit.
    settings = [
        "callbacks.average._target_=lightning.pytorch.callbacks.StochasticWeightAveraging",
        *("callbacks.average.swa_lrs=0.01", "callbacks.average.swa_epoch_start=1", "knn.weight=0.5"),
        *("data.limit=2", "data.batch_size=64", "trainer.max_epochs=3", "trainer.val_check_interval=3"),
    ]
    run, unbroken = RunFolder(tmp_path / "broken"), RunFolder(tmp_path / "unbroken")
    late_signal = patch.object(Timer, hook, lambda *_: signal.raise_signal(signal.SIGTERM))
    with late_signal, pytest.raises(Interrupted):
        train_here(run.path, *settings)
    assert finished_stages(run) == ["prepare"] and saved_step(run) == 3
    assert_ends_as_unbroken(run, settings, unbroken.path)
    assert [phase["epochs"] for phase in run.read_record()["training"].values()] == [3]
    torch.testing.assert_close(
        weights(run.best_checkpoint), weights(unbroken.best_checkpoint), rtol=0, atol=0
    )


@pytest.mark.release
def test_a_run_stopped_in_every_stage_ends_as_the_unbroken_one(tmp_path):
    run, settings = RunFolder(tmp_path / "broken"), [*TRAINING, *SLOW_STAGES]
    stop_training_three_times(run, settings, fresh=True)  # a new interpreter, as a user starts it

    stop_when(run, settings, lambda: "test model" in finished_stages(run), signal.SIGKILL)
    assert finished_stages(run)[-1] == "test model"

    stop_when(run, settings, (run.datastores / ".shards").exists, signal.SIGKILL)
    assert finished_stages(run)[-1] == "perplexity model"

    stop_when(run, settings, lambda: "datastore" in finished_stages(run), signal.SIGKILL)
    assert finished_stages(run)[-1] == "datastore" and not (run.datastores / "en" / "index.faiss").exists()

    assert_ends_as_unbroken(run, settings, tmp_path / "unbroken")
