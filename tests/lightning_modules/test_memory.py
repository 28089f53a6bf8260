"""The size of a pass on a GPU, for models of the papers' shapes. Their tensors are fake, and hold nothing."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch._subclasses import FakeTensorMode

from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import OptimSettings
from lightning_modules.training import memory
from retort.experiment import build
from tests.lightning_modules.simulated_passes import GPU, Peak, SimulatedTraining, as_on_a_gpu, mbart, qwen
from tests.small_models import quiet_trainer, small_setup

GIB = 2**30


def costs_given(gigabytes, method, monkeypatch):
    monkeypatch.setattr(memory, "least_memory", lambda _: gigabytes * 1e9)
    return memory.training_costs(GPU, method.backbone, method, method.memory_factor)


@pytest.mark.parametrize(
    ("layers", "gigabytes"), [(1, 12), pytest.param(12, 24, id="the preset", marks=pytest.mark.release)]
)
def test_mbarts_steps_fit_the_gpu_under_ddp(layers, gigabytes):
    with SimulatedTraining(partial(mbart, layers), gigabytes) as training:
        for rows, source, target in [(4, 512, 200), (128, 16, 16), (64, 128, 20)]:
            peak = training.peak_bytes(min(rows, training.most_rows(source, target)), source, target)
            assert 4 * training.weight_bytes < peak <= gigabytes * GIB * 5 / 6, (source, target)


@pytest.mark.parametrize(
    ("model", "gigabytes"),
    [
        pytest.param(partial(qwen, 1), 6, id="one layer"),
        pytest.param(mbart, 24, id="mBART", marks=pytest.mark.release),
        pytest.param(qwen, 24, id="Qwen2.5-0.5B", marks=pytest.mark.release),
    ],
)
def test_the_chunked_loss_fits_twice_the_target_tokens(model, gigabytes):
    with SimulatedTraining(model, gigabytes) as training:
        rows = training.most_rows(16, 64)
        assert rows >= 2 * training.most_rows(16, 64, chunked=False)
        peak = training.peak_bytes(rows, 16, 64)
        assert peak <= gigabytes * GIB * 5 / 6 < training.peak_bytes(rows, 16, 64, chunked=False)


@pytest.mark.release
def test_mbarts_pass_fits_when_both_its_sources_and_its_targets_fill_their_budgets():
    with SimulatedTraining(mbart, 24) as training:
        rows = training.most_rows(107, 64)
        assert rows == training.most_rows(16, 64) == training.most_rows(107, 16)
        assert training.peak_bytes(rows, 107, 64) <= 20 * GIB


def test_only_a_method_that_is_known_to_use_the_chunked_loss_gets_more_tokens(monkeypatch):
    class Overriding(Seq2Seq):
        def loss_terms(self, batch):
            return super().loss_terms(batch)

    class Declaring(Overriding):
        uses_chunked_loss = True

    monkeypatch.setattr(memory, "least_memory", lambda _: 1e9)
    backbone, _ = small_setup(limit=2)
    plain, overriding, declaring = (
        kind(backbone, OptimSettings()).batch_spec().costs for kind in (Seq2Seq, Overriding, Declaring)
    )
    assert plain == declaring and plain.target_weight < overriding.target_weight / 2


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
        with as_on_a_gpu():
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
