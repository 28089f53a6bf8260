"""ProphetChat's selector, which distinguishes the true next utterance from other utterances.

A "talk" is a dialogue as token ids, a `TokenizedDialogue`.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_modules.backbones.encoder_decoder import EncoderDecoder, padding_mask
from lightning_modules.methods.prophetchat.talks import TokenizedDialogue, as_direction


class Selector(nn.Module):
    """A dual encoder that scores next utterances. Each context is encoded once for all of its candidates."""

    def __init__(self, backbone: EncoderDecoder) -> None:
        super().__init__()
        self.encoder, self.layout, width = copy.deepcopy(backbone.encoder), backbone.layout, backbone.width
        self.context, self.utterance = nn.Linear(2 * width, width), nn.Linear(2 * width, width)

    def forward(
        self, talks: Sequence[TokenizedDialogue], utterances: Sequence[Sequence[list[int]]]
    ) -> Tensor:
        """Return the logits (talks, utterances per talk)."""
        candidates = [
            talk.alone(utterance, self.layout)
            for talk, choices in zip(talks, utterances, strict=True)
            for utterance in choices
        ]
        contexts = self.context(self._pooled_states(talks))
        vectors = self.utterance(self._pooled_states(candidates)).unflatten(0, (len(talks), -1))
        return (vectors * contexts[:, None]).float().sum(dim=2) / contexts.shape[1] ** 0.5

    def _pooled_states(self, talks: Sequence[TokenizedDialogue]) -> Tensor:
        """Return each talk's mean state, concatenated with the mean state of its last utterance."""
        direction = as_direction(talks, self.layout, self.context.weight.device)
        source, mask = direction.source, padding_mask(direction.source.mask, self.context.weight.dtype)
        states = self.encoder(input_ids=source.ids, attention_mask=mask).last_hidden_state
        weights = torch.stack([source.mask, direction.nearest], dim=1).to(states.dtype)
        return (weights / weights.sum(dim=2, keepdim=True).clamp(min=1) @ states).flatten(1)
