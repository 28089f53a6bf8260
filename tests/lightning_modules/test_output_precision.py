"""The output layer under mixed precision, for logits that lie far from zero as GPT-2's do."""

import numpy as np
import pytest
import torch

from lightning_modules.backbones.backbone import Backbone
from retort.experiment import build
from tests.lightning_modules.causal_setups import built
from tests.retort.ideas import GruBackbone
from tests.retort.real_runs import SMALL


def assert_autocast_changes_no_logit(backbone, batch):
    with torch.no_grad():
        with torch.autocast("cpu", torch.bfloat16):
            states = backbone.eval().target_states(batch.forward)
            mixed = backbone.logits(states)
        assert torch.equal(mixed, backbone.logits(states.float()))


def first_batch(data):
    return data.encoded("train").batch(np.arange(2))


@pytest.mark.parametrize("name", ["tiny", "hred", "nexus", "prophetchat"])
def test_each_methods_output_layer_computes_in_float32_outside_training(name):
    method, data = build(*SMALL, "data.limit=2", f"model={name}")
    backbones = [module for module in method.modules() if isinstance(module, Backbone)]
    assert backbones
    for backbone in backbones:
        assert_autocast_changes_no_logit(backbone, first_batch(data))


def test_a_users_output_layer_computes_in_float32_outside_training():
    _, data = build(*SMALL, "data.limit=2")
    assert_autocast_changes_no_logit(GruBackbone(data.tokenizer, 8), first_batch(data))


@pytest.mark.parametrize("lora", ["none", "default"])
def test_a_causal_output_layer_computes_in_float32_outside_training(causal_folder, lora):
    method, data = built(causal_folder, f"lora={lora}", "data.labels=true", "data.limit=2")
    assert_autocast_changes_no_logit(method.backbone, first_batch(data))
