"""Trimming and extending a pretrained model's embedding table and output layer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_modules.backbones.checks import agree, stock_logits, trying_out
from retort_core.errors import UserError


def fit_vocabulary(model: Any, old_ids: Sequence[int], size: int) -> None:
    """Resize the vocabulary to `size` tokens, keeping the embeddings of `old_ids`, which must be sorted.

    The kept tokens are renumbered from 0. New tokens follow them, with random embeddings near the mean.
    Raises a UserError if resizing changes the logits of the kept tokens.
    """
    # Some pretrained models have no embeddings for their tokenizer's last ids.
    kept = torch.tensor([old for old in old_ids if old < model.config.vocab_size])
    is_trimmed = kept[-1] >= len(kept)
    change = (
        "model.trim_vocabulary=true"
        if is_trimmed
        else "added tokens for data.labels or for several languages"
    )
    problem = f"Retort cannot use a {model.config.model_type} model with {change}:"
    # Run the check on ids from the middle of the vocabulary. Trimming rarely changes the first ids, and
    # `_tables_that_read` could confuse them with position ids. Gemma 3n's second table lacks the last ids.
    ids = torch.linspace(0.2 * len(kept), 0.9 * len(kept), 8).long()[None]
    with trying_out(model, problem):
        with _tables_that_read(model, kept[ids]) as tables:
            expected = stock_logits(model, kept[ids])[..., kept]
        _resize(model, tables, kept, size)
        if not agree(stock_logits(model, ids)[..., : len(kept)], expected):
            raise UserError(f"{problem} resizing its vocabulary changes the logits of the remaining tokens.")
        stock_logits(model, torch.full_like(ids, size - 1))  # fails if a table was not resized


def _vocabulary_sizes(config: Any) -> dict[str, Any]:
    return {name: size for name, size in vars(config).items() if "vocab_size" in name}


@contextmanager
def _tables_that_read(model: Any, ids: Tensor) -> Iterator[list[Any]]:
    """Yield a list of the token embedding tables.

    Any other table that looks up `ids` within the block, such as Gemma 4's per-layer table, joins the list.
    """
    stacks = [model.get_encoder(), model.get_decoder()] if model.config.is_encoder_decoder else []
    tables = [model.get_input_embeddings(), *(stack.embed_tokens for stack in stacks)]
    sizes = _vocabulary_sizes(model.config).values()

    def record_table(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if module not in tables and inputs and torch.is_tensor(inputs[0]) and torch.equal(inputs[0], ids):
            tables.append(module)

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Embedding) and len(module.weight) in sizes:
                hooks.enter_context(module.register_forward_pre_hook(record_table))
        yield tables


def _resize(model: Any, tables: list[Any], kept: Tensor, size: int) -> None:
    """Resize the embedding tables and the output layer.

    `resize_token_embeddings` is not used, because it replaces an untied output layer, such as mT5's, with the
    embedding table.
    """
    added, head = size - len(kept), model.get_output_embeddings()
    lengths = [len(table.weight) for table in tables]
    resized: dict[int, nn.Parameter] = {}
    for module, weight in [(module, module.weight) for module in (*tables, head)]:
        if id(weight) not in resized:
            known = weight[kept[kept < len(weight)]]
            new = known.mean(dim=0) + 0.3 * known.std(dim=0) * torch.randn(size - len(known), known.shape[1])
            resized[id(weight)] = nn.Parameter(torch.cat([known, new]))
        module.weight = resized[id(weight)]
    model.config.update(
        {name: size for name, old in _vocabulary_sizes(model.config).items() if old in lengths}
    )
    head.out_features = model.config.vocab_size = size
    if head.bias is not None:
        head.bias = nn.Parameter(nn.functional.pad(head.bias[kept], (0, added)))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias = nn.functional.pad(model.final_logits_bias[:, kept], (0, added))

    new_id_of = {old: new for new, old in enumerate(kept.tolist())}
    for table in tables:
        table.num_embeddings, table.padding_idx = size, new_id_of.get(table.padding_idx)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        if (old := getattr(model.config, name, None)) is not None:
            setattr(
                model.config,
                name,
                [new_id_of.get(token) for token in old] if isinstance(old, list) else new_id_of.get(old),
            )
