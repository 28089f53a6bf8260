"""What validation, test and chat ask of a trained model."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from datamodules.batch import Batch
from datamodules.batching import PassCosts
from lightning_modules.memory import TokenBytes
from lightning_modules.settings import DecodeSettings
from retort_core.devices import avoid_cudnn_attention


class Hypothesis(NamedTuple):
    ids: list[int]  # without the decoder's prefix and EOS
    log_probability: float  # of those ids, and of EOS unless decode.max_tokens cut the reply


class Generator(nn.Module, ABC):
    """Its batches hold the past and the response, never what follows. torch's random numbers are seeded."""

    def __init__(self) -> None:
        super().__init__()
        avoid_cudnn_attention()

    @abstractmethod
    def candidates(self, batch: Batch, decode: DecodeSettings, n: int) -> list[list[Hypothesis]]:
        """For each row, up to `n` replies to `batch.forward.source`, the best first."""

    @abstractmethod
    def score(self, batch: Batch) -> Tensor:
        """(rows,): the log-probability of each `batch.forward.target`."""

    def token_embeddings(self) -> Tensor | None:
        """(vocabulary, width), for the report's plot."""
        return None

    def token_bytes(self) -> TokenBytes | None:
        """Without an estimate, a pass has the same size on every device."""
        return None

    def pass_costs(self, device: torch.device) -> PassCosts:
        return PassCosts() if device.type == "cpu" else PassCosts(extra_pass=2000)
