"""kNN-Chat (Liu et al., 2023): a backbone whose next-token distribution is mixed with a datastore's."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from datamodules.batch import Batch
from lightning_modules.backbones.backbone import Backbone
from lightning_modules.inference.generator import Generator, Hypothesis
from lightning_modules.settings import DecodeSettings
from retort_core.errors import UserError, require_choice
from retrieval.retriever import Retriever


def keyed(generator: Generator, key_layer: str) -> Backbone:
    """The generator, provided that it has kNN keys."""
    if not isinstance(generator, Backbone):
        raise UserError(
            f"kNN-Chat needs a state for each token, and {type(generator).__name__} is not a Backbone. "
            "Set knn=none."
        )
    require_choice(f"For {type(generator).__name__}, knn.key_layer", key_layer, generator.key_layers)
    return generator


class KnnChat(Generator):
    """Each batch uses the datastore of its responses' language."""

    def __init__(
        self, generator: Generator, open_retriever: Callable[[str, torch.device], Retriever], key_layer: str
    ) -> None:
        super().__init__()
        self.backbone, self.key_layer = keyed(generator, key_layer), key_layer
        self._open_retriever = open_retriever
        self._open: dict[str, Retriever] = {}

    def retriever(self, batch: Batch) -> Retriever:
        if batch.language is None:
            raise ValueError("kNN-Chat needs batches whose responses share a language.")
        if batch.language not in self._open:
            # Batches come task by task, so memory need hold only one language's index.
            self._open.clear()
            self._open[batch.language] = self._open_retriever(batch.language, batch.forward.source.ids.device)
        return self._open[batch.language]

    def candidates(self, batch: Batch, decode: DecodeSettings, n: int) -> list[list[Hypothesis]]:
        return self.backbone.search(batch.forward, decode, n, self.retriever(batch), self.key_layer)

    def score(self, batch: Batch) -> Tensor:
        states = self.backbone.token_states(batch.forward, self.key_layer)
        logits = self.retriever(batch)(self.backbone.logits(states.final), states.keys)
        return -batch.forward.target.row_sums(cross_entropy(logits, states.tokens, reduction="none"))
