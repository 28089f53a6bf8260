"""The networks that HDLD adds for training: the dual-view decoder and the distillation head.

Equations and symbols are those of the paper (Lv et al., 2023). The knowledge K is a teacher's distribution
over each target token. E_D is the encoder's states for the whole dialogue.
"""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from datamodules.batch import Direction, Padded
from lightning_modules.backbones.encoder_decoder import EncoderDecoder


def reversal(mask: Tensor) -> Tensor:
    """Return indices (rows, length) that reverse each row's real tokens and leave its padding in place."""
    positions = torch.arange(mask.shape[1], device=mask.device)
    return torch.where(mask, mask.sum(dim=1, keepdim=True) - 1 - positions, positions)


class DualViewDecoder(nn.Module):
    """A causal decoder that reads the reversed utterance.

    It shares the backbone's embedding and output layer.

    The paper flips the main decoder's attention mask instead of reversing the utterance. With no other
    change, a flipped mask would show each position the token that it must predict.
    """

    def __init__(self, backbone: EncoderDecoder, layers: int | None) -> None:
        super().__init__()
        embedding = backbone.decoder.embed_tokens
        self.decoder = copy.deepcopy(backbone.decoder, {id(embedding): embedding})
        if layers is not None:
            del backbone.family.layers(self.decoder)[layers:]

    def forward(self, backbone: EncoderDecoder, direction: Direction, memory: Tensor) -> Tensor:
        """Return the states (rows, target length, width), aligned with the main decoder's states."""
        order = reversal(direction.target.mask)
        reversed_target = direction.target.with_ids(direction.target.ids.gather(1, order))
        states = backbone.teacher_forced(replace(direction, target=reversed_target), memory, self.decoder)
        return states.gather(1, order[:, :, None].expand_as(states))


class Distillation(nn.Module):
    """The distillation head, which computes the knowledge K (Equations 6 and 7). Both directions share it."""

    def __init__(self, width: int, heads: int, vocabulary_size: int, *, reads_dialogue: bool) -> None:
        super().__init__()
        self.main_gate = nn.Linear(width, width, bias=False)
        self.dual_gate = nn.Linear(width, width, bias=False)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True) if reads_dialogue else None
        self.to_vocabulary = nn.Linear(width, vocabulary_size, bias=False)

    def intra_dual_features(self, main: Tensor, dual: Tensor) -> Tensor:
        """Return the intra-dual features I (Equation 6). All tensors are (rows, target length, width)."""
        return main * torch.sigmoid(self.main_gate(main)) + dual * torch.sigmoid(self.dual_gate(dual))

    def knowledge_logits(self, features: Tensor, target: Padded, dialogue_states: Tensor | None) -> Tensor:
        """Return the logits of the knowledge K (Equation 7), (target tokens, vocabulary).

        `dialogue_states` is E_D at the target's tokens, (target tokens, width). It is used only as the
        attention's query. A residual connection would leak the target token to K, because E_D encodes it.
        """
        if self.attention is not None:
            assert dialogue_states is not None
            queries = target.spread(dialogue_states)
            features, _ = self.attention(
                queries, features, features, key_padding_mask=~target.mask, need_weights=False
            )
        return self.to_vocabulary(target.real(features)).float()
