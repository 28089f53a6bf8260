import os
import signal
import subprocess
import time

import pytest
import torch

from retort.run.folder import RunFolder
from tests.retort.real_runs import (
    ROOT,
    SMALL,
    assert_same_results,
    command,
    curves,
    run_here,
    small_job,
    train_here,
    weights,
)

# Small batches and a slow index, so that each stage lasts long enough to be caught in the act.
SETTINGS = [
    *("data.limit=40", "data.batch_size=4", "data.device_tokens=60", "decode.batch_size=1"),
    *("trainer.max_steps=130", "trainer.val_check_interval=45", "trainer.log_every_n_steps=1"),
    *("trainer.val_examples=8", "knn.weight=0.5", "knn.index=IVF16,PQ16"),
]


def stop_when(folder, condition, number, *settings, whole_group=True):
    """Start or resume the run, signal it once `condition` holds, and wait for all its processes to end."""
    words = command("train", *SMALL, *SETTINGS, *settings, "resume=true", f"run_dir={folder.path}")
    with subprocess.Popen(
        words, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        while process.poll() is None and not condition():
            time.sleep(0.005)
        assert process.poll() is None, process.stdout.read()
        (os.killpg if whole_group else os.kill)(process.pid, number)
        output, _ = process.communicate(timeout=120)
    return process.returncode, output


def steps_logged(folder):
    return folder.curves.read_text().count("train/loss") if folder.curves.exists() else 0


def saved_step(folder):
    return torch.load(folder.last_checkpoint, weights_only=True)["global_step"]


@pytest.mark.slow
def test_a_run_stopped_in_every_stage_ends_as_the_unbroken_one(tmp_path):
    unbroken, broken = train_here(tmp_path / "unbroken", *SETTINGS), RunFolder(tmp_path / "broken")

    def done():
        return list(broken.read_record()["stages"])

    code, output = stop_when(broken, lambda: steps_logged(broken) >= 5, signal.SIGINT)
    assert (code, saved_step(broken)) == (130, steps_logged(broken))
    assert "resume=true" in output and "Traceback" not in output

    code, _ = stop_when(broken, lambda: steps_logged(broken) >= 60, signal.SIGTERM, whole_group=False)
    assert (code, saved_step(broken)) == (130, steps_logged(broken))

    # Only the command is killed here, so its worker must notice and end too.
    timed = "trainer.checkpoint_minutes=0.001"
    stop_when(broken, lambda: steps_logged(broken) >= 78, signal.SIGKILL, timed, whole_group=False)
    assert done() == ["prepare"] and 70 < saved_step(broken) < 130

    stop_when(broken, lambda: "test model" in done(), signal.SIGKILL)
    assert done()[-1] == "test model"

    stop_when(broken, (broken.datastores / ".shards").exists, signal.SIGKILL)
    assert done()[-1] == "perplexity model"

    stop_when(broken, lambda: "datastore" in done(), signal.SIGKILL)
    assert done()[-1] == "datastore" and not (broken.datastores / "en" / "index.faiss").exists()

    run_here(small_job(broken.path, *SETTINGS, "resume=true"))
    torch.testing.assert_close(
        weights(broken.last_checkpoint), weights(unbroken.last_checkpoint), rtol=0, atol=0
    )
    assert_same_results(broken, unbroken)
    assert curves(broken) == curves(unbroken)
