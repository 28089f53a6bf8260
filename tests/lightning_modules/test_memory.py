"""The size of a pass on a GPU, for models of the papers' shapes. Their tensors are fake, and hold nothing."""

import weakref
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import MBartConfig, MBartForConditionalGeneration

from datamodules.batch import Batch, Direction, Padded
from datamodules.batching import share_out
from lightning_modules.backbones.encoder_decoder import EncoderDecoder
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import OptimSettings
from lightning_modules.training import memory
from retort.experiment import build
from tests.small_models import quiet_trainer, small_setup

GIB, GPU = 2**30, torch.device("cuda")


def costs_given(gigabytes, method, monkeypatch):
    monkeypatch.setattr(memory, "least_memory", lambda _: gigabytes * 1e9)
    return memory.training_costs(GPU, method.backbone, method, method.memory_factor)


class Peak(TorchDispatchMode):
    """The most bytes that were in use at once, of those that were allocated under it."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.most = {}, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for storage in (own.untyped_storage() for own in tree_leaves(result) if torch.is_tensor(own)):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self.freed, id(storage))
        self.most = max(self.most, self.now)
        return result

    def freed(self, key):
        self.now -= self.sizes.pop(key)


@contextmanager
def as_on_a_gpu(monkeypatch):
    """A CPU would skip padding, and keep the attention weights that a GPU's kernel computes again."""
    monkeypatch.setattr(EncoderDecoder, "_can_skip_positions", lambda *_: False)
    with torch.autocast("cpu", cache_enabled=False):
        yield


def filled(rows, length):
    padded = Padded(torch.ones(rows, length, dtype=torch.long), torch.ones(rows, length, dtype=torch.bool))
    padded._count = rows * length
    return padded


@pytest.mark.parametrize(
    ("layers", "gigabytes"), [(1, 12), pytest.param(12, 24, id="the preset", marks=pytest.mark.release)]
)
def test_mbarts_steps_fit_the_gpu_under_ddp(monkeypatch, layers, gigabytes):
    tokenizer = small_setup()[0].tokenizer
    with FakeTensorMode(allow_non_fake_inputs=True), Peak() as peak:
        config = MBartConfig(
            vocab_size=250_027,
            encoder_layers=layers,
            decoder_layers=layers,
            scale_embedding=True,
            dropout=0.3,
        )
        backbone = EncoderDecoder(MBartForConditionalGeneration(config), tokenizer)
        method = Seq2Seq(backbone, OptimSettings(label_smoothing=0.2)).train()
        costs = costs_given(gigabytes, method, monkeypatch)
        moments = [torch.zeros_like(weight) for weight in method.parameters() for _ in range(2)]
        for weight in method.parameters():
            weight.grad = torch.zeros_like(weight)  # the views of DDP's buckets
        for rows, source, target in [(4, 512, 200), (128, 16, 16), (64, 128, 20)]:
            lengths, peak.most = np.tile([source, target], (rows, 1)), 0
            size = max(map(len, share_out(np.arange(rows), lengths, 0, 1, costs.most_tokens, costs)))
            forward = Direction(filled(size, source), None, filled(size, 1).ids, filled(size, target), 1.0)
            with as_on_a_gpu(monkeypatch):
                loss = method.loss_terms(Batch(np.arange(size), "en", forward))["main"]
            loss.backward()
            assert 2 * sum(moment.nbytes for moment in moments) < peak.most, (source, target)
            assert peak.most <= gigabytes * GIB * 5 / 6, (source, target)


@pytest.mark.release
def test_a_step_of_hdld_on_subtitles_takes_few_passes_given_80_gb(corpora, monkeypatch):
    root = f"data.root={corpora / 'opensubtitles'}"
    method, data = build("experiment=hdld_opensubtitles", root, "data.max_windows=6000")
    data.default_spec = replace(data.default_spec, costs=costs_given(80, method, monkeypatch))
    steps = list(data.train_dataloader())
    assert max(len(step.batches) for step in steps) <= 4
    largest = max(
        (own for step in steps for own in step.batches), key=lambda own: own.dialogue.source.ids.numel()
    )
    with FakeTensorMode(allow_non_fake_inputs=True), Peak() as peak:
        with as_on_a_gpu(monkeypatch):
            loss = sum(method.loss_terms(largest).values())
        torch.autograd.grad(loss, list(method.parameters()))
    assert 1e9 < peak.most < 0.85 * 80e9 - 3 * sum(own.nbytes for own in method.parameters())


def test_a_pass_grows_with_the_memory_and_counts_the_logits(monkeypatch):
    method = Seq2Seq(small_setup()[0], OptimSettings())
    small, large = (costs_given(size, method, monkeypatch) for size in (1, 2))
    assert large.most_tokens == pytest.approx(2 * small.most_tokens, rel=0.01)
    assert small.tokens(100) == 100
    wide, narrow = small.weighed(np.array([[10, 30], [30, 10]]))
    assert wide > 3 * narrow / 1.1 >= 30


def test_after_fit_no_room_is_kept_for_gradients_or_the_optimiser(monkeypatch):
    backbone, _ = small_setup(limit=2)
    method = Seq2Seq(backbone, OptimSettings())
    with torch.device("meta"):
        method.ballast = torch.nn.Linear(40_000, 40_000)  # as many weights as a 1.5B model has
    monkeypatch.setattr(memory, "least_memory", lambda _: 24e9)
    budgets = {}
    for job in TrainerFn.FITTING, TrainerFn.TESTING:
        method.trainer = quiet_trainer()
        method.trainer.state.fn = job
        budgets[job] = method.batch_spec().costs.most_tokens
    assert budgets["fit"] == 512
    # Two thirds of what float32 weights and their bfloat16 copies leave.
    assert budgets["test"] * backbone.token_bytes().source == pytest.approx((20.4e9 - 9.6e9) / 1.5, rel=0.01)
