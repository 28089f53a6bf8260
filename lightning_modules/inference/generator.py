"""The Generator interface that validation, test and chat use, and a wrapper that seeds its calls."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from datamodules.batch import Batch
from datamodules.batching import PassCosts
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.inference.seeding import child_seeds, seeded
from lightning_modules.settings import DecodeSettings
from lightning_modules.training.memory import TokenBytes
from retort_core.devices import avoid_cudnn_attention


class Hypothesis(NamedTuple):
    """One reply of a generator.

    Attributes:
        ids: The reply's tokens, without EOS and without the decoder's forced first tokens.
        log_probability: The log-probability of `ids` and EOS. EOS is not counted if `decode.max_tokens`
            truncated the reply. Decoding settings, such as the repetition penalty and the temperature, do not
            affect this value.
    """

    ids: list[int]
    log_probability: float


class Generator(nn.Module, ABC):
    """A model that replies to contexts and scores replies.

    Its batches contain the context and the response, but never the utterances after the response. torch's
    random state is seeded before each call.
    """

    def __init__(self) -> None:
        super().__init__()
        avoid_cudnn_attention()

    @abstractmethod
    def candidates(self, batch: Batch, decode: DecodeSettings, n: int) -> list[list[Hypothesis]]:
        """Reply to each row's context.

        Args:
            batch: The contexts are `batch.forward.source`.
            decode: The `decode` settings.
            n: The maximum number of replies per row.

        Returns:
            For each row, up to `n` replies, best first.
        """

    @abstractmethod
    def score(self, batch: Batch) -> Tensor:
        """Score each row's given reply.

        Args:
            batch: The contexts are `batch.forward.source`, and the replies are `batch.forward.target`.

        Returns:
            (rows,), the log-probability of each reply, including EOS.
        """

    @property
    def streams_tokens(self) -> bool:
        """Whether replies can be streamed.

        If true, `candidates` passes each token to `batch.forward.source.listeners` as it is chosen, and does
        not change the reply afterwards.
        """
        return False

    def token_embeddings(self) -> Tensor | None:
        """Return the token embeddings (vocabulary, width) for plotting, or None if there are none."""
        return None

    def token_bytes(self) -> TokenBytes | None:
        """Estimate the activation memory per token, to fit batches to the device. None means no estimate."""
        return None

    def pass_costs(self, device: torch.device) -> PassCosts:
        """Return the overhead and token limits of a forward pass, which decide how examples are batched."""
        return PassCosts() if device.type == "cpu" else PassCosts(extra_pass=2000)


class ConfiguredGenerator:
    """A generator together with its decoding settings and seed. The generator is put in eval mode."""

    def __init__(
        self, generator: Generator, tokenizer: DialogueTokenizer, decode: DecodeSettings, seed: int = 0
    ) -> None:
        self.generator, self.tokenizer = generator.eval(), tokenizer
        self.seed = seed if decode.seed is None else decode.seed
        self.decode = replace(decode.within(tokenizer.layout.limits), seed=self.seed)

    def seeded_for(self, batch: Batch) -> AbstractContextManager[None]:
        """Give each row a seed that depends on its example, and not on its batch."""
        source = batch.forward.source
        source.seeds = child_seeds(batch.rows, self.seed)
        # Also seed torch, for generators that use its random state.
        return seeded(source.ids.device, self.seed, batch.number)

    def hypotheses(self, batch: Batch, n: int) -> list[list[Hypothesis]]:
        with self.seeded_for(batch):
            return self.generator.candidates(batch, self.decode, n)

    def reply(self, batch: Batch) -> list[str]:
        return self.tokenizer.decode([best.ids for best, *_ in self.hypotheses(batch, 1)])

    def score(self, batch: Batch) -> Tensor:
        """Return the log-probability of each row's given reply."""
        with self.seeded_for(batch):
            return self.generator.score(batch)
