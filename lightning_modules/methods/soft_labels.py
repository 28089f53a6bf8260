"""AdaLabel's rule for soft labels (Wang et al., 2021). HDLD applies the same rule to its own teacher."""

from typing import NamedTuple

import torch
from torch import Tensor

_TEACHER_TEMPERATURE = 1.5
_TOP_K = 500
_MARGIN = 0.2  # lowers epsilon's upper bound, so that the gold token stays the most likely label


class SoftLabels(NamedTuple):
    """One soft label per target token. A label is a sparse distribution over the vocabulary."""

    tokens: Tensor  # (target tokens, at most 500): each label's vocabulary ids, in no particular order
    probabilities: Tensor  # the same shape as `tokens`
    epsilon: Tensor  # (target tokens,): each label's total probability on tokens other than the gold token

    def cross_entropy(self, log_probabilities: Tensor) -> Tensor:
        return -(self.probabilities * log_probabilities.gather(1, self.tokens)).sum(dim=1)

    def divergence(self, log_probabilities: Tensor) -> Tensor:
        """Return KL(label ‖ p) for each token, given log p of shape (tokens, vocabulary)."""
        return self.cross_entropy(log_probabilities) - torch.special.entr(self.probabilities).sum(dim=1)


@torch.no_grad()
def soft_labels(teacher_logits: Tensor, log_probabilities: Tensor, gold: Tensor, pad: int) -> SoftLabels:
    """Give the gold token probability 1 - epsilon, and spread epsilon over the teacher's other top tokens.

    The teacher's best non-gold token is skipped, so the spread covers ranks 2 to 500. Epsilon shrinks when
    the student is confident or ranks the gold token low.

    `teacher_logits` and the student's `log_probabilities` are (tokens, vocabulary). `gold` is (tokens,).
    """
    gold = gold[:, None]
    others = (teacher_logits / _TEACHER_TEMPERATURE).scatter_(1, gold, -torch.inf)
    others[:, pad] = -torch.inf
    top = others.topk(min(_TOP_K, others.shape[1] - 2), sorted=False)  # sorting would be slow
    skipped = top.values.argmax(dim=1, keepdim=True)
    spread = top.values.scatter(1, skipped, -torch.inf).softmax(dim=1)
    p_max = log_probabilities.amax(dim=1, keepdim=True).exp()
    p_gold = log_probabilities.gather(1, gold).exp()
    upper_bound = 1 / (1 + spread.amax(dim=1, keepdim=True)) - _MARGIN
    epsilon = (p_gold / p_max).square() * torch.minimum(1 - p_max, upper_bound)
    # The skipped token's column is reused for the gold token.
    probabilities = (epsilon * spread).scatter_(1, skipped, 1 - epsilon)
    return SoftLabels(top.indices.scatter(1, skipped, gold), probabilities, epsilon[:, 0])
