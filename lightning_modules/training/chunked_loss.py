"""The chunked loss, which holds the logits of only one chunk of tokens at a time.

With a large vocabulary, the logits take more memory than all of a model's other activations.

torch's `linear_cross_entropy` also works in chunks, but only for a plain linear layer without label
smoothing. A backbone's output layer may cap its logits, have rows that LoRA trains, or be a user's own code.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import nll_loss
from torch.utils.checkpoint import checkpoint

from datamodules.tokens.tokenizer import DialogueTokenizer

# Maps log-probabilities (tokens, vocabulary) and the true ids (tokens,) to each token's loss (tokens,).
TokenLosses = Callable[[Tensor, Tensor], Tensor]

# The logits in a chunk, 1 GiB in float32. On a CPU, one chunk holds a usual training pass of mBART or Qwen.
_DEFAULT_CHUNK_LOGITS = 2**28


class OutputLayer(Protocol):
    """The members of a Backbone that the chunked loss uses."""

    tokenizer: DialogueTokenizer

    def logits(self, states: Tensor) -> Tensor: ...


def smoothed_losses(log_probabilities: Tensor, gold: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return each token's negative log-likelihood, with label smoothing."""
    losses = nll_loss(log_probabilities, gold, reduction="none")
    return (1 - smoothing) * losses - smoothing * log_probabilities.mean(dim=1) if smoothing else losses


def chunked_losses(
    backbone: OutputLayer,
    states: Tensor,
    gold: Tensor,
    token_losses: TokenLosses = smoothed_losses,
    chunk_tokens: int | None = None,
) -> Tensor:
    """Compute `token_losses(backbone.logits(states).log_softmax(dim=1), gold)`, a chunk at a time.

    Args:
        backbone: Its `logits` method is the output layer.
        states: (tokens, width), the inputs of the output layer.
        gold: (tokens,), the true ids.
        token_losses: The loss. By default, it is the negative log-likelihood without label smoothing.
        chunk_tokens: The most tokens in a chunk. By default, this depends on the size of the vocabulary.

    Returns:
        (tokens,).
    """

    def losses_of(chunk_states: Tensor, chunk_gold: Tensor) -> Tensor:
        return token_losses(backbone.logits(chunk_states).log_softmax(dim=1), chunk_gold)

    chunk_tokens = chunk_tokens or _DEFAULT_CHUNK_LOGITS // len(backbone.tokenizer)
    if len(gold) <= chunk_tokens:
        return losses_of(states, gold)
    # `checkpoint` frees a chunk's logits, and computes them again in the backward pass. The last chunk is not
    # checkpointed, since the backward pass needs it first. Cutting from the end makes it a full-sized chunk.
    cuts = sorted(range(len(gold) - chunk_tokens, 0, -chunk_tokens))
    *earlier, last = zip(states.tensor_split(cuts), gold.tensor_split(cuts), strict=True)
    recomputed = [checkpoint(losses_of, *chunk, use_reentrant=False) for chunk in earlier]
    return torch.cat([*recomputed, losses_of(*last)])
