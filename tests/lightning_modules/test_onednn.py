from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

from lightning_modules.settings import DecodeSettings
from retort_core import onednn
from tests.small_models import FAMILIES

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
CPU = torch.device("cpu")


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.overloadpacket.__name__] += 1
        return operator(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(onednn, "onednn_rows", lambda: 300)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_onednn_changes_no_reply_or_probability(family_setup, monkeypatch, family, beams):
    backbone, data = family_setup(family)
    forward, settings = (
        data.encoded("valid").batch(np.arange(4)).forward,
        DecodeSettings(beams=beams, max_tokens=4),
    )
    with Calls() as narrow:
        expected = backbone.search(forward, settings)
    monkeypatch.setattr(onednn, "_LEAST_WIDTH", 1)
    with Calls() as wide:
        found = backbone.search(forward, settings)
    assert narrow.counts["_linear_pointwise"] == 0 < wide.counts["_linear_pointwise"]
    for (ours,), (theirs,) in zip(found, expected, strict=True):
        assert ours.ids == theirs.ids
        assert ours.log_probability == pytest.approx(theirs.log_probability, abs=1e-3)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("rows", [(), (0,), (3,), (2, 3), (2, 3, 2)])
@torch.no_grad()
def test_a_layer_takes_every_shape_even_in_a_search_within_a_search(rows, bias):
    torch.manual_seed(0)
    layer, states = nn.Linear(512, 600, bias), torch.randn(*rows, 1024)[..., ::2]
    expected = layer(states)
    with onednn.fastest_linears(layer, CPU), onednn.fastest_linears(layer, CPU):
        torch.testing.assert_close(layer(states), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_autocast_and_torchs_own_switch_are_obeyed(monkeypatch):
    layer, states = nn.Linear(512, 512), torch.ones(2, 512)

    def calls(states=states):
        with Calls() as seen, onednn.fastest_linears(layer, CPU):
            layer(states)
        return seen.counts["_linear_pointwise"]

    assert calls() == 1 and calls(states=torch.ones(301, 512)) == 0
    with torch.autocast("cpu", torch.bfloat16):
        assert calls() == 0
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert calls() == 0


@torch.no_grad()
def test_packed_weights_give_the_same_results_and_are_kept_only_on_request():
    torch.manual_seed(0)
    layers, states = nn.Sequential(nn.Linear(512, 600), Conv1D(520, 600)), torch.randn(300, 512)
    expected = layers(states)
    for is_kept in (False, True):
        if is_kept:
            onednn.keep_packed_weights(layers)
        with Calls() as calls, onednn.fastest_linears(layers, CPU):
            for rows in (1, 4, 300, 1, 4):
                torch.testing.assert_close(layers(states[:rows]), expected[:rows], atol=1e-4, rtol=0)
        assert (calls.counts["_linear_pointwise"], calls.counts["_reorder_linear_weight"]) == (
            10,
            2 * is_kept,
        )
