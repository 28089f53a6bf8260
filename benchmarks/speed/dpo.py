"""DPO on distilgpt2, in float32, against TRL's `DPOTrainer`.

Each DailyDialog training example is a pair: its response is chosen, and a random response is rejected.
Both sides get the same token ids and loss, and the same number of pairs per step. Each side groups the epoch
by length in its own way, and is timed on batches whose cost is typical of that epoch.
"""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from lightning.pytorch import Callback
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from transformers.trainer_pt_utils import LengthGroupedSampler

from datamodules.audit.audited import AuditedCorpus
from datamodules.batch import Batch
from datamodules.datamodule import DialogueData
from datamodules.dialogue import SPLITS, Dialogue
from datamodules.examples import cut_splits
from retort.config.composition import compose_config
from retort.config.overrides import parse_overrides
from retort.config.targets import read_corpus
from retort.config.typed import typed_config
from retort.config.values import Values
from retort.experiment import make_data, make_method
from retort.messages import quiet_libraries
from retort.pipeline.trainers import make_trainer
from retort_core.errors import UserError
from speed.causal import MODEL
from speed.inputs import corpus_root
from speed.measuring import DEVICE, Figures, clock, peak_gb, timed, typical

PAIRS_PER_STEP = 8
SETTINGS = [
    *("data=dailydialog", *corpus_root("dailydialog"), "data.turns=all", "data.labels=false"),
    *("data.limit=2000", f"data.batch_size={PAIRS_PER_STEP}", "data.source_tokens=768"),
    *("model=dpo", f"model.pretrained={MODEL}"),
]
# The fastest settings of TRL that were found for a CPU. The model also gets the fused GELU that Retort uses.
TRL_SETTINGS = {
    "precompute_ref_log_probs": True,
    "activation_checkpointing": False,
    "bf16": False,
    "pad_to_multiple_of": None,
}
TRL_PAIRS_PER_PASS = 2  # faster than 1 or 8. Without the prompts' logits, one pass per step is faster.
TokenPair = dict[str, list[int]]  # `prompt_ids`, `chosen_ids` and `rejected_ids`


def require_trl() -> None:
    if find_spec("trl") is None:
        raise UserError(
            "The dpo benchmarks need TRL, which Retort does not install. Run: pip install trl==1.21.0"
        )


def _paired_data(settings: Sequence[str]) -> tuple[Values, DialogueData]:
    values = compose_config(parse_overrides(list(settings)))
    data = make_data(values)
    dialogues = read_corpus(values).splits["train"][: data.settings.limit]
    train = cut_splits({"train": dialogues}, data.settings)["train"]
    pairs = [
        Dialogue(
            {"en": (*train.past(row), train.response(row))},
            response_turns=(len(train.past(row)),),
            rejected=train.response(other),
        )
        for row, other in enumerate(np.random.default_rng(0).permutation(len(train)))
    ]
    corpus = AuditedCorpus(
        {"train": pairs, "valid": pairs[:1], "test": pairs[:1]}, {name: [] for name in SPLITS}, []
    )
    data.use(corpus, data.tokenizer_for(corpus))
    return values, data


def token_pairs(settings: Sequence[str]) -> list[TokenPair]:
    """Return the token ids that Retort trains on."""
    pairs = []
    for batch in _paired_data(settings)[1].pairs("train"):
        assert batch.rejected is not None
        forward = batch.forward
        parts = forward.source.rows(), forward.prefix.tolist(), forward.target.rows()
        for source, prefix, chosen, rejected in zip(*parts, batch.rejected.target.rows(), strict=True):
            pairs.append({"prompt_ids": source + prefix, "chosen_ids": chosen, "rejected_ids": rejected})
    return [pairs[index] for index in np.random.default_rng(0).permutation(len(pairs))]


def _cost(batch: Batch) -> int:
    """Count the positions read and the tokens predicted. In distilgpt2, the two cost about the same."""
    assert batch.rejected is not None
    return len(batch.rows) * batch.pair_width + batch.forward.target.count + batch.rejected.target.count


def _figures(pairs: int, reference_seconds: float, training_seconds: float) -> Figures:
    """Describe one side. The seconds are estimates for a whole epoch of `pairs`."""
    return {
        "pairs_per_second": pairs / (reference_seconds + training_seconds),
        "pairs": pairs,
        "reference_share": reference_seconds / (reference_seconds + training_seconds),
        "peak_gb": peak_gb(),
    }


def retort_dpo(settings: Sequence[str], count: int) -> Figures:
    values, data = _paired_data(settings)
    method: Any = make_method(values, data).to(DEVICE)
    data.default_spec = method.batch_spec()
    epoch, loader = list(data.train_dataloader()), data.pairs("train")
    costs = [sum(map(_cost, step.batches)) for step in epoch]
    steps = [
        epoch[number] for number in (int(np.argmin(costs)), *typical(costs, count))
    ]  # the first is a warm-up
    del epoch

    # The reference pass forms its own batches. Time a sample of those, after scoring the pairs of `steps`.
    trained_on = replace(loader, batches=[batch.rows for step in steps for batch in step.batches])
    table = method.reference_table(trained_on, is_training_split=True)
    method.reference = {"log_probabilities": {loader.name: table}}
    sample = [loader.batches[number] for number in typical(list(map(_cost, loader)), 2)]
    _, seconds = timed(
        lambda: method.reference_table(replace(loader, batches=sample), is_training_split=True)
    )
    reference_seconds = seconds / len(sample) * len(loader)
    ends = []

    class Clock(Callback):
        def on_train_batch_end(self, *_: Any, **__: Any) -> None:
            ends.append(clock())

    quiet_libraries()
    trainer = replace(typed_config(values).trainer, precision="32-true", enable_progress_bar=False)
    make_trainer(trainer, "", [Clock()], max_steps=len(steps), limit_val_batches=0).fit(
        method.train(), iter(steps)
    )
    training_seconds = (ends[-1] - ends[0]) / count * len(costs)
    return _figures(len(data.pair_rows("train")), reference_seconds, training_seconds)


def trl_dpo(settings: Sequence[str], pairs: list[TokenPair], count: int, reply_logits_only: bool) -> Figures:
    """Time TRL. On a CPU it computes logits for the prompts too, but on a GPU only for the replies.

    `reply_logits_only` patches TRL to skip the prompts' logits on any device. No setting of TRL does that.
    """
    values = compose_config(parse_overrides(list(settings)))
    trl, datasets = import_module("trl"), import_module("datasets")
    if reply_logits_only:
        patch("trl.trainer.utils._use_triton", return_value=True).start()
    model_settings, size = values["model"], values["data"]["batch_size"]
    prompts, chosen, rejected = (np.array([len(pair[part]) for pair in pairs]) for part in pairs[0])
    lengths = prompts + np.maximum(chosen, rejected)
    order = list(
        LengthGroupedSampler(size, lengths=lengths.tolist(), generator=torch.Generator().manual_seed(0))
    )
    epoch = np.reshape(order[: len(order) - len(order) % size], (-1, size))
    costs = 2 * size * lengths[epoch].max(axis=1) + (chosen + rejected)[epoch].sum(axis=1)
    rows = epoch[[costs.argmin(), *typical(costs, count)]].flatten()  # the first step is a warm-up
    ends, reference_times = [], []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(clock())

    class TimedTrainer(trl.DPOTrainer):  # type: ignore[name-defined]
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset  # it is already tokenised

        def compute_ref_log_probs(self, *arguments: Any) -> Any:
            result, seconds = timed(lambda: trl.DPOTrainer.compute_ref_log_probs(self, *arguments))
            reference_times.append(seconds)
            return result

    name = model_settings["pretrained"]
    passes = 1 if reply_logits_only else size // TRL_PAIRS_PER_PASS
    with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        arguments = {
            "per_device_train_batch_size": size // passes,
            "gradient_accumulation_steps": passes,
            "learning_rate": values["optim"]["lr"],
            "beta": model_settings["beta"],
            "loss_type": ["sigmoid", "sft"],
            "loss_weights": [1, model_settings["nll_weight"]],
            "use_cpu": DEVICE.type == "cpu",
        }
        config = trl.DPOConfig(
            folder,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            save_strategy="no",
            **arguments | TRL_SETTINGS,
        )
        trainer = TimedTrainer(
            AutoModelForCausalLM.from_pretrained(name, activation_function="gelu_pytorch_tanh"),
            args=config,
            train_dataset=datasets.Dataset.from_list([pairs[row] for row in rows]),
            processing_class=AutoTokenizer.from_pretrained(name),
            callbacks=[Clock()],
        )
        trainer.train()
    reference_seconds, training_seconds = (
        seconds / count * len(epoch) for seconds in (sum(reference_times[passes:]), ends[-1] - ends[0])
    )
    return _figures(epoch.size, reference_seconds, training_seconds) | {"trl": trl.__version__}
