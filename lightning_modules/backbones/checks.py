"""Checks that run a `transformers` model on a few tokens, so that an unsupported model is rejected early."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from retort_core.errors import UserError


def stock_logits(model: Any, ids: Tensor) -> Tensor:
    """Return the logits of the model's own `forward`, with no cache."""
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **decoder, use_cache=False).logits


def agree(logits: Tensor, expected: Tensor) -> bool:
    """Return whether the logits match, allowing rounding errors of 1% of `expected`'s standard deviation."""
    if logits.shape != expected.shape:
        return False
    return bool((logits - expected).abs().max() <= 0.01 * expected.std(dim=-1).mean())


@contextmanager
def trying_out(model: Any, problem: str) -> Iterator[None]:
    """Disable dropout and gradients within the block, and convert the model's errors into a UserError.

    The UserError's message starts with `problem`.
    """
    was_training = model.training
    try:
        with torch.no_grad():
            model.eval()
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise UserError(f"{problem} it fails with {type(error).__name__}: {reason}") from error
    finally:
        model.train(was_training)
