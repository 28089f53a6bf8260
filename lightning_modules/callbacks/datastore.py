"""Building the datastores, in a `trainer.predict` pass over the training split."""

from pathlib import Path

import numpy as np
from lightning.pytorch import LightningModule, Trainer

from datamodules.batch import Batch
from datamodules.datamodule import DialogueData
from lightning_modules import ranks
from lightning_modules.backbones.backbone import TokenStates
from lightning_modules.callbacks.batch_pass import BatchPass
from retort_core.files import remove
from retrieval.datastore import Datastore, Provenance, ShardWriter
from retrieval.settings import KnnSettings


class BuildDatastores(BatchPass):
    """Each process streams its entries to a shard per language; the first then joins them.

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
        ranks.on_first(lambda: self._finish(shards))

    def _finish(self, shards: list[dict[str, ShardWriter]]) -> None:
        split = self.data.corpus.hashes["train"]
        for language in self.shards:
            own, folder = [of_rank[language] for of_rank in shards], self.folder / language
            nothing_new = not any(shard.chunks for shard in own)
            # A run that was stopped here may have extended some of its stores already.
            if self.extend and (nothing_new or Datastore(folder).manifest["split"] == split):
                continue
            Datastore.merge(folder, own, self.provenance, split, extend=self.extend)
        remove(self.shard_folder)
