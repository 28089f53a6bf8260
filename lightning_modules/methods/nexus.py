"""NEXUS (Shen et al., 2018): HRED with a latent code that links the response to the past and the future.

The past is the context, and the future is the utterances after the response.

This is Retort's reading of a short description of NEXUS. It was not checked against the authors' code.
"""

import zlib
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal

from datamodules.batch import Batch, Direction, Padded
from datamodules.settings import Views
from lightning_modules.backbones.encoder_decoder import EncoderDecoder
from lightning_modules.inference.decoding import Steps
from lightning_modules.inference.generator import Hypothesis
from lightning_modules.methods.hred import GruSteps, HredBackbone, HredOptions, UtteranceVectors, last_state
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import DecodeSettings, OptimSettings
from retort_core.devices import to_device
from retort_core.errors import require
from retort_core.lightning_internals import attached_trainer

_MIN_SCALE = 0.1  # a floor on standard deviations, which bounds the likelihood of an easily predicted state
# Caps the default KL warm-up, because early stopping may end a run long before its planned length.
_MAX_WARMUP_EPOCHS = 5


@dataclass
class NexusOptions(HredOptions):
    code_size: int = 100
    kl_warmup_steps: int | None = None  # null means a quarter of training
    # The next two weights scale loss terms that are sums over dimensions, and would otherwise dominate the
    # response's loss. So each weight is roughly 1 / the number of dimensions.
    state_weight: float = 0.004  # for predicting the past's and the future's GRU states from the code
    kl_weight: float = 0.01
    prior_share: float = 0.5  # the fraction of training examples whose decoder gets a code from the prior
    # Whether the code's loss terms also train the encoders. Their gradients would drown out the response's.
    code_trains_encoders: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("state_weight", "kl_weight"):
            require(getattr(self, key) >= 0, f"model.{key}", getattr(self, key), "at least 0")
        require(0 <= self.prior_share <= 1, "model.prior_share", self.prior_share, "from 0 to 1")


class Gaussian(nn.Linear):
    """A linear layer that predicts a diagonal Gaussian."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, 2 * size)

    def given(self, *inputs: Tensor) -> Normal:
        mean, scale = self(torch.cat(inputs, dim=1)).float().chunk(2, dim=1)
        return Normal(mean, nn.functional.softplus(scale) + _MIN_SCALE, validate_args=False)


def reparameterised(gaussian: Normal, noise: Tensor) -> Tensor:
    return gaussian.mean + gaussian.scale * noise


def divergence(posterior: Normal, prior: Normal) -> Tensor:
    """Return KL(posterior ‖ prior) for each row."""
    ratio = (posterior.scale / prior.scale).square()
    return 0.5 * (ratio + ((posterior.loc - prior.loc) / prior.scale).square() - 1 - ratio.log()).sum(dim=1)


def reverse_utterances(utterances: UtteranceVectors) -> UtteranceVectors:
    """Reverse each row's utterances. Its first vector, for the labels and language tag, stays in place."""
    places = torch.arange(utterances.vectors.shape[1], device=utterances.counts.device)
    order = (utterances.counts[:, None] - places) % utterances.counts[:, None]
    return UtteranceVectors(
        utterances.vectors.gather(1, order[:, :, None].expand_as(utterances.vectors)), utterances.counts
    )


class NexusBackbone(HredBackbone):
    """An HRED backbone whose code is the prior's mean for scoring, and a prior sample for generation."""

    scores_as_it_decodes = False

    def __init__(self, stock: EncoderDecoder, options: NexusOptions) -> None:
        super().__init__(stock, options, options.code_size)
        self.prior = Gaussian(self.context_reader.hidden_size, options.code_size)
        self.seed = 0

    def target_states(self, direction: Direction) -> Tensor:
        past = self.context(direction.source)
        return self.teacher_forced(direction, torch.cat([past, self.prior.given(past).mean], dim=1))

    def search(
        self, direction: Direction, decode: DecodeSettings, *args: Any, **kwargs: Any
    ) -> list[list[Hypothesis]]:
        self.seed = decode.seed or 0
        return super().search(direction, decode, *args, **kwargs)

    def start(self, direction: Direction, key_layer: str) -> Steps:
        past = self.context(direction.source)
        prior = self.prior.given(past)
        code = reparameterised(prior, self._noise(direction.source, prior.mean.shape[1]).to(prior.mean))
        return NexusSteps(self, torch.cat([past, code], dim=1), torch.cat([past, prior.mean], dim=1))

    def _noise(self, source: Padded, size: int) -> Tensor:
        """Return each row's noise, which depends on the row's text and the seed, but not on its batch."""
        rows = zip(source.ids.cpu().numpy(), source.mask.cpu().numpy(), strict=True)
        generators = (
            np.random.default_rng([self.seed, zlib.crc32(ids[real].tobytes())]) for ids, real in rows
        )
        return torch.from_numpy(np.stack([rng.standard_normal(size, np.float32) for rng in generators]))


class NexusSteps(GruSteps):
    """Decodes with a sampled code, but computes the kNN keys with the prior's mean.

    The datastore's keys use the prior's mean, and keys from a sampled code would not match them.
    """

    def __init__(self, backbone: HredBackbone, sampled: Tensor, mean: Tensor) -> None:
        super().__init__(backbone, sampled)
        self.at_mean = GruSteps(backbone, mean)

    def read(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.backbone.logits(self.advance(ids)), self.at_mean.advance(ids)

    def select(self, rows: Tensor, same_sources: bool) -> None:
        super().select(rows, same_sources)
        self.at_mean.select(rows, same_sources)


class Nexus(Seq2Seq):
    backbone: NexusBackbone
    takes_pretrained = False
    views = Views(future=True)

    def __init__(self, backbone: EncoderDecoder, optim: OptimSettings, options: NexusOptions) -> None:
        super().__init__(NexusBackbone(backbone, options), optim)
        reader, self.options = self.backbone.context_reader, options
        self.future_reader = nn.GRU(reader.input_size, reader.hidden_size, batch_first=True)
        self.posterior = Gaussian(2 * reader.hidden_size, options.code_size)
        self.past_head, self.future_head = (Gaussian(options.code_size, reader.hidden_size) for _ in range(2))

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        backbone, forward, options = self.backbone, batch.forward, self.options
        assert batch.future is not None
        context = backbone.context(forward.source)
        with nullcontext() if options.code_trains_encoders else torch.no_grad():
            past, future_vectors = context.clone(), reverse_utterances(backbone.utterances(batch.future))
        future = last_state(self.future_reader, future_vectors)
        prior, posterior = backbone.prior.given(past), self.posterior.given(past, future)
        noise, from_prior = self.draws(batch)
        code = reparameterised(posterior, noise)
        # The posterior's codes have seen the future. A decoder trained only on them would trust the code too
        # much at test time, when it comes from the prior.
        decoder_code = torch.where(from_prior, reparameterised(prior, noise), code)
        logits = backbone.logits(backbone.teacher_forced(forward, torch.cat([context, decoder_code], dim=1)))
        kl, weight = forward.mean(divergence(posterior, prior)), options.state_weight
        self.observe("full_kl", kl)
        return {
            "main": forward.mean(self.token_losses(logits.log_softmax(dim=1), forward.target.tokens)),
            "past": -0.5 * weight * forward.mean(self.past_head.given(code).log_prob(past.detach())),
            "future": -weight * forward.mean(self.future_head.given(code).log_prob(future.detach())),
            "kl": options.kl_weight * self.beta * kl,
        }

    def draws(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each example's noise (rows, code size), and whether it uses the prior's code (rows, 1)."""
        rngs, options = list(map(np.random.default_rng, self.example_seeds(batch))), self.options
        noise = np.stack([rng.standard_normal(options.code_size, np.float32) for rng in rngs])
        from_prior = np.stack([rng.random(1) < options.prior_share for rng in rngs])
        device = batch.forward.prefix.device
        return to_device(torch.from_numpy(noise), device), to_device(torch.from_numpy(from_prior), device)

    @property
    def beta(self) -> float:
        """The KL annealing factor, which rises linearly from 0 to 1 during the warm-up."""
        if (trainer := attached_trainer(self)) is None:
            return 1.0
        planned = min(
            trainer.estimated_stepping_batches / 4, _MAX_WARMUP_EPOCHS * trainer.num_training_batches
        )
        return min(1.0, trainer.global_step / (self.options.kl_warmup_steps or planned))
