"""RegDG (Feng et al., 2020): a student imitates a teacher that has seen the dialogue's future.

The future is the utterances after the response.

This implementation follows a short description of the method, and was not checked against the authors' code.
"""

import copy
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from datamodules.batch import Batch, Direction, Padded
from datamodules.settings import DataSettings, Views
from lightning_modules.backbones.backbone import Shape
from lightning_modules.backbones.encoder_decoder import EncoderDecoder
from lightning_modules.phases import Phase
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import OptimSettings
from retort_core.errors import require


@dataclass
class RegdgOptions:
    imitation_weight: float = 2.0
    # A decoder state adds no loss if its mean squared error against the teacher's state is below this.
    least_difference: float = 0.01

    def __post_init__(self) -> None:
        for key in ("imitation_weight", "least_difference"):
            require(getattr(self, key) >= 0, f"model.{key}", getattr(self, key), "at least 0")


def with_future(batch: Batch) -> Direction:
    """Append the future to each context. Any language tag that ends the context acts as a separator."""
    assert batch.future is not None
    ids, mask = (
        torch.cat([getattr(padded, name) for padded in (batch.forward.source, batch.future)], dim=1)
        for name in ("ids", "mask")
    )
    order = (~mask).to(torch.uint8).argsort(dim=1, stable=True)  # moves the padding to the end
    return replace(batch.forward, source=Padded(ids.gather(1, order), mask.gather(1, order)))


def predictions_and_states(backbone: EncoderDecoder, direction: Direction) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities, and each decoder layer's states (layers, target tokens, width)."""
    states: list[Tensor] = []

    def keep(_: Any, __: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        states.append(direction.target.real(hidden[:, direction.prefix.shape[1] - 1 :]))

    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):  # compiled layers ignore new hooks
        for layer in backbone.family.layers(backbone.decoder):
            hooks.enter_context(layer.register_forward_hook(keep))
        final = backbone.target_states(direction)
    return backbone.logits(final).log_softmax(dim=1), torch.stack(states).float()


class Regdg(Seq2Seq):
    backbone: EncoderDecoder
    needs_encoder = True
    views = Views(future=True)
    memory_factor = 2

    @classmethod
    def check_settings(cls, shape: Shape, data: DataSettings, options: RegdgOptions) -> None:
        shape.require_room(data, cls.views)
        longest = data.limits().source + data.limits().future + 2
        shape.require_positions("data.source_tokens plus data.future_tokens and its tags", longest)

    def __init__(self, backbone: EncoderDecoder, optim: OptimSettings, options: RegdgOptions) -> None:
        super().__init__(backbone, optim)
        self.teacher, self.options = copy.deepcopy(backbone), options

    def configure_phases(self) -> list[Phase]:
        return [Phase("teacher", [self.teacher]), Phase("student", [self.backbone])]

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        forward, gold = batch.forward, batch.forward.target.tokens
        if self.training_phase == "teacher":
            logits = self.teacher.logits(self.teacher.target_states(with_future(batch)))
            return {"main": forward.mean(self.token_losses(logits.log_softmax(dim=1), gold))}
        log_probabilities, states = predictions_and_states(self.backbone, forward)
        with torch.no_grad():
            teacher_log_probabilities, teacher_states = predictions_and_states(
                self.teacher, with_future(batch)
            )
        differences = (states - teacher_states).square().mean(dim=2)
        weight, is_far = self.options.imitation_weight, differences >= self.options.least_difference
        return {
            "main": forward.mean(self.token_losses(log_probabilities, gold)),
            "predictions": -weight * forward.mean(teacher_log_probabilities.exp() * log_probabilities),
            "states": weight * forward.mean(differences * is_far),
        }
