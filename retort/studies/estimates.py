"""Estimates of the time and disk space that a study's remaining runs need."""

import json
import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback

from conf.schema import Config, device_count
from datamodules.examples import cut_splits
from evaluation.scores.baselines import BASELINES
from retort.config.typed import typed_config
from retort.config.values import Values, flatten, merged
from retort.experiment import make_data, make_method
from retort.pipeline.trainers import connect, make_trainer
from retort.reports.display import duration_text
from retort.run.run import calls_server
from retort.run.score_record import ScoreRecord
from retort.studies.downloads import pending_download, without_unfetched_metrics
from retort.studies.runs import StudyRun, errors_in_row

_TIMED_STEPS = 5  # after one warm-up step
_REPLY_TOKENS = 24  # caps the timed replies, since an untrained model never stops early
_START_SECONDS = 15  # for a job's process to start
_FORWARD_SHARE = 1 / 3  # a forward pass's share of a training step's time
_KEY_BYTES = 640  # per kNN datastore key, including the index, with the default key transform
# These settings do not change the time of a training step, so runs that differ in them share one timing.
_NO_EFFECT_ON_A_STEP = (
    *(f"optim.{key}" for key in ("betas", "warmup_steps", "max_warmup_steps", "schedule")),
    *(f"trainer.{key}" for key in ("max_epochs", "max_steps", "max_time", "patience", "val_check_interval")),
    "data.evaluate_on",
)


@dataclass(frozen=True)
class CostEstimate:
    seconds: float
    bytes: float
    basis: str  # a sentence that says where the estimate comes from


def estimates(
    runs: Sequence[StudyRun], to_train: Collection[StudyRun], kept: Mapping[StudyRun, ScoreRecord]
) -> dict[StudyRun, CostEstimate | str]:
    """Return each run's estimate, or a sentence that says why it has none.

    The runs in `to_train` will train a model, and `kept` has the scores and costs of the finished runs. An
    estimate comes from finished runs with the same settings if there are any, and otherwise from a few timed
    steps.
    """
    finished: dict[str, list[Values]] = {}
    for run, record in kept.items():
        if record.cost:  # a diverged training has none
            finished.setdefault(_row_key(run), []).append(record.cost)
    by_run: dict[StudyRun, CostEstimate | str] = {}
    to_time: dict[str, list[StudyRun]] = {}
    stand_ins: dict[StudyRun, StudyRun] = {}
    for run in runs:
        if costs := finished.get(_row_key(run)):
            by_run[run] = _from_finished_runs(costs, run in to_train)
        elif run.replies:
            by_run[run] = CostEstimate(_START_SECONDS, 0, "The replies are imported, so nothing is trained.")
        elif (stand_in := _stand_in(run)) is None:
            by_run[run] = "There is no estimate until one of the row's runs has finished."
        elif name := pending_download(stand_in):
            by_run[run] = f"There is no estimate until {name} has been downloaded."
        elif calls_server(run.values):
            by_run[run] = _calls_sentence(run)
        else:
            to_time.setdefault(_timing_key(stand_in.values), []).append(run)
            stand_ins[run] = stand_in
    for similar_runs in to_time.values():
        with errors_in_row(similar_runs[0].row):
            model = _TimedModel(without_unfetched_metrics(stand_ins[similar_runs[0]]).values)
        for run in similar_runs:
            with errors_in_row(run.row):
                by_run[run] = model.estimate(run, run in to_train)
    return by_run


def _stand_in(run: StudyRun) -> StudyRun | None:
    """Return a run that costs about as much per step, and needs no other run's model or pairs.

    A row that starts from another row's model is timed with that row's model and method, on the corpus. A
    row that only takes another row's pairs has no stand-in, since its method may not train without pairs.
    """
    if not run.parents:
        return run
    if "model_from" not in run.parents or (parent := _stand_in(run.parents["model_from"])) is None:
        return None
    values = merged(run.values, {"data": {"preferences": None}}) | {"model": parent.values["model"]}
    return replace(run, values=values, parents={})


def _row_key(run: StudyRun) -> str:
    return json.dumps([run.row.name, run.overrides])


def _from_finished_runs(costs: Sequence[Values], trains: bool) -> CostEstimate:
    seconds = fmean(cost["after_training"] + (cost["training"] if trains else 0) for cost in costs)
    size = fmean(cost["bytes"] for cost in costs)
    return CostEstimate(seconds + _START_SECONDS, size, "The estimate is based on the row's finished runs.")


def _replies_per_example(config: Config, systems: Sequence[str]) -> int:
    """Return how many replies a run generates per example, including a reranker's candidates."""
    return sum(
        config.rerank.candidates if name.endswith(f"+{config.rerank.name}") else 1
        for name in systems
        if name not in BASELINES
    )


def _calls_sentence(run: StudyRun) -> str:
    """Say how many calls a `model=api` run makes. Its time depends on the server, so it is unknown."""
    config = typed_config(run.values)
    test = cut_splits(run.corpora.dialogues(run.values).splits, config.data)["test"]
    examples = sum(len(rows[: config.data.test_examples]) for rows in test.rows_by_task().values())
    calls = examples * _replies_per_example(config, run.planned.systems)
    return f"Each run makes up to {calls:,} calls to {run.values['model']['url']}."


def _timing_key(values: Values) -> str:
    """Return a key for the settings that determine the time of a training step or the decoding batch size."""
    settings = flatten({group: values[group] for group in ("data", "model", "lora", "optim", "trainer")})
    settings = {key: value for key, value in settings.items() if key not in _NO_EFFECT_ON_A_STEP}
    return _key_ignoring_magnitudes(settings | {"decode.batch_size": values["decode"]["batch_size"]})


def _key_ignoring_magnitudes(settings: Values) -> str:
    """Return the settings as a key. Floats, such as rates, become booleans: only zero changes the time."""
    return json.dumps(
        {key: bool(value) if isinstance(value, float) else value for key, value in settings.items()}
    )


class _Clock(Callback):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())

    @property
    def seconds_per_step(self) -> float:
        times = self.times[1:] if len(self.times) > 2 else self.times  # the first step is a warm-up
        return (times[-1] - times[0]) / (len(times) - 1)


@dataclass(frozen=True)
class _TimedPhase:
    """One phase of a method's training. `max_steps` is None if the trainer's limits apply."""

    seconds_per_step: float
    steps_per_epoch: int
    max_steps: int | None


class _TimedModel:
    """A model timed for a few steps on one device. Estimates assume a linear speed-up with more devices."""

    def __init__(self, values: Values) -> None:
        start, configured = time.perf_counter(), typed_config(values).trainer
        self.devices = device_count(configured.devices) or max(1, torch.cuda.device_count())
        settings = replace(
            configured,
            accelerator="cpu" if configured.accelerator == "cpu" else "auto",
            devices="1",
            num_nodes=1,
            strategy="auto",
            enable_progress_bar=False,
        )
        self.device = connect(settings)
        # A tiny learning rate prevents divergence. evaluate_on=test lets either held-out split be timed,
        # whereas evaluate_on=valid would replace the test split.
        values = merged(values, {"optim": {"lr": 1e-9}, "data": {"evaluate_on": "test"}})
        self.data = data = make_data(values, self.device)
        data.setup()
        self.method = method = make_method(values, data)
        self.seconds_to_load = time.perf_counter() - start
        self.phases = []
        for phase in method.configure_phases():
            method.begin_phase(phase.name)
            per_epoch, clock = len(data.train_dataloader()), _Clock()
            trainer = make_trainer(settings, "", [clock], max_steps=1 + _TIMED_STEPS, limit_val_batches=0)
            trainer.fit(method, data)
            self.phases.append(_TimedPhase(clock.seconds_per_step / self.devices, per_epoch, phase.max_steps))
        self.model_bytes = sum(weight.nbytes for weight in method.parameters())
        self.trainable_bytes = sum(weight.nbytes for weight in method.parameters() if weight.requires_grad)
        lengths = data.encoded("train").lengths()
        self.response_tokens = float(lengths[:, 1].sum())
        # The share of an epoch that one pair costs. A pair is read with its whole context, whereas a causal
        # model reads all of a dialogue's examples in one sequence.
        self.pair_share = lengths[:, :2].sum(axis=1).mean() / data.train_dataloader().lengths[:, :2].sum()
        self._seconds_to_reply: dict[str, float] = {}
        self._estimates: dict[str, CostEstimate] = {}

    def estimate(self, run: StudyRun, trains: bool) -> CostEstimate:
        """Estimate the cost of a run whose training steps are like this model's. Seeds share an estimate."""
        if (key := json.dumps([_row_key(run), run.is_candidate, trains])) not in self._estimates:
            self._estimates[key] = self._estimate(run, trains)
        return self._estimates[key]

    def _estimate(self, run: StudyRun, trains: bool) -> CostEstimate:
        config, size = typed_config(run.values), 0.0
        seconds = _START_SECONDS + self._replies(config, run.planned.systems) * self._reply_seconds(config)
        data_share = 1.0  # the size of the training data, relative to the corpus's training split
        if parent := run.parents.get("pairs_from"):
            data_share = self.pair_share * min(
                parent.values["pairs"]["count"], len(self.data.examples["train"])
            )
        if trains:
            seconds += self.seconds_to_load
            size += self.model_bytes
        if trains and config.trainer.max_steps != 0:
            for phase in self.phases:
                per_epoch = math.ceil(data_share * phase.steps_per_epoch)
                steps = phase.max_steps or config.trainer.steps(per_epoch)
                seconds += steps * phase.seconds_per_step
            size += 3 * self.trainable_bytes  # the last checkpoint, with Adam's two moments
        epoch = self.phases[-1].seconds_per_step * self.phases[-1].steps_per_epoch
        if config.knn.enabled:
            seconds += _FORWARD_SHARE * epoch
            size += self.response_tokens * _KEY_BYTES
        device = "CPU" if self.device.type == "cpu" else "GPU"
        epoch_text = "less than a second" if epoch < 1 else f"about {duration_text(epoch)}"
        basis = f"The estimate is based on timed steps on the {device}, where an epoch takes {epoch_text}."
        if parent := run.parents.get("model_from"):
            basis += f" Those steps used the method of {parent.row.name}, and another method may be slower."
        return CostEstimate(seconds, size, basis)

    def _replies(self, config: Config, systems: Sequence[str]) -> float:
        """Return how many replies a run generates in all, per example of the split that it is scored on."""
        sizes = {split: len(examples) for split, examples in self.data.examples.items()}
        scored, tasks, conversations = sizes[config.data.evaluate_on], config.data.tasks, config.conversations
        contexts = scored
        if conversations.name != "none":  # a partner's turns are taken to cost as much as the system's
            count = min(conversations.count, len(self.data.corpus.splits[config.data.evaluate_on]))
            contexts += 2 * conversations.turns * count * len(conversations.tasks or tasks)
        replies = contexts * _replies_per_example(config, systems)
        replies += config.rerank.candidates * min((config.pairs.count or 0) * len(tasks), sizes["train"])
        return replies / scored

    def _reply_seconds(self, config: Config) -> float:
        """Return the seconds that the model needs to reply once to each example that the run is scored on."""
        split, decode = config.data.evaluate_on, config.decode.within(self.data.tokenizer.layout.limits)
        decode = replace(decode, max_tokens=min(_REPLY_TOKENS, decode.reply_limit()), min_tokens=0)
        if (key := split + _key_ignoring_magnitudes(vars(decode))) not in self._seconds_to_reply:
            responder, batches = (
                self.method.to(self.device).eval().responder(),
                list(self.data.contexts(split)),
            )
            responder.decode, start = decode, time.perf_counter()
            with torch.inference_mode():
                responder.reply(move_data_to_device(batches[len(batches) // 2], self.device))
            self._seconds_to_reply[key] = (time.perf_counter() - start) * len(batches) / self.devices
        return self._seconds_to_reply[key]
