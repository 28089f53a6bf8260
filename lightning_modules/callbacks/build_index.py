"""The callback that builds the datastores when fit ends."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback, Trainer

from datamodules.batch import Batch
from datamodules.loaders import SplitLoader
from lightning_modules.knn.datastores import Datastores
from lightning_modules.knn.knn_chat import keyed
from lightning_modules.training import ranks
from retrieval.datastore import Provenance
from retrieval.indexing import check_index
from retrieval.settings import KnnSettings


class BuildIndex(Callback):
    """When fit ends, writes a datastore and its `index.faiss` for each response language.

    The keys come from the weights that the method has then. Under DDP, the devices share the work.

    Args:
        folder: Each language gets a folder in it, which replaces any earlier one.
        settings: The `knn` settings, of which those of the keys and of the index count.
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
        _, key_layer = keyed(generator, self.settings.key_layer)
        provenance = Provenance(_state_hash(generator), data.tokenizer.fingerprint, key_layer)
        stores = Datastores(self.folder, generator, data, self.settings, provenance)

        def each_batch(step: Callable[[Batch], None], batches: SplitLoader) -> None:
            for batch in (batch for batch in batches if not batch.filler):
                with torch.no_grad(), computing():
                    step(move_data_to_device(batch, device))

        stores.store(each_batch, device)
        ranks.on_first(lambda: stores.index(device, computing, least="Flat"))
        pl_module.to(home)
        for module, training in modes.items():
            module.training = training


def _state_hash(module: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in module.parameters():
        digest.update(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
