"""The CPU time that Retort and `Seq2SeqTrainer` need to train a model to the same validation perplexity.

Both train the same initial weights on the same token ids, with the same loss, batch size and shape of
learning-rate schedule. `Seq2SeqTrainer` is the baseline, called "stock" here. It uses AdamW and
length-grouped batches for one epoch. Retort uses Muon. Each runs on one thread, because idle threads
busy-wait, which would add to the CPU time.
"""

import math
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from conf.schema import Config
from datamodules.batch import Direction
from datamodules.datamodule import DialogueData
from lightning_modules.seq2seq import Seq2Seq
from retort.config.typed import typed_config
from retort.experiment import make_method
from retort.messages import quiet_libraries
from retort.pipeline.trainers import make_trainer
from speed.inputs import prepared
from speed.measuring import Figures, in_own_process

# The peak learning rates, chosen by validation perplexity. docs/performance.md lists the rates tried.
STOCK_RATE, RETORT_RATE = 9e-3, 1.5e-2
# The learning rate decays to zero at the last step, so a shorter training is a new run and not an early stop.
# Retort trains for these shares of the baseline's steps, in turn, until it reaches the baseline's perplexity.
STEP_SHARES = (0.6, 0.7, 0.85, 1.0)
_WARMUP_SHARE = 0.15
_IGNORED_LABEL = -100  # the label that the loss of `transformers` skips


def compare_time_to_quality(settings: Sequence[str], stock_steps: int) -> Figures:
    """Train the baseline, and then Retort until it is as good.

    `ratio` is the baseline's CPU time divided by Retort's, or None if Retort never reaches that perplexity.
    """
    baseline = in_own_process(trial, "stock", settings, STOCK_RATE, stock_steps)
    for share in STEP_SHARES:
        retort = in_own_process(trial, "retort", settings, RETORT_RATE, round(share * stock_steps))
        if retort["perplexity"] <= baseline["perplexity"]:
            ratio = baseline["cpu_seconds"] / retort["cpu_seconds"]
            return {"ratio": ratio, "ours": retort, "baseline": baseline}
    return {"ratio": None, "ours": retort, "baseline": baseline}


def trial(side: str, settings: Sequence[str], rate: float, steps: int) -> Figures:
    """Train a new model with `side`, which is "stock" or "retort". Return the CPU time and the perplexity."""
    torch.set_num_threads(1)
    quiet_libraries()
    schedule = [f"optim.lr={rate}", f"optim.warmup_steps={round(_WARMUP_SHARE * steps)}"]
    values, data = prepared(["optim=muon", *settings, *schedule, f"trainer.max_steps={steps}"])
    method = make_method(values, data)
    fit = {"stock": stock_fit, "retort": retort_fit}[side]
    seconds = fit(typed_config(values), method, data)
    perplexity = novel_validation_perplexity(method, data)
    return {"cpu_seconds": seconds, "perplexity": perplexity, "steps": steps, "rate": rate, "threads": 1}


def retort_fit(config: Config, method: Seq2Seq, data: DialogueData) -> float:
    """Train as the fit stage does, but without validation or checkpoints. Return the CPU seconds."""
    data.encoded("train")  # neither side's time includes tokenisation
    config.trainer.accelerator, config.trainer.enable_progress_bar = "cpu", False
    trainer = make_trainer(config.trainer, "", [], max_steps=config.trainer.max_steps, limit_val_batches=0)
    start = time.process_time()
    trainer.fit(method, data)
    return time.process_time() - start


def stock_fit(config: Config, method: Seq2Seq, data: DialogueData) -> float:
    """Train the method's `transformers` model in place with `Seq2SeqTrainer`. Return the CPU seconds."""
    split, optim = data.encoded("train"), config.optim
    model: Any = method.backbone.model
    examples: Any = [
        _stock_example(split.batch(np.array([row])).forward) for row in range(len(split.examples))
    ]
    model.config.use_cache = False  # training needs no key-value cache, and filling it would take time
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        arguments = Seq2SeqTrainingArguments(
            folder,
            use_cpu=True,
            seed=config.seed,
            train_sampling_strategy="group_by_length",
            per_device_train_batch_size=config.data.batch_size or 0,
            max_steps=config.trainer.max_steps or 0,
            warmup_steps=optim.warmup_steps or 0,
            learning_rate=optim.lr,
            adam_beta1=optim.betas[0],
            adam_beta2=optim.betas[1],
            weight_decay=optim.weight_decay,
            max_grad_norm=config.trainer.gradient_clip_val or 0,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Seq2SeqTrainer(model, arguments, partial(_padded, pad=data.tokenizer.layout.pad), examples)
        start = time.process_time()
        trainer.train()
        return time.process_time() - start


def _stock_example(forward: Direction) -> dict[str, Tensor]:
    """Convert a batch of one example for `Seq2SeqTrainer`. The decoder's prefix must be a single token."""
    source, target = forward.source.ids[0], forward.target.ids[0]
    return {
        "input_ids": source,
        "attention_mask": torch.ones_like(source),
        "decoder_input_ids": torch.cat([forward.prefix[0], target[:-1]]),
        "labels": target,
    }


def _padded(examples: list[dict[str, Tensor]], pad: int) -> dict[str, Tensor]:
    """Pad each field to its longest example, as `DataCollatorForSeq2Seq` does."""
    fillers = {"input_ids": pad, "attention_mask": 0, "decoder_input_ids": pad, "labels": _IGNORED_LABEL}
    return {
        name: pad_sequence([example[name] for example in examples], batch_first=True, padding_value=filler)
        for name, filler in fillers.items()
    }


@torch.no_grad()
def novel_validation_perplexity(method: Seq2Seq, data: DialogueData) -> float:
    """Return the perplexity of all validation examples that neither copy nor paraphrase training data."""
    batches = list(data.batches("valid", data.validation_samples(None)["novel"]))
    log_probability = sum(float(method.backbone.eval().score(batch).sum()) for batch in batches)
    return math.exp(-log_probability / sum(batch.forward.target.count for batch in batches))
