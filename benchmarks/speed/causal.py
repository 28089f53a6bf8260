"""distilgpt2 on DailyDialog, in float32: training against `Trainer`, and decoding against `generate`."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_pt_utils import LengthGroupedSampler

from datamodules.batch import Batch, Direction
from retort.config.typed import typed_config
from retort.experiment import make_method
from retort.messages import quiet_libraries
from retort.pipeline.trainers import make_trainer
from retort_core.onednn import keep_packed_weights
from speed.decoding import STOCK_BATCH_SIZE, described, timed_replies
from speed.inputs import corpus_root, prepared
from speed.measuring import DEVICE, Figures, clock, timed, typical

MODEL, BATCH_SIZE, CANDIDATES = "distilbert/distilgpt2", 8, 16
# Retort and `Trainer` both train without dropout, and no context is truncated.
SETTINGS = [
    "data=dailydialog",
    *corpus_root("dailydialog"),
    "data.turns=all",
    "model=gpt",
    f"model.pretrained={MODEL}",
    "data.source_tokens=896",
    "decode.max_tokens=64",
]


def retort_training(count: int) -> Figures:
    values, data = prepared(SETTINGS)
    method, settings, ends = make_method(values, data), typed_config(values).trainer, []

    class Clock(Callback):
        def on_train_batch_end(self, *_: Any, **__: Any) -> None:
            ends.append(clock())

    quiet_libraries()
    settings.precision, settings.enable_progress_bar = "32-true", False
    data.default_spec = method.to(DEVICE).batch_spec()
    epoch = list(data.train_dataloader())
    costs = [
        sum(batch.forward.packed.ids.numel() for batch in step.batches if batch.forward.packed)
        for step in epoch
    ]
    chosen = [0, *typical(costs, count)]
    make_trainer(settings, "", [Clock()], max_steps=len(chosen), limit_val_batches=0).fit(
        method, iter([epoch[n] for n in chosen])
    )
    return _epoch_rate(ends, len(epoch), len(data.examples["train"])) | {"vocabulary": len(data.tokenizer)}


def _epoch_rate(ends: list[float], steps: int, responses: int) -> Figures:
    """Estimate the training speed over an epoch of `steps` steps.

    `ends` holds the end times of a warm-up step and of a representative sample of steps.
    """
    seconds = ends[-1] - ends[0]
    return {
        "steps": len(ends) - 1,
        "seconds": seconds,
        "responses_per_second": responses / (steps * seconds / (len(ends) - 1)),
    }


def stock_training(count: int, whole: bool) -> Figures:
    """Time `Trainer` with length-grouped batches.

    Each sequence is one response with its context, or an entire dialogue if `whole` is set.
    """
    _, data = prepared(SETTINGS)
    split = data.encoded("train")
    all_rows = np.arange(len(split.examples))
    sequences = split.sequences(all_rows)
    lengths = sequences.lengths[:, 0] if whole else split.lengths().sum(axis=1)
    order = list(
        LengthGroupedSampler(BATCH_SIZE, lengths=lengths.tolist(), generator=torch.Generator().manual_seed(0))
    )
    epoch = np.reshape(order[: len(order) - len(order) % BATCH_SIZE], (-1, BATCH_SIZE))
    costs = lengths[epoch].max(axis=1)
    examples: Any = []
    for chosen in epoch[[int(costs.argmin()), *typical(costs, count)]].flatten():
        forward = split.batch(sequences.rows(chosen[None]) if whole else chosen[None]).forward
        assert forward.packed is not None
        ids = torch.cat([forward.packed.ids[0], forward.target.tokens[-1:]])
        labels = torch.full_like(ids, -100).index_put([forward.packed.places + 1], forward.target.tokens)
        examples.append({"input_ids": ids.tolist(), "labels": labels.tolist()})
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(clock())

    model = AutoModelForCausalLM.from_pretrained(MODEL, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>"))
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        arguments = TrainingArguments(
            folder, num_train_epochs=1, train_sampling_strategy="sequential", save_strategy="no"
        )
        Trainer(model, arguments, collator, examples, callbacks=[Clock()]).train()
    return _epoch_rate(ends, len(epoch), len(all_rows)) | {"vocabulary": model.config.vocab_size}


def _padded_on_the_left(direction: Direction) -> tuple[Tensor, Tensor]:
    source, prefix = direction.source, direction.prefix
    order = source.mask.argsort(dim=1, stable=True)
    ids, mask = (
        torch.cat([padded.gather(1, order), last], dim=1)
        for padded, last in ((source.ids, prefix), (source.mask, prefix >= 0))
    )
    return ids, mask


def compare_decoding(examples: int, settings: Sequence[str] = SETTINGS) -> Figures:
    """Time the pretrained model's greedy replies to the first test examples.

    `generate` gets the examples sorted by length.
    """
    values, data = prepared([*settings, "trainer.max_steps=0"])
    backbone: Any = make_method(values, data).backbone.to(DEVICE).eval()
    stock = AutoModelForCausalLM.from_pretrained(str(typed_config(values).model.pretrained)).to(DEVICE)
    decode, split, eos = typed_config(values).decode, data.encoded("test"), backbone.layout.eos
    rows = np.arange(min(examples, len(split.examples)))
    keep_packed_weights(backbone)  # cache oneDNN's packed weights, as a run does after training

    def with_retort(batch: Batch) -> list[list[int]]:
        return [best.ids for (best,) in backbone.candidates(batch, decode, 1)]

    def with_generate(batch: Batch) -> list[list[int]]:
        ids, mask = _padded_on_the_left(batch.forward)
        limits = {"max_new_tokens": decode.max_tokens, "eos_token_id": eos, "pad_token_id": eos}
        generated = stock.generate(ids, attention_mask=mask.long(), do_sample=False, **limits)
        return [row[: [*row, eos].index(eos)] for row in generated[:, ids.shape[1] :].tolist()]

    for side in (with_retort, with_generate):  # a warm-up
        timed_replies([split.batch(rows[:2])], side)
    by_length = rows[np.argsort(-split.lengths()[rows, 0], kind="stable")]
    parts = np.split(by_length, range(STOCK_BATCH_SIZE, len(rows), STOCK_BATCH_SIZE))
    expected, generate_seconds = timed_replies(map(split.batch, parts), with_generate)
    replies, seconds = timed_replies(data.contexts("test", rows), with_retort)
    return {
        "ratio": generate_seconds / seconds,
        "ours": described(replies, seconds, expected),
        "baseline": described(expected, generate_seconds),
    }


@torch.no_grad()
def compare_candidates(batches: int) -> Figures:
    """Time the sampling of candidates from the pretrained model.

    Retort and `generate` get the same batches, each with 8 test contexts of similar length.
    """
    values, data = prepared([*SETTINGS, "trainer.max_steps=0"])
    backbone: Any = make_method(values, data).backbone.to(DEVICE).eval()
    keep_packed_weights(backbone)
    stock = AutoModelForCausalLM.from_pretrained(MODEL).to(DEVICE)
    decode, split, eos = (
        replace(typed_config(values).decode, top_k=20),
        data.encoded("test"),
        backbone.layout.eos,
    )
    lengths = split.lengths()[:, 0]
    groups = np.argsort(lengths, kind="stable")[: len(lengths) // BATCH_SIZE * BATCH_SIZE].reshape(
        -1, BATCH_SIZE
    )
    sides = {name: {"seconds": 0.0, "tokens": 0} for name in ("ours", "baseline")}
    torch.manual_seed(0)
    for rows in groups[typical(lengths[groups].max(axis=1), batches)]:
        batch = move_data_to_device(split.batch(rows), DEVICE)
        ids, mask = _padded_on_the_left(batch.forward)
        sampling = {
            "do_sample": True,
            "top_k": 20,
            "max_new_tokens": decode.max_tokens,
            "eos_token_id": eos,
            "pad_token_id": eos,
        }
        candidates, retort_seconds = timed(partial(backbone.candidates, batch, decode, CANDIDATES))
        generated, generate_seconds = timed(
            partial(
                stock.generate, ids, attention_mask=mask.long(), num_return_sequences=CANDIDATES, **sampling
            )
        )
        sides["ours"]["seconds"] += retort_seconds
        sides["ours"]["tokens"] += sum(len(reply.ids) for replies in candidates for reply in replies)
        sides["baseline"]["seconds"] += generate_seconds
        sides["baseline"]["tokens"] += int((generated[:, ids.shape[1] :] != eos).sum())
    return {
        "ratio": sides["baseline"]["seconds"] / sides["ours"]["seconds"],
        "contexts": batches * BATCH_SIZE,
        **sides,
    }
