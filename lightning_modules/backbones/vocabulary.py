"""Cutting and extending a pretrained model's embedding and output layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


@torch.no_grad()
def fit_vocabulary(model: Any, old_ids: Sequence[int], size: int) -> None:
    """Keep the rows of the ascending `old_ids`, and fill up to `size` with rows near their mean.

    Not `resize_token_embeddings`: it replaces an untied output head, such as mT5's, with the embedding.
    """
    # Some checkpoints lack rows for their tokenizer's last ids.
    kept = torch.tensor([old for old in old_ids if old < model.config.vocab_size])
    added, head = size - len(kept), model.get_output_embeddings()
    stacks = [model.get_encoder(), model.get_decoder()] if model.config.is_encoder_decoder else []
    tables = [model.get_input_embeddings(), *(stack.embed_tokens for stack in stacks)]
    fitted: dict[int, nn.Parameter] = {}
    for module, weight in [(module, module.weight) for module in (*tables, head)]:
        if id(weight) not in fitted:
            known = weight[kept]
            new = known.mean(dim=0) + 0.3 * known.std(dim=0) * torch.randn(added, known.shape[1])
            fitted[id(weight)] = nn.Parameter(torch.cat([known, new]))
        module.weight = fitted[id(weight)]
    head.out_features = model.config.vocab_size = size
    if head.bias is not None:
        head.bias = nn.Parameter(nn.functional.pad(head.bias[kept], (0, added)))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias = nn.functional.pad(model.final_logits_bias[:, kept], (0, added))

    moved = {old: new for new, old in enumerate(kept.tolist())}
    for table in tables:
        table.num_embeddings, table.padding_idx = size, moved.get(table.padding_idx)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        if (old := getattr(model.config, name, None)) is not None:
            setattr(
                model.config,
                name,
                [moved.get(own) for own in old] if isinstance(old, list) else moved.get(old),
            )
