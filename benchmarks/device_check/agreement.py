"""Checks that a device gives the same results as the CPU, for small models on the demo corpus."""

import copy
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback, Trainer

from lightning_modules.callbacks.checkpoints import Interrupted
from lightning_modules.settings import DecodeSettings
from retort.config.overrides import parse_overrides
from retort.experiment import build
from retort.launch.execution import execute
from retort.launch.locking import claimed
from retort.launch.planning import training_job
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.tracking.curves import read_curves
from retrieval.datastore import Datastore, Provenance, ShardWriter
from retrieval.indexing import index_store, open_search
from retrieval.search import ExactSearch
from retrieval.settings import KnnSettings
from speed.measuring import Figures

Parts = dict[str, Callable[[], Figures | None]]  # checks by name, each returning what it measured

METHODS = ("transformer", "adalabel", "hdld", "hred", "nexus", "regdg", "d2gpo", "prophetchat")
_SMALL = [
    *("data.tasks=en-en", "data.limit=8", "data.batch_size=16", "model.width=32", "model.feed_forward=64"),
    *("model.dropout=0", "optim.warmup_steps=2", "decode.max_tokens=6", "trainer.max_steps=6"),
    *("trainer.val_replies=4", "trainer.enable_progress_bar=false"),
]
_CPU = torch.device("cpu")


class Skipped(Exception):
    """Raised by a check that cannot run on this machine. The message gives the reason."""


class StopOnce(Callback):
    """A callback that raises SIGTERM at step 3, as a cluster does when a job reaches its time limit."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        if trainer.global_step == 3:
            signal.raise_signal(signal.SIGTERM)


def settings_of(method: str) -> list[str]:
    extra = ["model.imagined_tokens=4", "model.gate_steps=4"] if method == "prophetchat" else []
    return [*_SMALL, f"model={method}", *extra]


def store_of(keys: torch.Tensor, folder: Path) -> Datastore:
    shard = ShardWriter(folder / "shard", "float16")
    shard.add(0, keys, torch.arange(len(keys)) % 1000 + 4, np.zeros((len(keys), 4)))
    return Datastore.merge(folder / "store", [shard], Provenance("", "", "final"), "")


def _require_close(name: str, actual: float, expected: float, tolerance: float) -> Figures:
    if not abs(actual - expected) <= tolerance * abs(expected):
        raise AssertionError(f"The {name} is {actual} here, and {expected} on the CPU.")
    return {name: actual, f"expected_{name}": expected}


class Agreement:
    def __init__(self, device: torch.device, scratch: Path, quick: bool) -> None:
        self.device, self.scratch, self.quick = device, scratch, quick
        self.on_cpu = cache(self._on_cpu)

    def single_parts(self) -> Parts:
        """Return the checks of one component each, which need no training run."""
        parts: Parts = {f"{name}: loss and replies": partial(self.loss_and_replies, name) for name in METHODS}
        return parts | {f"search: {index}": partial(self.search, index) for index in ("exact", "auto")}

    def runs(self) -> Parts:
        """Return the checks that complete a training run."""
        resumed = ("hdld",) if self.quick else METHODS
        parts: Parts = {"mixed precision": self.mixed_precision, "NCCL": self.nccl, "W&B": self.wandb}
        return parts | {f"{name}: resume": partial(self.resume, name) for name in resumed}

    def loss_and_replies(self, name: str) -> Figures:
        method, data = build(*settings_of(name))
        method.begin_phase(method.configure_phases()[-1 if name == "regdg" else 0].name)
        for weight in method.parameters():
            weight.data += 0.2 * torch.randn_like(weight)  # avoids near ties between tokens
        # Devices draw different random numbers, so the comparison leaves out anything that is sampled.
        if name == "prophetchat":
            method.get_parameter("prophet.gate.bias").data.fill_(torch.inf)
        batches = next(iter(data.train_dataloader())).batches[0], data.encoded("test").batch(np.arange(20))
        losses, replies = [], []
        for device in (self.device, _CPU):
            on_device, (train, test) = copy.deepcopy(method).to(device), move_data_to_device(batches, device)
            terms = on_device.loss_terms(train)
            torch.stack(list(terms.values())).sum().backward()
            losses.append(sum(terms[term].item() for term in (["kl"] if name == "nexus" else terms)))
            decodings = (DecodeSettings(beams=beams, max_tokens=6) for beams in (1, 5))
            generator = on_device.eval().configure_generator()
            replies.append(
                [best.ids for decode in decodings for best, *_ in generator.candidates(test, decode, 1)]
            )
        same = float(
            np.mean([device_reply == cpu_reply for device_reply, cpu_reply in zip(*replies, strict=True)])
        )
        return _require_close("loss", losses[0], losses[1], 1e-2) | _require_close(
            "share_of_same_replies", same, 1, 0.1
        )

    def search(self, index: str) -> Figures:
        if index == "auto" and find_spec("faiss") is None:
            raise Skipped("faiss is not installed")
        if index == "auto" and self.device.type == "cuda":
            from retrieval.faiss_index import has_gpu

            if not has_gpu(self.device):
                raise Skipped("this faiss has no GPU support; install faiss-gpu in place of faiss-cpu")
        torch.manual_seed(0)
        points = torch.randn(30, 64).repeat(170, 1) + 0.3 * torch.randn(5100, 64)
        store, queries = store_of(points[100:], self.scratch / index), points[:100]
        settings, on_device = KnnSettings(index=index), queries.to(self.device)
        index_store(store, settings, self.device, lambda: on_device)
        neighbours = open_search(store, settings, self.device)(on_device, 8).entries.cpu()
        nearest = ExactSearch(store)(queries, 8).entries
        recall = float((neighbours[:, :, None] == nearest[:, None]).any(dim=1).float().mean())
        return _require_close("recall", recall, 1, 0 if index == "exact" else 0.15) | {
            "index": store.manifest["index"]["factory"]
        }

    def _run(self, name: str, device: torch.device, *settings: str) -> float:
        """Complete a run, resuming it after each interruption, and return its last validation perplexity."""
        devices = f"[{device.index or 0}]" if device.type == "cuda" else "1"
        placement = [f"trainer.accelerator={device.type}", f"trainer.devices={devices}", "resume=true"]
        overrides = parse_overrides([*settings, *placement, f"run_dir={self.scratch / name}"])
        for _ in range(3):  # a method with two phases is interrupted twice
            with claimed(training_job(overrides, "", None, None)) as folder, suppress(Interrupted):
                execute(folder, device)
                break
        open_run(folder.path).require_stage("report")
        return read_curves(folder.curves)[-1]["valid/perplexity"]

    def _on_cpu(self, method: str) -> float:
        return self._run(f"{method}-cpu", _CPU, *settings_of(method), "knn=none")

    def resume(self, method: str) -> Figures:
        stop = f"callbacks.stop._target_={__name__}.StopOnce"
        perplexity = self._run(method, self.device, *settings_of(method), stop, "trainer.precision=32")
        uses_sampling = method in ("nexus", "prophetchat")
        return _require_close("perplexity", perplexity, self.on_cpu(method), 0.1 if uses_sampling else 0.01)

    def mixed_precision(self) -> Figures:
        if self.device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
            raise Skipped("this GPU has no bfloat16")
        settings = [*settings_of("hdld"), "trainer.precision=bf16", "knn=adaptive", "decode=beam"]
        return _require_close(
            "perplexity", self._run("mixed", self.device, *settings), self.on_cpu("hdld"), 0.05
        )

    def nccl(self) -> Figures:
        if self.device.type != "cuda" or torch.cuda.device_count() < 2:
            raise Skipped("it needs two GPUs")
        folder = RunFolder(self.scratch / "nccl")
        settings = [*settings_of("hdld"), "trainer=ddp", "trainer.devices=2", "trainer.precision=32"]
        command = [sys.executable, "-m", "retort", "train", *settings, f"run_dir={folder.path}"]
        # Hide SLURM's variables, or Retort would wait for the SLURM job's other tasks to join.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
        done = subprocess.run(command, capture_output=True, text=True, timeout=90, env=environment)
        if done.returncode:
            raise AssertionError(done.stderr[-2000:])
        return _require_close(
            "perplexity", read_curves(folder.curves)[-1]["valid/perplexity"], self.on_cpu("hdld"), 0.01
        )

    def wandb(self) -> None:
        if find_spec("wandb") is None:
            raise Skipped("wandb is not installed")
        self._run("wandb", self.device, *settings_of("transformer"), "knn=none", "logger=wandb")
        if not any(RunFolder(self.scratch / "wandb").logs.glob("wandb/offline-run-*/*.wandb")):
            raise AssertionError("W&B wrote no offline run.")
