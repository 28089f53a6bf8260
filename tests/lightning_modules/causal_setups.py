"""Small random causal models of any architecture, and what `transformers` makes of a batch."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from retort.experiment import build

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}


def text_settings(tokenizer, kind, **changes):
    ids = {"vocab_size": len(tokenizer), "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
    if kind == "gemma4_text":
        ids |= {"vocab_size_per_layer_input": len(tokenizer), "hidden_size_per_layer_input": 4}
        ids |= {"head_dim": 8, "global_head_dim": 8}
    return SIZES | ids | changes


def other_model(kind, causal_folders, folder, **changes):
    tokenizer = AutoTokenizer.from_pretrained(causal_folders["gpt2"])
    config = AutoConfig.for_model(kind, **text_settings(tokenizer, kind, **changes))
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def built(folder, *settings):
    method, data = build(
        "model=gpt",
        f"model.pretrained={folder}",
        "data.tasks=en-en",
        "data.limit=4",
        "data.labels=false",
        *settings,
    )
    return method.eval(), data


def prompts(direction):
    rows = zip(direction.source.ids, direction.source.mask, direction.prefix, strict=True)
    return [torch.cat([ids[mask], prefix]) for ids, mask, prefix in rows]


def own_logits(model, direction):
    """One example at a time, with no padding."""
    targets = direction.target.tokens.split(direction.target.lengths.tolist())
    return torch.cat(
        [
            model(torch.cat([prompt, target])[None]).logits[0, len(prompt) - 1 : -1]
            for prompt, target in zip(prompts(direction), targets, strict=True)
        ]
    )


def whole_split(data):
    return data.encoded("train").batch(np.arange(len(data.examples["train"])))
