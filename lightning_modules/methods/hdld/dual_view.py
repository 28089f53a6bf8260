"""The dual-view decoder, which predicts each token from the tokens after it."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from datamodules.batch import Direction
from lightning_modules.backbones.encoder_decoder import EncoderDecoder


def reversal(mask: Tensor) -> Tensor:
    """Indices (rows, length) that reverse each row within its own length and leave its padding in place."""
    positions = torch.arange(mask.shape[1], device=mask.device)
    return torch.where(mask, mask.sum(dim=1, keepdim=True) - 1 - positions, positions)


class DualViewDecoder(nn.Module):
    """A causal decoder over the reversed utterance. It shares the backbone's embedding and output layer.

    Flipping the main decoder's attention mask alone would show each position its own answer.
    """

    def __init__(self, backbone: EncoderDecoder, layers: int | None) -> None:
        super().__init__()
        embedding = backbone.decoder.embed_tokens
        self.decoder = copy.deepcopy(backbone.decoder, {id(embedding): embedding})
        if layers is not None:
            del backbone.family.layers(self.decoder)[layers:]

    def forward(self, backbone: EncoderDecoder, direction: Direction, memory: Tensor) -> Tensor:
        """(rows, target length, width), lined up with the main decoder's states."""
        order = reversal(direction.target.mask)
        reversed_target = direction.target.with_ids(direction.target.ids.gather(1, order))
        states = backbone.teacher_forced(replace(direction, target=reversed_target), memory, self.decoder)
        return states.gather(1, order[:, :, None].expand_as(states))
