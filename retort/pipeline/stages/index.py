"""The stages that store a key for each training token, and index those keys."""

from functools import partial
from typing import TYPE_CHECKING

from retort.run.run import Run
from retort.run.stage import Stage
from retrieval.settings import INDEX_KEYS, STORE_KEYS

if TYPE_CHECKING:
    from lightning_modules.knn.datastores import Datastores


def datastores(run: Run) -> "Datastores":
    from lightning_modules.knn.datastores import Datastores

    model = run.model
    return Datastores(run.folder.datastores, model.generator, model.data, run.config.knn, model.provenance)


class StoreKeys(Stage):
    name = "datastore"
    settings: tuple[str, ...] = (*(f"knn.{key}" for key in STORE_KEYS), "seed", "trainer.precision")
    splits: tuple[str, ...] = ("trained",)
    # The manifest describes the index too, which the next stage keeps if it is the one that is wanted.
    writes = (
        "datastore/*/manifest.json",
        "datastore/*/*.bin",
        "datastore/*/*.safetensors",
        "datastore/*/index.faiss",
    )
    revision = 2
    distributed = True

    def tolerates(self, key: str, run: Run) -> bool:
        return key == "trainer.precision"

    def run(self, run: Run) -> None:
        from retort.pipeline.stages.batches import each_batch

        datastores(run).store(partial(each_batch, run, "Storing keys"), run.model.device)


class AddKeys(StoreKeys):
    """Of the dialogues that `retort add` brought. The model reads only those that the stores lack."""

    name = "add"
    settings = ()
    splits = ("train",)
    needs = ("datastore",)

    def run(self, run: Run) -> None:
        from retort.pipeline.stages.batches import each_batch

        datastores(run).extend(partial(each_batch, run, "Storing new keys"), run.model.device)


class Index(Stage):
    name = "index"
    settings = tuple(f"knn.{key}" for key in INDEX_KEYS)
    splits = ("valid",)  # which recall is measured on
    revision = 2
    writes = ("datastore/*/manifest.json",)

    def __init__(self, stores: list[Stage]) -> None:
        self.needs = [stage.name for stage in stores]

    def tolerates(self, key: str, run: Run) -> bool:
        return key != "knn.index"

    def run(self, run: Run) -> None:
        model = run.model
        datastores(run).index(model.device, model.computing, run.config.trainer.enable_progress_bar)
