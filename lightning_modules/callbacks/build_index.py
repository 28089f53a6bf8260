"""Storing a key for each training token, and indexing those keys."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback, Trainer

from datamodules.batch import Batch
from datamodules.datamodule import DialogueData
from datamodules.loaders import SplitLoader
from lightning_modules import ranks
from lightning_modules.backbones.backbone import TokenStates
from lightning_modules.callbacks.progress import progress_bar
from lightning_modules.inference.generator import Generator
from lightning_modules.inference.seeding import seeded
from lightning_modules.knn_chat import keyed
from retort_core.files import remove
from retrieval.datastore import Datastore, Provenance, ShardWriter
from retrieval.index_choice import EXACT
from retrieval.indexing import check_index, index_store
from retrieval.recall import RECALL_QUERIES
from retrieval.settings import KnnSettings

log = logging.getLogger(__name__)

_RECALL_EXAMPLES = 128

# Calls a function on each of this process's batches, on its device.
EachBatch = Callable[[Callable[[Batch], None], SplitLoader], None]


class BuildIndex(Callback):
    """When fit ends, writes a datastore and its `index.faiss` for each response language.

    The keys come from the weights that the method has then. Under DDP, the devices share the work.

    Args:
        folder: Each language gets a folder in it, which replaces any earlier one.
        settings: The `knn` settings, of which `index`, `probes`, `rerank`, `key_layer` and `key_dtype` count.
    """

    def __init__(self, folder: str | os.PathLike[str], settings: KnnSettings | None = None) -> None:
        self.folder, self.settings = Path(folder), settings or KnnSettings()

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        keyed(pl_module.configure_generator(), self.settings.key_layer)
        check_index(self.settings, trainer.strategy.root_device)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.train_dataloader is None:  # limit_train_batches=0
            return
        data = trainer.train_dataloader.data
        device, computing = trainer.strategy.root_device, trainer.precision_plugin.forward_context
        modes, home = {module: module.training for module in pl_module.modules()}, pl_module.device
        generator = pl_module.to(device).eval().configure_generator()
        provenance = Provenance(_state_hash(generator), data.tokenizer.fingerprint, self.settings.key_layer)
        stores = Datastores(self.folder, generator, data, self.settings, provenance)

        def each_batch(step: Callable[[Batch], None], batches: SplitLoader) -> None:
            for batch in (batch for batch in batches if not batch.filler):
                with torch.no_grad(), computing():
                    step(move_data_to_device(batch, device))

        stores.store(each_batch)
        ranks.on_first(lambda: stores.index(device, computing, least="Flat"))
        pl_module.to(home)
        for module, training in modes.items():
            module.training = training


def _state_hash(module: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in module.parameters():
        digest.update(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Datastores:
    """One for each response language. Every process calls `store` and `extend`, and the first `index`."""

    def __init__(
        self,
        folder: Path,
        generator: Generator,
        data: DialogueData,
        settings: KnnSettings,
        provenance: Provenance,
    ) -> None:
        self.folder, self.data, self.settings, self.provenance = folder, data, settings, provenance
        self.backbone, self.languages = keyed(generator, settings.key_layer), data.settings.response_languages
        self.examples = data.examples["train"]
        self.is_added = np.array([bool(one.added) for one in self.examples.dialogues])[self.examples.dialogue]

    def states(self, batch: Batch) -> TokenStates:
        with seeded(batch.forward.prefix.device, self.data.seed, batch.number):
            return self.backbone.token_states(batch.forward, self.settings.key_layer)

    def store(self, each_batch: EachBatch) -> None:
        self._write(each_batch, np.flatnonzero(~self.is_added), extend=False)

    def extend(self, each_batch: EachBatch) -> None:
        """With the added dialogues that come after the last one in each store."""
        manifests = [self.folder / name / "manifest.json" for name in self.languages]
        if not ranks.on_first(lambda: all(map(Path.is_file, manifests))):
            self.store(each_batch)  # the run was killed just as one store replaced another
        last = ranks.on_first(
            lambda: {name: Datastore(self.folder / name).origins[:, 1].max() for name in self.languages}
        )
        is_new = (
            self.examples.dialogue
            > np.array([last[task.response] for task in self.examples.tasks])[self.examples.task]
        )
        self._write(each_batch, np.flatnonzero(self.is_added & is_new), extend=True)

    def _write(self, each_batch: EachBatch, rows: np.ndarray, extend: bool) -> None:
        """Each process streams its entries to a shard per language, and the first then joins them."""
        scratch, examples = self.folder / ".shards", self.examples
        ranks.on_first(lambda: remove(scratch))
        shards = {
            name: ShardWriter(scratch / f"{name}-{ranks.rank()}", self.settings.key_dtype)
            for name in self.languages
        }

        def add(batch: Batch) -> None:
            states, (row, position) = self.states(batch), batch.forward.target.mask.cpu().numpy().nonzero()
            columns = [
                column[batch.rows[row]] for column in (examples.task, examples.dialogue, examples.turn)
            ]
            origins = np.stack([*columns, position], axis=1)
            shards[str(batch.language)].add(batch.number, states.keys, states.tokens, origins)

        def merge(of_ranks: list[dict[str, ShardWriter]]) -> None:
            for name in self.languages:
                parts, split = [share[name] for share in of_ranks], self.data.corpus.hashes["train"]
                if any(part.chunks for part in parts):
                    Datastore.merge(self.folder / name, parts, self.provenance, split, extend=extend)
            remove(scratch)

        each_batch(add, self.data.batches("train", rows))
        gathered = ranks.gather(shards)
        ranks.on_first(lambda: merge(gathered))

    def index(
        self,
        device: torch.device,
        computing: Callable[[], AbstractContextManager[Any]],
        shows_progress: bool = False,
        least: str = EXACT,
    ) -> None:
        """`least` is what `auto` gives a store that is too small to gain from an index."""

        @torch.no_grad()
        def held_out_keys(language: str) -> torch.Tensor:
            loader = self.data.batches("valid", self.data.divided.sample("valid", _RECALL_EXAMPLES))
            batches = [batch for batch in loader.share(0, 1) if batch.language == language]
            with computing():
                keys = torch.cat([self.states(move_data_to_device(batch, device)).keys for batch in batches])
            return keys[:: -(-len(keys) // RECALL_QUERIES)].float()

        for language in self.languages:
            store = Datastore(self.folder / language)
            with progress_bar(f"Indexing {language}", len(store), shows_progress) as advance:
                index_store(store, self.settings, device, partial(held_out_keys, language), advance, least)
            index = store.manifest["index"]
            recall = (
                f", recall@{index['recall']['k']} {index['recall']['value']:.2f}" if "recall" in index else ""
            )
            log.info(
                "Datastore %s: %s keys, index %s%s.", language, f"{len(store):,}", index["factory"], recall
            )
