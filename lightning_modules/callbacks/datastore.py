"""Building the datastores and their indexes, in a `trainer.predict` pass over the training split."""

import logging
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

from datamodules.batch import Batch
from datamodules.datamodule import DialogueData
from lightning_modules import ranks
from lightning_modules.backbones.backbone import TokenStates
from lightning_modules.callbacks.batch_pass import BatchPass
from lightning_modules.callbacks.progress import progress_bar
from retort_core.files import remove
from retrieval.datastore import Datastore, Provenance, ShardWriter
from retrieval.indexing import index_store
from retrieval.settings import KnnSettings

log = logging.getLogger(__name__)


class BuildDatastores(BatchPass):
    """Each process streams its entries to a shard per language; the first then joins and indexes them.

    With `extend`, the entries are added to the stores that are there.
    """

    def __init__(
        self,
        folder: Path,
        data: DialogueData,
        settings: KnnSettings,
        provenance: Provenance,
        *,
        extend: bool = False,
    ) -> None:
        self.extend = extend
        self.folder, self.data, self.settings, self.provenance = folder, data, settings, provenance
        self.shard_folder = folder / ".shards"

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ranks.on_first(lambda: remove(self.shard_folder))
        self.shards = {
            language: ShardWriter(
                self.shard_folder / f"{language}-{trainer.global_rank}", self.settings.key_dtype
            )
            for language in self.data.settings.response_languages
        }

    def take(self, trainer: Trainer, outputs: TokenStates, batch: Batch) -> None:
        assert batch.language is not None
        examples = self.data.examples["train"]
        row, position = batch.forward.target.mask.cpu().numpy().nonzero()
        rows = batch.rows[row]
        origins = np.stack(
            [examples.task[rows], examples.dialogue[rows], examples.turn[rows], position], axis=1
        )
        self.shards[batch.language].add(batch.number, outputs.keys, outputs.tokens, origins)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        shards = ranks.gather(self.shards)
        ranks.on_first(
            lambda: self._finish(shards, pl_module.device, trainer.progress_bar_callback is not None)
        )

    def _finish(
        self, shards: list[dict[str, ShardWriter]], device: torch.device, show_progress: bool
    ) -> None:
        split = self.data.corpus.hashes["train"]
        for language in self.shards:
            own, folder = [of_rank[language] for of_rank in shards], self.folder / language
            nothing_new = not any(shard.chunks for shard in own)
            # A run that was stopped here may have extended some of its stores already.
            if self.extend and (nothing_new or Datastore(folder).manifest["split"] == split):
                continue
            store = Datastore.merge(folder, own, self.provenance, split, extend=self.extend)
            build_index(store, self.settings, device, show_progress)
        remove(self.shard_folder)


def build_index(store: Datastore, settings: KnnSettings, device: torch.device, show_progress: bool) -> None:
    language = store.folder.name
    with progress_bar(f"Indexing {language}", len(store), show_progress) as advance:
        index_store(store, settings, device, advance)
    index = store.manifest["index"]
    recall = f", recall@{index['recall']['k']} {index['recall']['value']:.2f}" if "recall" in index else ""
    log.info("Datastore %s: %s keys, index %s%s.", language, f"{len(store):,}", index["factory"], recall)
