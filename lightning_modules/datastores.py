"""Storing a key for each training token, and indexing those keys."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device

from datamodules.batch import Batch
from datamodules.datamodule import DialogueData
from datamodules.loaders import SplitLoader
from lightning_modules import ranks
from lightning_modules.backbones.backbone import TokenStates
from lightning_modules.inference.generator import Generator
from lightning_modules.inference.seeding import seeded
from lightning_modules.key_transforms import fit_transform
from lightning_modules.knn_chat import keyed, stored_tasks
from lightning_modules.progress import progress_bar
from retort_core.files import remove
from retort_core.onednn import fastest_linears
from retrieval.datastore import Datastore, Provenance, ShardWriter
from retrieval.index_choice import EXACT
from retrieval.indexing import index_store
from retrieval.recall import RECALL_QUERIES
from retrieval.settings import KnnSettings

log = logging.getLogger(__name__)

_RECALL_EXAMPLES = 128

# Calls a function on each of this process's batches, on its device.
EachBatch = Callable[[Callable[[Batch], None], SplitLoader], None]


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
        self.backbone, self.key_layer = keyed(generator, settings.key_layer)
        self.examples = examples = data.examples["train"]
        tasks = stored_tasks(settings, data.settings)
        self.languages = list(dict.fromkeys(task.response for task in tasks))
        self.is_wanted = np.array([task in tasks for task in examples.tasks])[examples.task]
        self.is_added = np.array([bool(one.added) for one in examples.dialogues])[examples.dialogue]

    def states(self, batch: Batch) -> TokenStates:
        device = batch.forward.prefix.device
        with seeded(device, self.data.seed, batch.number), fastest_linears(self.backbone, device):
            return self.backbone.token_states(batch.forward, self.key_layer)

    def store(self, each_batch: EachBatch, device: torch.device) -> None:
        """A smaller `knn.dialogues` takes some of a larger one's dialogues."""
        dialogues, allowed = self.examples.dialogue, self.is_wanted & ~self.is_added
        sample = np.random.default_rng(self.data.seed).permutation(np.unique(dialogues[allowed]))
        rows = np.flatnonzero(allowed & np.isin(dialogues, sample[: self.settings.dialogues]))

        def save(states: Datastore, folder: Path) -> None:
            states.saved_as(folder, fit_transform(states, self.data, self.settings, device))

        self._write(each_batch, rows, save)

    def extend(self, each_batch: EachBatch, device: torch.device) -> None:
        """With the added dialogues that come after the last one in each store."""
        manifests = [self.folder / name / "manifest.json" for name in self.languages]
        if not ranks.on_first(lambda: all(map(Path.is_file, manifests))):
            self.store(each_batch, device)  # the run was killed just as one store replaced another
        last = ranks.on_first(
            lambda: {name: Datastore(self.folder / name).origins[:, 1].max() for name in self.languages}
        )
        is_new = (
            self.examples.dialogue
            > np.array([last.get(task.response, 0) for task in self.examples.tasks])[self.examples.task]
        )

        def save(states: Datastore, folder: Path) -> None:
            (earlier := Datastore(folder, self.provenance)).verify()
            states.saved_as(folder, earlier.transform, after=earlier)

        self._write(each_batch, np.flatnonzero(self.is_wanted & self.is_added & is_new), save)

    def _write(
        self, each_batch: EachBatch, rows: np.ndarray, save: Callable[[Datastore, Path], None]
    ) -> None:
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
                    save(Datastore.merge(scratch / name, parts, self.provenance, split), self.folder / name)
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
        def held_out_keys(store: Datastore, language: str) -> torch.Tensor:
            loader = self.data.batches("valid", self.data.divided.sample("valid", _RECALL_EXAMPLES))
            batches = [batch for batch in loader.share(0, 1) if batch.language == language]
            with computing():
                keys = torch.cat([self.states(move_data_to_device(batch, device)).keys for batch in batches])
            return store.transformed(keys[:: -(-len(keys) // RECALL_QUERIES)].float())

        for language in self.languages:
            store = Datastore(self.folder / language)
            with progress_bar(f"Indexing {language}", len(store), shows_progress) as advance:
                index_store(
                    store, self.settings, device, partial(held_out_keys, store, language), advance, least
                )
            index = store.manifest["index"]
            recall = (
                f", recall@{index['recall']['k']} {index['recall']['value']:.2f}" if "recall" in index else ""
            )
            log.info(
                "Datastore %s: %s keys, index %s%s.", language, f"{len(store):,}", index["factory"], recall
            )
