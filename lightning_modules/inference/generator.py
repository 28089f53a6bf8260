"""What validation, test and chat ask of a trained model."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from datamodules.batch import Batch
from lightning_modules.settings import DecodeSettings


class Hypothesis(NamedTuple):
    ids: list[int]  # without the decoder's prefix and EOS
    log_probability: float  # of those ids, and of EOS unless decode.max_tokens cut the reply


class Generator(nn.Module, ABC):
    """Its batches hold the past and the response, never what follows. torch's random numbers are seeded."""

    @abstractmethod
    def candidates(self, batch: Batch, decode: DecodeSettings, n: int) -> list[list[Hypothesis]]:
        """For each row, up to `n` replies to `batch.forward.source`, the best first."""

    @abstractmethod
    def score(self, batch: Batch) -> Tensor:
        """(rows,): the log-probability of each `batch.forward.target`."""

    def token_embeddings(self) -> Tensor | None:
        """(vocabulary, width), for the report's plot."""
        return None
