"""Merging adapters, and decoding with them."""

import copy
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_modules.saving import generator_checkpoint, load_backbone, needs_method
from lightning_modules.settings import DecodeSettings
from lightning_modules.training.checkpoint_files import write_checkpoint
from retort_core.errors import UserError
from tests.lightning_modules.causal_setups import built, other_model
from tests.pretend_device import DEVICE, OnDevice, pretend_device

EXPERTS = {"num_local_experts": 4, "tie_word_embeddings": True}


def adapted(folder, *settings):
    """As if trained: a new adapter changes nothing."""
    method, data = built(folder, "lora=default", "lora.rank=2", "data.limit=1", *settings)
    for weight in method.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.1)
    return method, data, data.encoded("train").batch(np.arange(3))


@pytest.fixture(scope="module")
def experts(causal_folders, tmp_path_factory):
    folder = other_model("mixtral", causal_folders, tmp_path_factory.mktemp("mixtral"), **EXPERTS)
    return adapted(folder, "data.labels=true")


@torch.no_grad()
def test_a_mixture_of_experts_is_saved_merged_and_trains_on_unchanged(experts, tmp_path):
    method, data, batch = experts
    assert any("experts" in name for name, own in method.named_parameters() if own.requires_grad)
    expected, decode = method.backbone.score(batch), DecodeSettings(max_tokens=3)
    checkpoint = generator_checkpoint(method, batch, 0)
    assert not needs_method(checkpoint)
    write_checkpoint(tmp_path / "best.ckpt", checkpoint)
    plain = load_backbone(tmp_path / "best.ckpt", data.tokenizer)
    torch.testing.assert_close(plain.score(batch), expected, rtol=1e-5, atol=0)
    assert plain.model.lm_head.weight is plain.token_embeddings()
    theirs, ours = (own.candidates(batch, decode, 1)[0][0] for own in (plain, method.backbone))
    assert ours.ids == theirs.ids and ours.log_probability == pytest.approx(theirs.log_probability)
    assert torch.equal(method.backbone.score(batch), expected)


class Results(TorchDispatchMode):
    """Shows `note` each tensor that an operator makes."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.is_tensor(result) and not func.is_view and not func._schema.is_mutable:
            self.note(result)
        return result


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_decoding_casts_and_merges_no_weight_for_each_token(causal_folders, experts, kind):
    """Experts are not cast by autocast, so they decode in float32."""
    method, _, batch = experts if kind == "mixtral" else adapted(causal_folders[kind], "data.labels=true")
    frozen, counts = [own for own in method.parameters() if not own.requires_grad], []
    shapes = {
        own.shape for own in frozen if own.ndim > 1 and own.numel() > 64
    }  # no step's states are so large
    for length in (2, 4):
        made = []
        autocast = torch.autocast("cpu", enabled=kind == "llama", cache_enabled=False)  # as Lightning has it
        with autocast, Results(lambda result, made=made: made.append(result.shape)):
            method.backbone.candidates(batch, DecodeSettings(min_tokens=length, max_tokens=length), 1)
        counts.append(Counter(shape for shape in made if shape in shapes))
    assert counts[0] == counts[1] and counts[0]
    assert not any(own.requires_grad for own in frozen)


def test_saving_holds_no_second_copy_of_the_weights_on_the_device(causal_folders):
    method, _, batch = adapted(causal_folders["llama"])
    expected = generator_checkpoint(copy.deepcopy(method), batch, 0)["state_dict"]
    shapes = [own.shape for name, own in method.named_parameters() if name.endswith("base_layer.weight")]
    copies, most = [], 0

    def note(result):
        nonlocal most
        if isinstance(result, OnDevice) and result.shape in shapes:
            copies.append(weakref.ref(result.held.untyped_storage()))
            most = max(most, sum(own() is not None for own in copies))

    with pretend_device():
        method, batch = method.to(DEVICE), move_data_to_device(batch, DEVICE)
        with Results(note):
            saved = generator_checkpoint(method, batch, 0)["state_dict"]
    assert 0 < most <= 3 < len(shapes)
    torch.testing.assert_close(saved, expected)


def test_a_layer_that_peft_cannot_adapt_is_refused_before_training(causal_folders, tmp_path):
    """This router is a linear layer by its class, and gives more than one tensor."""
    with pytest.raises(UserError, match=r"lora\.targets=all-linear does not fit"):
        adapted(other_model("phimoe", causal_folders, tmp_path, **EXPERTS))
