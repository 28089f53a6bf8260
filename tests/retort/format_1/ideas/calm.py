from dataclasses import dataclass

from lightning_modules.seq2seq import Seq2Seq


@dataclass
class CalmOptions:
    strength: float = 0.1


class Calm(Seq2Seq):
    def __init__(self, backbone, optim, options: CalmOptions):
        super().__init__(backbone, optim)
        self.strength = options.strength

    def loss_terms(self, batch):
        states = self.backbone.target_states(batch.forward)
        penalty = batch.forward.mean(states.square().mean(dim=1))
        return super().loss_terms(batch) | {"calm": self.strength * penalty}
