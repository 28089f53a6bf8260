"""Direct preference optimisation (Rafailov et al., 2023), with a likelihood term for the chosen replies.

The DPO loss alone can lower the likelihood of both replies of a pair, until the model's replies degenerate.
The likelihood term counters that.
"""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid

from datamodules.batch import Batch
from lightning_modules.backbones.backbone import Backbone
from lightning_modules.preference import PreferenceMethod
from lightning_modules.settings import OptimSettings
from retort_core.errors import require


@dataclass
class DpoOptions:
    beta: float = 0.1  # a higher value keeps the model closer to the reference model
    nll_weight: float = 1.0  # the weight of the chosen replies' negative log-likelihood per token

    def __post_init__(self) -> None:
        require(0 < self.beta < math.inf, "model.beta", self.beta, "above 0")
        require(0 <= self.nll_weight < math.inf, "model.nll_weight", self.nll_weight, "at least 0")


class Dpo(PreferenceMethod):
    """Raises the probability of each chosen reply relative to the rejected one and to the reference model."""

    def __init__(self, backbone: Backbone, optim: OptimSettings, options: DpoOptions) -> None:
        super().__init__(backbone, optim)
        self.options = options

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        pairs = self.score_pairs(batch)
        return {
            "dpo": batch.pair_mean(-logsigmoid(self.options.beta * pairs.margin)),
            "nll": self.options.nll_weight * batch.forward.mean(-pairs.chosen),
        }
