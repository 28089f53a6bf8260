"""The callback that builds kNN-Chat's datastores and their indexes.

A datastore has an entry for each token of the training responses. The entry's key is the hidden state that
predicts the token. An index makes searching the keys fast.
"""

import logging
import os
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import Tensor

from lightning_modules.knn.datastores import DatastoreWriter
from lightning_modules.knn.generator import keyed
from lightning_modules.knn.key_encoder import KeyEncoder
from lightning_modules.training import ranks
from lightning_modules.training.progress import progress_bar
from retrieval.datastore import Datastore
from retrieval.index_choice import EXACT
from retrieval.indexing import check_index, index_store
from retrieval.recall import RECALL_QUERIES
from retrieval.settings import KnnSettings

log = logging.getLogger(__name__)

_RECALL_EXAMPLES = 128  # validation examples per task, used as queries to measure the index's recall


class BuildIndex(Callback):
    """Writes a datastore and its `index.faiss` for each response language when fit ends.

    The keys are computed with the model's weights at the end of fit. Under DDP, the devices share the work.
    `retort train` does not use the hooks. It calls `store_keys` and `index_keys` with the best checkpoint.

    Args:
        folder: The output folder. Each language gets a subfolder, which replaces any existing subfolder of
            that name.
        settings: The `knn` settings. Only the settings of the keys and of the index are used.
    """

    def __init__(self, folder: str | os.PathLike[str], settings: KnnSettings | None = None) -> None:
        self.folder, self.settings = Path(folder), settings or KnnSettings()

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        keyed(pl_module.configure_generator(), self.settings.key_layer)  # raises if it cannot provide keys
        check_index(self.settings, trainer.strategy.root_device)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.train_dataloader is None:  # limit_train_batches=0
            return
        modes, original_device = {module: module.training for module in pl_module.modules()}, pl_module.device
        generator = pl_module.to(trainer.strategy.root_device).eval().configure_generator()
        encoder = KeyEncoder.under_trainer(trainer, generator, trainer.train_dataloader.data, self.settings)
        self.store_keys(encoder)
        ranks.on_first(lambda: self.index_keys(encoder, smallest_index="Flat"))
        pl_module.to(original_device)
        for module, training in modes.items():
            module.training = training

    def store_keys(self, encoder: KeyEncoder) -> None:
        """Write a key for each token of the training responses. Every process calls this."""
        DatastoreWriter(self.folder, encoder).store()

    def add_keys(self, encoder: KeyEncoder) -> None:
        """Append the keys of dialogues that were added after training. Every process calls this."""
        DatastoreWriter(self.folder, encoder).extend()

    def index_keys(self, encoder: KeyEncoder, smallest_index: str = EXACT) -> None:
        """Index each datastore, in one process.

        With `knn.index=auto`, a datastore that is too small for an inverted-file (IVF) index gets the index
        type `smallest_index`.
        """
        for language in encoder.languages:
            store = Datastore(self.folder / language)
            held_out_keys = partial(_held_out_keys, encoder, store, language)
            with progress_bar(f"Indexing {language}", len(store), encoder.shows_progress) as advance:
                index_store(store, self.settings, encoder.device, held_out_keys, advance, smallest_index)
            log.info(
                "Datastore %s: %s training tokens. %s", language, f"{len(store):,}", _index_summary(store)
            )


def _index_summary(store: Datastore) -> str:
    index = store.manifest["index"]
    if index["factory"] == EXACT:
        return "They are searched exactly."
    if "recall" not in index:
        return f"Its faiss index is {index['factory']}."
    share, k = index["recall"]["value"], index["recall"]["k"]
    return f"Its faiss index ({index['factory']}) finds {share:.0%} of the {k} nearest neighbours."


def _held_out_keys(encoder: KeyEncoder, store: Datastore, language: str) -> Tensor:
    """Return an evenly spaced sample of validation keys, as queries to measure the index's recall."""
    keys = encoder.keys("valid", encoder.data.divided.sample("valid", _RECALL_EXAMPLES), language)
    return store.transformed(keys[:: -(-len(keys) // RECALL_QUERIES)].float())
