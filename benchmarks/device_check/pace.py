"""Speed and memory at the papers' model sizes, with random weights and random text of realistic length."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MBartConfig,
    MT5Config,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    TrainerCallback,
)

from conf.schema import Config
from datamodules.batch import Padded
from datamodules.datamodule import DialogueData
from device_check.agreement import Parts, store_of
from lightning_modules.backbones.rebuilding import as_backbone, new_model
from lightning_modules.knn.generator import Retriever
from lightning_modules.model_spec import ModelSpec
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import DecodeSettings
from retort.config.typed import typed_config
from retort.experiment import make_method
from retort.pipeline.devices import precision_for
from retort.pipeline.loaded_model import computing_in
from retort.pipeline.trainers import make_trainer
from retrieval.search import ExactSearch
from speed.decoding import PAPER, DenseKnn
from speed.inputs import prepared
from speed.measuring import Figures, clock, timed

# For each preset: the name of the time to report, and the number of training steps to extrapolate it to.
# mBART has a fixed number of steps, and mT5 trains for five epochs of about 72,000 examples. HDLD uses early
# stopping, so its total is unknown.
_PRESETS = {
    "mbart_en-en": ("hours_to_train", 40_000),
    "mt5_en-en": ("hours_to_train", 5 * 72_000 / 8),
    "hdld_dailydialog": ("hours_per_epoch", 41_434 / 128),
    "hdld_opensubtitles": ("hours_per_million_examples", 1e6 / 720),
}
_WARM_UP_STEPS, _REPLY_TOKENS, _GENERATE_BATCH = 2, 16, 32


def _model_config(preset: str, quick: bool) -> Any:
    if preset.startswith("mt5"):
        sizes = (32, 64, 1, 2) if quick else (768, 2048, 12, 12)
        named: Any = dict(zip(("d_model", "d_ff", "num_layers", "num_heads"), sizes, strict=True))
        return MT5Config(**named, vocab_size=2100 if quick else 250_112, decoder_start_token_id=0)
    small: Any = {
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
    }
    return MBartConfig(**small if quick else {}, vocab_size=2100 if quick else 250_027, scale_embedding=True)


class Pace:
    def __init__(self, device: torch.device, scratch: Path, quick: bool) -> None:
        self.device, self.scratch, self.quick = device, scratch, quick
        self.steps = 2 if quick else 12

    def parts(self) -> Parts:
        return {f"training: {name}": partial(self.training, name) for name in _PRESETS} | {
            "decoding": self.decoding
        }

    @cached_property
    def _corpus(self) -> Path:
        random, folder = np.random.default_rng(0), self.scratch / "corpus"
        folder.mkdir()

        def utterance() -> str:
            words = random.zipf(1.2, 1 + int(random.gamma(2, 7))) % (2000 if self.quick else 40_000)
            return " ".join(f"w{word}" for word in words)

        for split, count in (
            ("train", 60 if self.quick else 4000),
            ("valid", 4),
            ("test", 8 if self.quick else 60),
        ):
            lines = (
                " __eou__ ".join(utterance() for _ in range(4 + random.poisson(4))) for _ in range(count)
            )
            (folder / f"{split}.txt").write_text("\n".join(lines))
        return folder

    @cached_property
    def _precision(self) -> str:
        return precision_for("auto", None, self.device)

    def _computing(self) -> AbstractContextManager[Any]:
        return computing_in(self._precision, self.device)

    def _build_preset(self, preset: str) -> tuple[Config, DialogueData, Seq2Seq]:
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        settings = [
            f"experiment={preset}",
            "data=custom",
            f"data.root={self._corpus}",
            "model.pretrained=null",
        ]
        settings += [
            "model.scratch_tokens=words",
            "model.vocabulary=16000",
            "trainer.enable_progress_bar=false",
        ]
        devices = f"[{self.device.index or 0}]" if self.device.type == "cuda" else "1"
        settings += [f"trainer.accelerator={self.device.type}", f"trainer.devices={devices}"]
        if self.quick:
            settings += ["model.width=32", "model.layers=1", "model.feed_forward=64", "data.batch_size=8"]
        values, data = prepared(settings)
        config = typed_config(values)
        if preset.startswith("hdld"):
            return config, data, make_method(values, data)
        with self.device:
            backbone = as_backbone(new_model(_model_config(preset, self.quick)), data.tokenizer)
        return config, data, ModelSpec(Seq2Seq, config.optim).build(backbone)

    def training(self, preset: str) -> Figures:
        config, data, method = self._build_preset(preset)
        ends, sizes, passes = [], [], []  # for each step: its end time, examples and micro-batches

        class Clock(Callback):
            def on_train_batch_end(
                self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
            ) -> None:
                ends.append(clock())
                sizes.append(sum(len(part.rows) for part in batch.batches))
                passes.append(len(batch.batches))

        limits: Any = {"max_steps": _WARM_UP_STEPS + self.steps, "limit_val_batches": 0}
        make_trainer(config.trainer, "", [Clock()], **limits).fit(method, data)
        seconds, (name, steps) = ends[-1] - ends[_WARM_UP_STEPS - 1], _PRESETS[preset]
        figures = {
            "timed_steps": self.steps,
            "examples_per_second": sum(sizes[_WARM_UP_STEPS:]) / seconds,
            "most_passes": max(passes),
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if self.device.type == "cuda" else None,
            **({} if self.quick else {name: steps * seconds / self.steps / 3600}),
        }
        if preset.startswith("mbart"):
            data.trainer = None
            hf_rate = self._hf_trainer_rate(method.backbone.model, data, round(np.mean(sizes)))
            figures |= {"seq2seq_trainer": hf_rate, "ratio": sum(sizes[_WARM_UP_STEPS:]) / seconds / hf_rate}
        return figures

    def _hf_trainer_rate(self, model: Any, data: DialogueData, size: int) -> float:
        """Return `Seq2SeqTrainer`'s examples per second, with Retort's batch size and precision."""
        split, ends = data.encoded("train"), []

        class Clock(TrainerCallback):
            def on_step_end(self, *_: Any, **__: Any) -> None:
                ends.append(clock())

        def collate(rows: list[int]) -> dict[str, Tensor]:
            forward = split.batch(np.array(rows)).forward
            labels = forward.target.ids.masked_fill(~forward.target.mask, -100)
            return {"input_ids": forward.source.ids, "attention_mask": forward.source.mask, "labels": labels}

        arguments = Seq2SeqTrainingArguments(
            str(self.scratch / "stock"),
            per_device_train_batch_size=size,
            max_steps=_WARM_UP_STEPS + self.steps,
            bf16=self._precision == "bf16-mixed",
            use_cpu=self.device.type == "cpu",
            save_strategy="no",
            disable_tqdm=True,
            remove_unused_columns=False,
        )
        arguments._n_gpu = min(1, arguments.n_gpu)  # otherwise the Trainer would use every GPU of the machine
        rows: Any = range(len(split.examples))
        Seq2SeqTrainer(model, arguments, collate, rows, callbacks=[Clock()]).train()
        return size * self.steps / (ends[-1] - ends[_WARM_UP_STEPS - 1])

    @torch.no_grad()
    def decoding(self) -> Figures:
        """Time greedy kNN decoding in Retort and in `generate`, with exact search in both.

        A model with random weights never stops early, so all replies have the same length.
        """
        _, data, method = self._build_preset("mbart_en-en")
        backbone: Any = method.to(self.device).eval().backbone
        data.default_spec, split = method.batch_spec(), data.encoded("test")
        store = store_of(
            torch.randn(1000 if self.quick else 50_000, backbone.width), self.scratch / "decoding"
        )
        search, decode = (
            ExactSearch(store),
            DecodeSettings(min_tokens=_REPLY_TOKENS, max_tokens=_REPLY_TOKENS),
        )
        keys: list[Tensor] = []

        def capture_keys(_: Any, inputs: tuple[Tensor]) -> None:
            keys[:] = inputs

        backbone.model.lm_head.register_forward_pre_hook(capture_keys)
        knn_processors = LogitsProcessorList([DenseKnn(lambda queries: search(queries, PAPER.k), keys)])
        generation_config = GenerationConfig(
            min_new_tokens=_REPLY_TOKENS, max_new_tokens=_REPLY_TOKENS, decoder_start_token_id=2
        )

        def with_retort(forward: Any) -> None:
            backbone.search(forward, decode, 1, Retriever(store, search, PAPER))

        def with_generate(forward: Any) -> None:
            source: Padded = forward.source
            backbone.model.generate(source.ids, generation_config, knn_processors, attention_mask=source.mask)

        def rate(reply: Callable[[Any], None], batches: list[np.ndarray]) -> float:
            def run(batches: Any) -> None:
                for rows in batches:
                    reply(move_data_to_device(split.batch(rows).forward, self.device))

            with self._computing():
                run(islice(batches, 1))
                return len(split.examples) / timed(partial(run, batches))[1]

        all_rows = np.arange(len(split.examples))
        retort_rate = rate(with_retort, list(data.contexts("test").batches))
        generate_rate = rate(with_generate, np.split(all_rows, all_rows[_GENERATE_BATCH::_GENERATE_BATCH]))
        return {
            "replies": len(all_rows),
            "replies_per_second": retort_rate,
            "generate": generate_rate,
            "ratio": retort_rate / generate_rate,
        }
