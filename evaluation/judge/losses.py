"""What a judge learns from its contrasts. No ratings are involved."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from evaluation.judge.contrasts import TRUE, UNUSED, WRONG

# Together the wrong replies weigh as much as the true one, so a logit of 0 is an even chance.
_SHARES = {"unrelated": 0.55, "other_turn": 0.15, "repeated": 0.15, "garbled": 0.15}


def contrast_loss(logits: Tensor, kinds: Tensor) -> Tensor:
    """Both are (contexts, texts)."""
    true = logits[kinds == TRUE]
    ranking = (logits.masked_fill(kinds == UNUSED, -torch.inf).logsumexp(dim=1) - true).mean()
    # Ranking leaves each context's scale free, and scores are compared across contexts.
    level = softplus(-true).mean()
    for name, share in _SHARES.items():
        wrong = logits[kinds == WRONG[name]]
        level = level + share * softplus(wrong).sum() / max(1, len(wrong))
    return ranking + level


def below_the_true(logits: Tensor, kinds: Tensor) -> dict[str, Tensor]:
    """For each kind of wrong reply, whether each one scores below its context's true reply."""
    below = logits < logits[kinds == TRUE][:, None]
    return {name: below[kinds == kind] for name, kind in WRONG.items()}
