"""A store, its search and a weighing: all that decoding needs for one language."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from retort_core.files import read_versioned_json, write_json
from retrieval.datastore import FORMAT, Datastore, Provenance
from retrieval.indexing import open_search
from retrieval.meta_k import MetaK, train_meta_k
from retrieval.mixing import Interpolation, Weighing, mix
from retrieval.search import Search
from retrieval.settings import KnnSettings
from retrieval.tuning import Evidence, tune

TUNING_FILE = "tuning.json"


@dataclass
class Retriever:
    store: Datastore
    search: Search
    weighing: Weighing

    @classmethod
    def open(
        cls, folder: Path, provenance: Provenance, settings: KnnSettings, device: torch.device
    ) -> "Retriever":
        store = Datastore(folder, provenance)
        weighing = load_weighing(folder, settings.within(len(store)), device)
        return cls(store, open_search(store, settings, device), weighing)

    def __call__(self, logits: Tensor, keys: Tensor) -> Tensor:
        """Mix the neighbours of `keys` (rows, width) into `logits` (rows, vocabulary)."""
        if isinstance(self.weighing, Interpolation) and self.weighing.weight == 0:
            return logits
        return mix(logits, self.search(keys, self.weighing.k), self.weighing)


def load_weighing(folder: Path, settings: KnnSettings, device: torch.device) -> Weighing:
    values: dict[str, Any] = {"k": settings.k, "weight": settings.weight, "temperature": settings.temperature}
    fixed = {name: value for name, value in values.items() if value is not None}
    if fixed == values:
        return Interpolation(**fixed)
    tuning = read_versioned_json(folder / TUNING_FILE, FORMAT)
    if "meta_k" in tuning:
        return MetaK.from_json(tuning["meta_k"]).to(device)
    return Interpolation(**tuning["chosen"] | fixed)


def tune_weighing(folder: Path, evidence: Evidence, settings: KnnSettings, subset: str) -> dict:
    """Choose how to weigh neighbours, and write that beside the store with the figures behind it."""
    interpolation, details = tune(evidence, settings)
    weighing: Weighing = interpolation
    if settings.adaptive:
        network = train_meta_k(evidence, settings.most_neighbours, interpolation.temperature)
        weighing, details = network, {"meta_k": network.to_json()}
    tuning = {
        "format": FORMAT,
        "subset": subset,
        "tokens": len(evidence.gold),
        "model_perplexity": evidence.model_perplexity,
        "perplexity": evidence.perplexity(weighing),
        **details,
    }
    write_json(folder / TUNING_FILE, tuning)
    return tuning
