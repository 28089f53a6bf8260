"""Jobs for `torchrun`: several small runs in one process group, which spares starting it for each."""

import sys
import time
from pathlib import Path

from lightning_modules.callbacks import BuildIndex, build_index
from lightning_modules.training import chunked_loss, ranks
from retort.config.overrides import parse_overrides
from retort.config.typed import typed_config
from retort.experiment import build
from retort.launch.execution import execute
from retort.launch.locking import claimed
from retort.launch.planning import evaluation_job
from retort.launch.queue import run_jobs
from retort.pipeline.stages import report
from retort.pipeline.trainers import connect
from retrieval.settings import KnnSettings
from tests.retort.ideas import method
from tests.retort.real_runs import SMALL, small_job
from tests.small_models import quiet_trainer

# A large epsilon keeps Adam's first steps proportional to the gradient, so that weights show its scale.
COMPARABLE = ["model.dropout=0", "optim.eps=1", "optim.lr=0.5", "trainer.gradient_clip_val=null"]
FEW = ["knn=none", "data.limit=3", "trainer.max_steps=2", "data.batch_size=7", "data.device_tokens=100"]
METHODS = {
    "adalabel": ["model=adalabel"],
    "inter": ["model=hdld", "model.intra=false", "model.cross=false"],
    "intra": ["model=hdld", "model.inter=false", "model.cross=false"],
    "both": ["model=hdld", "model.cross=false"],
    "hdld": ["model=hdld", "model.gradient_checkpointing=true"],
    **{name: [f"model={name}"] for name in ("hred", "nexus", "regdg", "d2gpo")},
    "prophetchat": ["model=prophetchat", "model.gate_steps=2", "model.imagined_tokens=4"],
    "exemplars": ["exemplars=similar", "exemplars.train=true"],
    "phased": [method("Phased"), "callbacks=early_stopping,model_checkpoint,learning_rate_monitor"],
    "muon": [method("Grouped"), "optim=muon", "optim.lr=0.01"],
    "own generator": [method("Gru"), "trainer.val_replies=4"],
}
TIMEOUT = 8


def methods(causal_folder):
    causal = ["model=gpt", f"model.pretrained={causal_folder}", "data.labels=false", "data.batch_size=3"]
    return METHODS | {"gpt": causal, "lora": [*causal, "lora=default", "data.labels=true"]}


def run_all(jobs, device):
    """The last goes the way of the command line, which also ends the process group."""
    report.write_run_report = lambda *_: None
    for job in jobs[:-1]:
        claim = claimed(job)
        execute(ranks.on_first(claim.__enter__), device)
    assert run_jobs(jobs[-1:]) == 0


def fit_and_index(folder, **devices):
    module, data = build(*SMALL, *COMPARABLE, "data.limit=3", "data.device_tokens=100")
    quiet_trainer(
        max_steps=2, callbacks=[BuildIndex(folder, KnnSettings(transform="standardise"))], **devices
    ).fit(module, data)
    return module, data


def slowly(build):
    def slow_build(*arguments):
        time.sleep(TIMEOUT + 2)
        build(*arguments)

    return slow_build


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    if sys.argv[1] == "methods":
        chunked_loss._DEFAULT_CHUNK_LOGITS = 2**13  # several chunks here, against one in the single process
        devices = ["trainer=ddp_cpu", "trainer.devices=1", "trainer.num_nodes=2"]
        jobs = [
            small_job(folder / name, *COMPARABLE, *FEW, *methods(sys.argv[3])[name], *devices)
            for name in sys.argv[4:]
        ]
        device = connect(typed_config(jobs[0].values).trainer)
        fit_and_index(folder / "stock", strategy="ddp", num_nodes=2)
        run_all(jobs, device)
    else:
        build_index.index_store = slowly(build_index.index_store)
        devices = ["trainer=ddp_cpu", "trainer.devices=3", f"trainer.timeout_seconds={TIMEOUT}"]
        overrides = parse_overrides([*devices, *sys.argv[3:], f"run_dir={folder / 'ranks'}"])
        run_all([evaluation_job(folder / "run", overrides, "", folder / "ideas")], None)
