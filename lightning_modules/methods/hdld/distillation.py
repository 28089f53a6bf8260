"""Cross-hierarchy distillation's top-down half: Equations 6 and 7."""

import torch
from torch import Tensor, nn

from datamodules.batch import Padded


class Distillation(nn.Module):
    """One instance serves both directions."""

    def __init__(self, width: int, heads: int, vocabulary_size: int, *, reads_dialogue: bool) -> None:
        super().__init__()
        self.main_gate = nn.Linear(width, width, bias=False)
        self.dual_gate = nn.Linear(width, width, bias=False)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True) if reads_dialogue else None
        self.to_vocabulary = nn.Linear(width, vocabulary_size, bias=False)

    def intra_dual_features(self, main: Tensor, dual: Tensor) -> Tensor:
        """Equation 6: I, from the two decoders' states, each (rows, target length, width)."""
        return main * torch.sigmoid(self.main_gate(main)) + dual * torch.sigmoid(self.dual_gate(dual))

    def knowledge_logits(self, features: Tensor, target: Padded, dialogue_states: Tensor | None) -> Tensor:
        """Equation 7: the logits of K, (target tokens, vocabulary).

        `dialogue_states` is E_D at the target's tokens, (target tokens, width). It only asks: a residual from
        it would hand K the token that it has seen.
        """
        if self.attention is not None:
            assert dialogue_states is not None
            queries = target.spread(dialogue_states)
            features, _ = self.attention(
                queries, features, features, key_padding_mask=~target.mask, need_weights=False
            )
        return self.to_vocabulary(target.real(features)).float()
