"""The speed of training steps in Retort and in `Seq2SeqTrainer`, on the same token ids, in float32."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    TrainerCallback,
)
from transformers.trainer_pt_utils import LengthGroupedSampler

from conf.schema import Config
from datamodules.batch import Step
from datamodules.datamodule import DialogueData
from lightning_modules.seq2seq import Seq2Seq
from retort.config.typed import typed_config
from retort.experiment import make_method
from retort.messages import quiet_libraries
from retort.pipeline.trainers import make_trainer
from speed.inputs import prepared
from speed.measuring import DEVICE, Figures, clock, peak_gb, typical

BATCH_SIZE = 8
SETTINGS = ["data.labels=false", f"data.batch_size={BATCH_SIZE}", "optim.label_smoothing=0"]


def schedule(costs: Sequence[float], count: int, with_largest: bool) -> list[int]:
    """Return the indices of an epoch's steps to run, given each step's cost in padded tokens.

    The cheapest step is a warm-up. The largest may follow, for peak memory. The last `count` steps are timed.
    """
    largest = [int(np.argmax(costs))] if with_largest else []
    return [int(np.argmin(costs)), *largest, *typical(costs, count)]


def speed_of(ends: list[float], sizes: list[int], count: int) -> Figures:
    """Return the speed of the last `count` steps, from each step's end time and number of examples."""
    examples, seconds = sum(sizes[-count:]), ends[-1] - ends[-count - 1]
    return {"examples": examples, "seconds": seconds, "examples_per_second": examples / seconds}


def fit_steps(config: Config, method: Seq2Seq, data: DialogueData, count: int, with_largest: bool) -> Figures:
    """Time steps from one epoch of Retort's sampler, in a Lightning Trainer."""
    ends = []

    class Clock(Callback):
        def on_train_batch_end(self, *_: Any, **__: Any) -> None:
            ends.append(clock())

    quiet_libraries()
    config.trainer.precision, config.trainer.enable_progress_bar = "32-true", False
    data.default_spec = method.to(DEVICE).batch_spec()
    trainer = make_trainer(config.trainer, "", [Clock()], max_epochs=1, limit_val_batches=0)
    loader = data.train_dataloader()
    epoch, lengths = (
        [step for step in loader if _size(step) == config.data.batch_size],
        loader.split.lengths(training=True),
    )
    costs = [
        sum(len(batch.rows) * lengths[batch.rows].max(axis=0).sum() for batch in step.batches)
        for step in epoch
    ]
    steps = [epoch[number] for number in schedule(costs, count, with_largest)]
    trainer.fit_loop.epoch_loop.max_steps = len(steps)
    trainer.fit(method, iter(steps))
    return speed_of(ends, list(map(_size, steps)), count)


def _size(step: Step) -> int:
    return sum(len(batch.rows) for batch in step.batches)


def retort_training(settings: list[str], count: int, with_largest: bool) -> Figures:
    values, data = prepared([*SETTINGS, *settings])
    figures = fit_steps(typed_config(values), make_method(values, data), data, count, with_largest)
    return figures | {"peak_gb": peak_gb(), "vocabulary": len(data.tokenizer)}


def stock_training(settings: list[str], count: int, with_largest: bool, grouped: bool) -> Figures:
    """Time `Seq2SeqTrainer` on batches that its samplers draw from the whole training split."""
    values, data = prepared([*SETTINGS, *settings])
    split, language_tag = data.encoded("train"), data.tokenizer.layout.language_tags["en"]
    lengths, generator = split.lengths(), torch.Generator().manual_seed(0)
    if grouped:
        order = list(LengthGroupedSampler(BATCH_SIZE, lengths=lengths[:, 0].tolist(), generator=generator))
    else:
        order = torch.randperm(len(lengths), generator=generator).tolist()
    epoch = np.reshape(order[: len(order) - len(order) % BATCH_SIZE], (-1, BATCH_SIZE))
    steps = epoch[schedule(lengths[epoch].max(axis=1).sum(axis=1), count, with_largest)]
    examples: Any = [
        {
            "input_ids": forward.source.tokens.tolist(),
            "labels": [*forward.target.tokens.tolist(), language_tag],
        }
        for forward in (split.batch(row[None]).forward for row in steps.flatten())
    ]
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(clock())

    pretrained = str(typed_config(values).model.pretrained)
    model = AutoModelForSeq2SeqLM.from_pretrained(pretrained)
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        arguments = Seq2SeqTrainingArguments(
            folder, num_train_epochs=1, train_sampling_strategy="sequential", save_strategy="no"
        )
        collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(pretrained), model)
        Seq2SeqTrainer(model, arguments, collator, examples, callbacks=[Clock()]).train()
    padding = lengths[epoch].max(axis=1).mean(axis=0) / lengths.mean(axis=0)
    return speed_of(ends, [BATCH_SIZE] * len(steps), count) | {
        "peak_gb": peak_gb(),
        "vocabulary": model.config.vocab_size,
        "padded_over_real": dict(zip(("source", "target"), padding.tolist(), strict=True)),
    }
