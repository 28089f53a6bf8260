from dataclasses import dataclass

from torch import cat, nn
from torch.distributions import Normal, kl_divergence

from lightning_modules.backbones.encoder_decoder import EncoderDecoder
from lightning_modules.seq2seq import Seq2Seq


@dataclass
class LatentOptions:
    size: int = 16
    kl_weight: float = 0.1


def gaussian(parameters):
    mean, log_scale = parameters.float().chunk(2, dim=1)
    return Normal(mean, log_scale.exp())


class LatentBackbone(EncoderDecoder):
    def __init__(self, stock, size):
        super().__init__(stock.model, stock.tokenizer)
        self.prior = nn.Linear(self.width, 2 * size)
        self.to_memory = nn.Linear(size, self.width)

    def read(self, text, embeddings=None):
        """The encoder's states, and their mean."""
        states = super().encode(text, embeddings)
        return states, (states * text.mask[:, :, None]).sum(dim=1) / text.lengths[:, None]

    def encode(self, source, embeddings=None):
        memory, context = self.read(source, embeddings)
        return memory + self.to_memory(gaussian(self.prior(context)).sample())[:, None]


class Latent(Seq2Seq):
    def __init__(self, backbone, optim, options: LatentOptions):
        super().__init__(LatentBackbone(backbone, options.size), optim)
        self.posterior = nn.Linear(2 * backbone.width, 2 * options.size)
        self.kl_weight = options.kl_weight

    def loss_terms(self, batch):
        backbone, forward = self.backbone, batch.forward
        memory, context = backbone.read(forward.source)
        _, response = backbone.read(forward.target)
        posterior = gaussian(self.posterior(cat([context, response], dim=1)))
        memory = memory + backbone.to_memory(posterior.rsample())[:, None]
        logits = backbone.logits(backbone.teacher_forced(forward, memory)[forward.target.mask])
        losses = self.token_losses(logits.log_softmax(dim=1), forward.target.tokens)
        divergence = kl_divergence(posterior, gaussian(backbone.prior(context)))
        return {"main": forward.mean(losses), "kl": self.kl_weight * forward.mean(divergence)}
