"""Estimates of the time and disk space that a study's remaining runs need."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback

from evaluation.scores.baselines import BASELINES
from retort.experiment import make_data, make_method
from retort.pipeline.systems.plan import planned_systems
from retort.pipeline.trainers import connect, make_trainer
from retort.run.score_record import ScoreRecord
from retort.studies.downloads import awaits_download, without_unfetched_metrics
from retort.studies.fingerprints import unstarted_run
from retort.studies.runs import StudyRun, errors_in_row, needs_fit

_TIMED_STEPS = 5  # after one warm-up step
_REPLY_TOKENS = 24  # caps the timed replies, since an untrained model never stops early
_START_SECONDS = 15  # for a job's process to start
_FORWARD_SHARE = 1 / 3  # a forward pass's share of a training step's time
_KEY_BYTES = 640  # per kNN datastore key, including the index, with the default key transform


@dataclass(frozen=True)
class CostEstimate:
    seconds: float
    bytes: float
    basis: str  # where the estimate comes from, in words


@dataclass(frozen=True)
class _Timing:
    preparing: float  # seconds to load the data and the model
    training: float  # seconds to train until max_steps or max_epochs
    epoch: float  # seconds per epoch
    testing: float  # seconds for the model to reply to the test set once
    model_bytes: int
    trainable_bytes: int
    tokens: float  # in the training responses
    device: str


class _Clock(Callback):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())

    @property
    def step(self) -> float:
        times = self.times[1:] if len(self.times) > 2 else self.times  # the first step is a warm-up
        return (times[-1] - times[0]) / (len(times) - 1)


def estimates(
    groups: Sequence[Sequence[StudyRun]], kept: Mapping[StudyRun, ScoreRecord]
) -> dict[StudyRun, CostEstimate | str]:
    """Return each run's estimate, or the reason why it has none.

    The runs in each of `groups` share a model, and `kept` has the scores and costs of the finished runs. An
    estimate comes from finished seeds of the same settings if there are any, and otherwise from a few timed
    steps.
    """
    timings: dict[str, _Timing] = {}
    by_run: dict[StudyRun, CostEstimate | str] = {}
    for group in groups:
        for run in group:
            trains = run is group[0] and needs_fit(group)
            costs = [
                record.cost
                for other, record in kept.items()
                if other.row is run.row and other.tables == run.tables
            ]
            if costs:
                seconds = fmean(
                    cost["after_training"] + (cost["training"] if trains else 0) for cost in costs
                )
                by_run[run] = CostEstimate(
                    seconds + _START_SECONDS, fmean(cost["bytes"] for cost in costs), "its finished seeds"
                )
            elif run.replies:
                by_run[run] = CostEstimate(_START_SECONDS, 0, "no training")
            elif name := awaits_download(run):
                by_run[run] = f"{name} has to be downloaded first"
            else:
                key = json.dumps(
                    [run.values[part] for part in ("data", "model", "lora", "optim", "trainer", "decode")]
                )
                with errors_in_row(run.row):
                    timings[key] = timings.get(key) or _timed(without_unfetched_metrics(run))
                by_run[run] = _from_timing(run, timings[key], trains)
    return by_run


def _from_timing(run: StudyRun, timing: _Timing, trains: bool) -> CostEstimate:
    rerank, has_store = run.values["rerank"], run.values["knn"]["enabled"]
    systems = [name for name in planned_systems(unstarted_run(run.values)) if name not in BASELINES]
    tests = sum(rerank["candidates"] if name.endswith(f"+{rerank['name']}") else 1 for name in systems)
    seconds, size = _START_SECONDS + tests * timing.testing, 0.0
    if trains:
        seconds += timing.preparing + timing.training
        # The best checkpoint, and the last checkpoint with Adam's two moments.
        size += timing.model_bytes + 3 * timing.trainable_bytes
    if has_store:
        seconds += _FORWARD_SHARE * timing.epoch
        size += timing.tokens * _KEY_BYTES
    basis = f"timed steps on {timing.device}, {timing.epoch / 60:.1f} min per epoch"
    return CostEstimate(seconds, size, basis)


def _timed(run: StudyRun) -> _Timing:
    """Time a few steps on one device, and assume that the run's devices share the work evenly."""
    start, configured = time.perf_counter(), unstarted_run(run.values).config.trainer
    devices = (
        json.loads(configured.devices)
        if configured.devices not in ("auto", "-1")
        else torch.cuda.device_count()
    )
    devices = len(devices) if isinstance(devices, list) else max(1, devices)
    accelerator = "cpu" if configured.accelerator == "cpu" else "auto"
    settings = replace(
        configured,
        accelerator=accelerator,
        devices="1",
        num_nodes=1,
        strategy="auto",
        enable_progress_bar=False,
    )
    device = connect(settings)
    data = make_data(run.values, device)
    data.setup()
    method, training, epoch = make_method(run.values, data), 0.0, 0.0
    preparing = time.perf_counter() - start
    for phase in method.configure_phases():
        method.begin_phase(phase.name)
        per_epoch, clock = len(data.train_dataloader()), _Clock()
        make_trainer(settings, "", [clock], max_steps=1 + _TIMED_STEPS, limit_val_batches=0).fit(method, data)
        if settings.max_steps != 0:
            training += clock.step * (phase.max_steps or settings.steps(per_epoch))
        epoch = clock.step * per_epoch

    responder, batches = method.to(device).eval().responder(), list(data.contexts("test"))
    responder.decode = replace(
        responder.decode, max_tokens=min(_REPLY_TOKENS, responder.decode.reply_limit()), min_tokens=0
    )
    start = time.perf_counter()
    with torch.inference_mode():
        responder.reply(move_data_to_device(batches[len(batches) // 2], device))
    weights = list(method.parameters())
    return _Timing(
        preparing,
        training / devices,
        epoch / devices,
        (time.perf_counter() - start) * len(batches) / devices,
        sum(weight.nbytes for weight in weights),
        sum(weight.nbytes for weight in weights if weight.requires_grad) if settings.max_steps != 0 else 0,
        float(data.encoded("train").lengths()[:, 1].sum()),
        device.type,
    )
