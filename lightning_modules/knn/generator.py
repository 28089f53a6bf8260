"""kNN-Chat's decoding (Liu et al., 2023), which mixes a backbone's distribution with the kNN distribution.

The backbone is the trained language model. A datastore holds each token of the training responses, keyed by
the hidden state that predicts that token. The kNN distribution is over the tokens whose keys are nearest to
the current hidden state. A mixer combines it with the backbone's distribution.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from datamodules.batch import Batch
from lightning_modules.backbones.backbone import Backbone
from lightning_modules.inference.generator import Generator, Hypothesis
from lightning_modules.settings import DecodeSettings
from retort_core.errors import UserError, require_choice
from retrieval.datastore import Datastore, Provenance
from retrieval.indexing import open_search
from retrieval.mixing import Mixer, mixed, placed
from retrieval.neighbours import Neighbours
from retrieval.search import Search
from retrieval.settings import KnnSettings

_TOKENS_PER_SEARCH = 1024


def keyed(generator: Generator, key_layer: str) -> tuple[Backbone, str]:
    """Return the generator as a Backbone, and the layer that provides its kNN keys, with `auto` resolved.

    Raises a UserError if the generator cannot provide keys from `key_layer`.
    """
    if not isinstance(generator, Backbone):
        raise UserError(
            f"kNN-Chat needs a hidden state for each token, but {type(generator).__name__} is not a "
            "Backbone. Set knn=none."
        )
    key_layer = generator.best_key_layer if key_layer == "auto" else key_layer
    require_choice(f"For {type(generator).__name__}, knn.key_layer", key_layer, generator.key_layers)
    return generator, key_layer


@dataclass
class Retriever:
    """One language's datastore, with its nearest-neighbour search and its mixer."""

    store: Datastore
    search: Search
    mixer: Mixer

    def neighbours(self, states: Tensor) -> Neighbours:
        """Find the neighbours of the model's `states` (rows, width).

        The mixer's k is lowered only if it exceeds both the datastore's size and 1,024.
        """
        return self.search(self.store.transformed(states), min(self.mixer.k, max(len(self.store), 1024)))

    def __call__(self, logits: Tensor, states: Tensor) -> Tensor:
        """Mix the neighbours of `states` into `logits` (rows, vocabulary)."""
        return logits if self.mixer.is_idle else mixed(self.mixer, logits, self.neighbours(states))


class KnnGenerator(Generator):
    """Mixes a backbone with the datastore of each batch's response language, if that language has one."""

    def __init__(
        self,
        generator: Generator,
        open_retriever: Callable[[str, torch.device], Retriever | None],
        key_layer: str,
    ) -> None:
        super().__init__()
        self.backbone, self.key_layer = keyed(generator, key_layer)
        self._open_retriever = open_retriever
        self._open: dict[str, Retriever | None] = {}

    @classmethod
    def over_stores(
        cls,
        generator: Generator,
        folder: Path,
        provenance: Provenance,
        settings: KnnSettings,
        mixers: Mapping[str, Mixer],
    ) -> "KnnGenerator":
        """Build a generator over the datastores in `folder`. `mixers` holds tuned mixers by language."""

        def open_retriever(language: str, device: torch.device) -> Retriever | None:
            if language not in mixers:
                return None
            store = Datastore(folder / language, provenance)
            return Retriever(store, open_search(store, settings, device), placed(mixers[language], device))

        return cls(generator, open_retriever, settings.key_layer)

    def retriever(self, batch: Batch) -> Retriever | None:
        """Return the retriever for the batch's response language, or None if it has no datastore."""
        if batch.language is None:
            raise ValueError("kNN-Chat needs batches whose responses share a language.")
        if batch.language not in self._open:
            # Batches arrive task by task, so only one language's index needs to be in memory.
            self._open.clear()
            self._open[batch.language] = self._open_retriever(batch.language, batch.forward.source.ids.device)
        return self._open[batch.language]

    def candidates(self, batch: Batch, decode: DecodeSettings, n: int) -> list[list[Hypothesis]]:
        return self.backbone.search(batch.forward, decode, n, self.retriever(batch), self.key_layer)

    @property
    def streams_tokens(self) -> bool:
        return True

    def score(self, batch: Batch) -> Tensor:
        states = self.backbone.token_states(batch.forward, self.key_layer)
        retriever, losses = self.retriever(batch), []
        for keys, final, tokens in zip(*(part.split(_TOKENS_PER_SEARCH) for part in states), strict=True):
            logits = self.backbone.logits(final)
            losses.append(
                cross_entropy(retriever(logits, keys) if retriever else logits, tokens, reduction="none")
            )
        return -batch.forward.target.row_sums(torch.cat(losses))
