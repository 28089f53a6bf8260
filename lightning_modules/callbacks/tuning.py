"""Tuning kNN-Chat, in a `trainer.predict` pass over validation examples."""

import logging
from dataclasses import asdict
from pathlib import Path

import numpy as np
from lightning.pytorch import LightningModule, Trainer

from datamodules.batch import Batch
from datamodules.datamodule import DialogueData
from lightning_modules import ranks
from lightning_modules.backbones.backbone import Backbone, TokenStates
from lightning_modules.callbacks.batch_pass import BatchPass
from retort_core.files import write_json
from retrieval.datastore import FORMAT, Datastore, Provenance
from retrieval.indexing import open_search
from retrieval.retriever import TUNING_FILE, tune_weighing
from retrieval.search import Neighbours, Search
from retrieval.settings import KnnSettings
from retrieval.tuning import Evidence, untuned

log = logging.getLogger(__name__)


class TuneKnn(BatchPass):
    """Searches once for each validation token, then chooses each language's weighing from the results."""

    def __init__(
        self,
        backbone: Backbone,
        folder: Path,
        data: DialogueData,
        settings: KnnSettings,
        provenance: Provenance,
    ) -> None:
        self.backbone, self.settings = backbone, settings
        self.stores = {
            name: Datastore(folder / name, provenance) for name in data.settings.response_languages
        }
        for store in self.stores.values():
            store.refuse_own_split(data.corpus.hashes["valid"])
        self.subset = settings.tune_on
        most = settings.tune_examples if data.divided.can_choose_on(self.subset) else 0
        self.rows: np.ndarray = data.divided.sample("valid", most, self.subset)
        self.searches: dict[str, Search] = {}
        self.evidence: dict[str, dict[int, Evidence]] = {language: {} for language in self.stores}

    def take(self, trainer: Trainer, outputs: TokenStates, batch: Batch) -> None:
        assert batch.language is not None
        if batch.language not in self.searches:
            store = self.stores[batch.language]
            self.searches = {batch.language: open_search(store, self.settings, outputs.keys.device)}
        k = self.settings.within(len(self.stores[batch.language])).most_neighbours
        neighbours = self.searches[batch.language](outputs.keys, k)
        with trainer.precision_plugin.forward_context():
            log_probabilities = self.backbone.logits(outputs.final).log_softmax(dim=1)
        self.evidence[batch.language][batch.number] = Evidence(
            Neighbours(*(column.cpu() for column in neighbours)),
            outputs.tokens.cpu(),
            log_probabilities.gather(1, outputs.tokens[:, None])[:, 0].cpu(),
        )

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.searches.clear()
        evidence = ranks.gather(self.evidence)
        ranks.on_first(lambda: self._tune(evidence) if len(self.rows) else self._fix())

    def _fix(self) -> None:
        for store in self.stores.values():
            chosen = asdict(untuned(self.settings, len(store)))
            write_json(store.folder / TUNING_FILE, {"format": FORMAT, "subset": None, "chosen": chosen})
        log.info("Too few validation examples are %s to tune on, so kNN has fixed settings.", self.subset)

    def _tune(self, of_ranks: list[dict[str, dict[int, Evidence]]]) -> None:
        for language, store in self.stores.items():
            parts = {number: part for of_rank in of_ranks for number, part in of_rank[language].items()}
            evidence = Evidence.join([parts[number] for number in sorted(parts)])
            tuning = tune_weighing(store.folder, evidence, self.settings.within(len(store)), self.subset)
            chosen = ", ".join(f"{key} {value:g}" for key, value in tuning.get("chosen", {}).items())
            log.info(
                "kNN %s: %s; perplexity %.1f to %.1f (validation, %s).",
                language,
                chosen or "Meta-k",
                tuning["model_perplexity"],
                tuning["perplexity"],
                self.subset,
            )
            if self.settings.weight is None and tuning.get("chosen", {}).get("weight") == 0:
                log.info("At weight 0 the %s datastore changes no reply. knn.weight sets another.", language)
