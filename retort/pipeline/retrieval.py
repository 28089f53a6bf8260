"""The stages that make a run's datastores, index them and tune their use."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback
from torch import Tensor

from datamodules.audit.audited import AuditedCorpus
from datamodules.batch import Batch
from datamodules.datamodule import DialogueData
from datamodules.loaders import SplitLoader
from lightning_modules import ranks
from lightning_modules.backbones.backbone import TokenStates
from lightning_modules.callbacks.datastore import BuildDatastores
from lightning_modules.callbacks.progress import progress_bar
from lightning_modules.callbacks.tuning import TuneKnn
from lightning_modules.inference.seeding import seeded
from lightning_modules.knn_chat import keyed
from retort.run.devices import computing_in
from retort.run.opened import OpenedRun
from retort_core.errors import UserError
from retrieval.datastore import Datastore
from retrieval.indexing import index_store, is_indexed
from retrieval.recall import RECALL_QUERIES
from retrieval.settings import KnnSettings

log = logging.getLogger(__name__)

_RECALL_EXAMPLES = 128

Predict = Callable[[str, Callable[[Batch], Any], Callback, SplitLoader], None]


class RetrievalStages:
    def __init__(self, run: OpenedRun, data: DialogueData, device: torch.device, predict: Predict) -> None:
        self.run, self.data, self.device, self.predict = run, data, device, predict
        self.stores, self.settings = run.folder.datastores, run.config.knn
        self.languages = run.config.data.response_languages
        self.backbone = keyed(run.generator, self.settings.key_layer)
        refuse_repeated_split(data.corpus, self.settings)

    def stages(self, stored_dialogues: int | None) -> dict[str, Callable[[], None]]:
        """`stored_dialogues` counts those in the stores that this run took over, if it adds others."""
        stages: dict[str, Callable[[], None]] = {"datastore": self._build}
        if stored_dialogues is not None:
            stages["add"] = partial(self._extend, stored_dialogues)
        stages["index"] = lambda: ranks.on_first(self._update_indexes)
        return stages | ({"tune": self._tune} if self.settings.needs_tuning else {})

    def _states(self, batch: Batch) -> TokenStates:
        return self.backbone.token_states(batch.forward, self.settings.key_layer)

    def _build(self) -> None:
        callback = BuildDatastores(self.stores, self.data, self.settings, self.run.provenance)
        self.predict("Storing keys", self._states, callback, self.data.batches("train"))

    def _extend(self, stored_dialogues: int) -> None:
        manifests = [self.stores / language / "manifest.json" for language in self.languages]
        if not ranks.on_first(lambda: all(path.exists() for path in manifests)):
            self._build()  # the run was killed just as one store replaced another
            return
        rows = np.flatnonzero(self.data.examples["train"].dialogue >= stored_dialogues)
        callback = BuildDatastores(self.stores, self.data, self.settings, self.run.provenance, extend=True)
        self.predict("Storing new keys", self._states, callback, self.data.batches("train", rows))

    def _update_indexes(self) -> None:
        """A store that came from another run keeps an index that fits."""
        for language in self.languages:
            store = Datastore(self.stores / language)
            store.refuse_own_split(self.data.corpus.hashes["test"])
            if not is_indexed(store, self.settings):
                self._index(store, language)

    def _index(self, store: Datastore, language: str) -> None:
        shown = self.run.config.trainer.enable_progress_bar
        with progress_bar(f"Indexing {language}", len(store), shown) as advance:
            index_store(store, self.settings, self.device, partial(self._held_out_keys, language), advance)
        index = store.manifest["index"]
        recall = (
            f", recall@{index['recall']['k']} {index['recall']['value']:.2f}" if "recall" in index else ""
        )
        log.info("Datastore %s: %s keys, index %s%s.", language, f"{len(store):,}", index["factory"], recall)

    @torch.no_grad()
    def _held_out_keys(self, language: str) -> Tensor:
        """Of a few validation examples."""
        config, rows = self.run.config, self.data.divided.sample("valid", _RECALL_EXAMPLES)
        batches = [own for own in self.data.batches("valid", rows).share(0, 1) if own.language == language]
        self.run.modules.to(self.device)
        with computing_in(config.trainer.precision, self.device), seeded(self.device, config.seed):
            keys = torch.cat([self._states(move_data_to_device(own, self.device)).keys for own in batches])
        return keys[:: -(-len(keys) // RECALL_QUERIES)].float()

    def _tune(self) -> None:
        callback = TuneKnn(self.backbone, self.stores, self.data, self.settings, self.run.provenance)
        self.predict("Tuning kNN", self._states, callback, self.data.batches("valid", callback.rows))


def refuse_repeated_split(corpus: AuditedCorpus, knn: KnnSettings) -> None:
    for split in ["valid"] * knn.needs_tuning + ["test"] * knn.enabled:
        if corpus.hashes[split] == corpus.hashes["train"]:
            raise UserError(
                f"The {split} split is the training split, so each kNN query would find itself. "
                "Hold out other dialogues, or set knn=none."
            )
