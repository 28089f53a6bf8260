import copy
import math

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.demos.boring_classes import BoringModel
from transformers import get_inverse_sqrt_schedule, get_linear_schedule_with_warmup

from datamodules.settings import DataSettings
from lightning_modules.model_spec import ModelSpec
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import OptimSettings
from lightning_modules.training.optimiser import Schedule, lr_factor
from retort.config.composition import compose_config
from retort.config.overrides import parse_overrides
from retort.config.typed import typed_config
from tests.small_models import data_module, quiet_trainer, small_setup, train


class KeepGradients(Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.gradients = [parameter.grad.clone() for parameter in pl_module.parameters()]


def transformers_loss(model, direction, smoothing):
    inputs = torch.cat([direction.prefix, direction.target.ids[:, :-1]], dim=1)
    logits = model(direction.source.ids, direction.source.mask, decoder_input_ids=inputs).logits
    gold = direction.target.ids.masked_fill(~direction.target.mask, -100)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), gold.flatten(), label_smoothing=smoothing)


@pytest.mark.parametrize("device_tokens", [10_000, 60])
def test_a_step_has_the_gradient_of_the_mean_over_its_tokens_however_it_is_accumulated(device_tokens):
    backbone, data = small_setup(
        batch_size=64, batch_tokens=None, device_tokens=device_tokens, label_dropout=0
    )
    reference, kept = copy.deepcopy(backbone.model), KeepGradients()
    assert (len(next(iter(data.train_dataloader())).batches) > 5) == (device_tokens == 60)
    train(Seq2Seq(backbone, OptimSettings(label_smoothing=0.2)), data, steps=1, callbacks=[kept])
    everything = data.encoded("train").batch(np.arange(len(data.examples["train"])))
    transformers_loss(reference, everything.forward, 0.2).backward()
    torch.testing.assert_close(kept.gradients, [parameter.grad for parameter in reference.parameters()])


@pytest.mark.parametrize(("of_trainer", "expected"), [(None, 0.01), (0.02, 0.02)])
def test_gradients_are_clipped_to_the_norm(of_trainer, expected):
    class Watched(Seq2Seq):
        def configure_gradient_clipping(self, *arguments, **named):
            super().configure_gradient_clipping(*arguments, **named)
            self.norm = torch.cat([parameter.grad.flatten() for parameter in self.parameters()]).norm()

    backbone, data = small_setup()
    method = ModelSpec(Watched, OptimSettings(), gradient_clip_val=0.01).build(backbone)
    train(method, data, steps=1, gradient_clip_val=of_trainer)
    assert float(method.norm) == pytest.approx(expected, rel=1e-3)


def test_schedules_follow_those_of_transformers():
    optimiser = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
    linear = get_linear_schedule_with_warmup(optimiser, 10, 50).lr_lambdas[0]
    inverse = get_inverse_sqrt_schedule(optimiser, 10).lr_lambdas[0]
    for step in range(50):
        # Ours starts one step into the warm-up, so that the first step is not wasted at rate zero.
        assert lr_factor(step, OptimSettings(warmup_steps=10), 50) == pytest.approx(
            linear(step + (step < 10))
        )
        ours = lr_factor(step, OptimSettings(warmup_steps=10, schedule="inverse_sqrt"), 50)
        assert ours == pytest.approx(inverse(step + 1))


@pytest.mark.parametrize(
    ("settings", "warmup"), [([], 2), (["optim=finetune"], 2), (["optim.warmup_steps=5"], 5)]
)
def test_a_default_warm_up_takes_a_tenth_of_a_short_fit(settings, warmup):
    optim, rates = typed_config(compose_config(parse_overrides(settings))).optim, []

    class Line(BoringModel):
        def on_train_batch_start(self, *_):
            rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    quiet_trainer(max_steps=20, limit_val_batches=0, callbacks=[Schedule(optim)]).fit(Line())
    assert rates[:warmup] == pytest.approx(np.linspace(0.01 / warmup, 0.01, warmup))
    assert lr_factor(0, optim, 50_000) == lr_factor(0, optim, math.inf) >= 1 / 200


def test_mixed_precision_computes_in_bfloat16_and_keeps_float32_weights():
    backbone, data = small_setup(limit=2)
    before, seen = copy.deepcopy(backbone), set()
    backbone.decoder.layers[0].fc1.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    data = data_module(data.corpus, data.tokenizer, DataSettings(device_tokens=100))
    train(Seq2Seq(backbone, OptimSettings()), data, steps=2, precision="bf16-mixed")
    assert seen == {torch.bfloat16}
    weight = backbone.decoder.layers[0].fc1.weight
    assert weight.dtype == torch.float32 and not torch.equal(weight, before.decoder.layers[0].fc1.weight)
