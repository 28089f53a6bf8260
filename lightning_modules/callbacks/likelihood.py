"""Each example's likelihood under the backbone, in a `trainer.predict` pass."""

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from torch.nn.functional import cross_entropy

from datamodules.batch import Batch
from lightning_modules import ranks
from lightning_modules.callbacks.token_pass import TokenPass
from lightning_modules.knn_chat import Responder, TokenStates


class Likelihoods(TokenPass):
    """After the pass, `nll` holds every example's negative log-likelihood on every process."""

    def __init__(self, examples: int) -> None:
        self.nll = np.zeros(examples)

    def take(self, trainer: Trainer, reader: Responder, outputs: TokenStates, batch: Batch) -> None:
        with trainer.precision_plugin.forward_context():
            logits = reader.backbone.logits(outputs.final)
        losses = cross_entropy(logits, outputs.tokens, reduction="none").cpu().numpy()
        self.nll[batch.rows] = np.bincount(batch.forward.target.mask.cpu().numpy().nonzero()[0], losses)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.nll = np.sum(ranks.gather(self.nll), axis=0)
