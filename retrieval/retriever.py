"""A store, its search and a mixer: all that decoding needs for one language."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from retort_core.files import read_versioned_json
from retrieval.datastore import Datastore, Provenance
from retrieval.indexing import open_search
from retrieval.mixing import Mixer, mixed, placed
from retrieval.neighbours import Neighbours
from retrieval.search import Search
from retrieval.settings import KnnSettings
from retrieval.tuning import TUNING_FILE, TUNING_FORMAT


@dataclass
class Retriever:
    store: Datastore
    search: Search
    mixer: Mixer

    @classmethod
    def open(
        cls, folder: Path, provenance: Provenance, settings: KnnSettings, mixer: Mixer, device: torch.device
    ) -> "Retriever":
        store = Datastore(folder, provenance)
        if mixer.needs_tuning:
            mixer.load(read_versioned_json(folder / TUNING_FILE, TUNING_FORMAT))
        return cls(store, open_search(store, settings, device), placed(mixer, device))

    def neighbours(self, states: Tensor) -> Neighbours:
        """Of the model's `states` (rows, width). A huge k is cut to the store's size."""
        return self.search(self.store.transformed(states), min(self.mixer.k, max(len(self.store), 1024)))

    def __call__(self, logits: Tensor, states: Tensor) -> Tensor:
        """Mix their neighbours into `logits` (rows, vocabulary)."""
        return logits if self.mixer.is_idle else mixed(self.mixer, logits, self.neighbours(states))
