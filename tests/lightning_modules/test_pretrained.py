"""Checkpoints that hold more, or less, than a text model in floating point."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from lightning_modules.saving import generator_checkpoint, load_backbone
from lightning_modules.training.checkpoint_files import write_checkpoint
from retort_core.errors import UserError
from tests.lightning_modules.causal_setups import built, own_logits, text_settings, whole_split
from tests.marks import for_release

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
WITH_VISION = {
    "gemma3": ({"head_dim": 8}, VISION),
    "gemma4": ({}, VISION | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4}),
    "qwen3_5": (
        {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
        | {f"linear_{own}_head_dim": 4 for own in ("key", "value")}
        | {f"linear_num_{own}_heads": 2 for own in ("key", "value")},
        {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 16},
    ),
}


def save_with_vision(kind, causal_folders, folder):
    tokenizer, (text, vision) = AutoTokenizer.from_pretrained(causal_folders["gpt2"]), WITH_VISION[kind]
    text = text_settings(tokenizer, f"{kind}_text", **text, pad_token_id=0)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


def reopened(method, data, folder):
    probe = data.encoded("train").batch(np.arange(1))
    write_checkpoint(folder / "best.ckpt", generator_checkpoint(method, probe, 0))
    return load_backbone(folder / "best.ckpt", data.tokenizer)


@pytest.mark.parametrize("kind", ["gemma4", *for_release("gemma3", "qwen3_5")])
@torch.no_grad()
def test_a_checkpoint_with_a_vision_part_gives_its_text_model(causal_folders, tmp_path, kind):
    whole = save_with_vision(kind, causal_folders, tmp_path)
    plain = whole_split(built(tmp_path, "data.limit=1")[1]).forward
    method, data = built(tmp_path, "data.limit=1", "data.labels=true")  # which adds tokens to every table
    backbone, expected = reopened(method, data, tmp_path), own_logits(whole, plain)
    found = backbone.logits(backbone.target_states(plain))
    torch.testing.assert_close(found[:, : expected.shape[1]], expected, atol=1e-4, rtol=1e-4)
    assert found.shape[1] == len(data.tokenizer) > expected.shape[1]


def test_a_text_model_is_never_filled_up_with_random_weights(causal_folders, tmp_path):
    save_with_vision("gemma3", causal_folders, tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file(
        {name: own for name, own in weights.items() if "up_proj" not in name}, tmp_path / "model.safetensors"
    )
    with pytest.raises(UserError, match=r"lacks model\.layers\.0\.mlp\.up_proj"):
        built(tmp_path)


def quantised(causal_folders, folder, **quantisation):
    folder = shutil.copytree(causal_folders["llama"], folder / "quantised")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    return folder


@pytest.mark.parametrize(
    ("name", "quantisation"),
    [
        ("awq", {"quant_method": "awq", "bits": 4}),
        ("gptq", {"quant_method": "gptq", "bits": 4}),
        ("bitsandbytes", {"quant_method": "bitsandbytes", "load_in_4bit": True}),
        ("bitsandbytes", {"load_in_8bit": True}),
        ("unheard_of", {"quant_method": "unheard_of"}),
    ],
)
def test_a_quantised_checkpoint_is_refused(causal_folders, tmp_path, name, quantisation):
    with pytest.raises(UserError, match=f"is quantised with {name}"):
        built(quantised(causal_folders, tmp_path, **quantisation))


def test_an_fp8_checkpoint_trains_in_float32(causal_folders, tmp_path):
    folder = quantised(causal_folders, tmp_path, quant_method="fp8", weight_block_size=[8, 8])
    weights, expected = load_file(folder / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = (4 * weights[name]).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 8 for size in weights[name].shape], 0.25)
        expected[name] = weights[name].float() / 4
    save_file(weights, folder / "model.safetensors")
    method, data = built(folder, "data.limit=1")
    assert all(own.requires_grad for own in method.parameters())
    reopened(method, data, tmp_path).model.save_pretrained(tmp_path / "plain")
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "plain").state_dict()
    torch.testing.assert_close({name: found[name] for name in expected}, expected)
