"""The stages that build kNN's datastore and its index, through the `BuildIndex` callback.

The datastore holds a key for each token of the training responses. A key is the hidden state from which
the model predicts that token.
"""

from functools import partial

from lightning_modules.callbacks import BuildIndex
from lightning_modules.knn.key_encoder import KeyEncoder
from retort.pipeline.devices import advising_on_memory
from retort.pipeline.loaded_model import computing_in, loaded_model
from retort.run.diagnostics import publish_recall
from retort.run.publishing import Scores
from retort.run.run import Run
from retort.run.stage import Stage
from retrieval.settings import INDEX_KEYS, STORE_KEYS


def key_encoder(run: Run) -> KeyEncoder:
    """Return the key encoder for the run's best checkpoint."""
    model, shows_progress = loaded_model(run), run.config.trainer.enable_progress_bar
    precision = partial(computing_in, run.precision, model.device)
    return KeyEncoder(
        model.generator, model.data, run.config.knn, model.provenance, model.device, precision, shows_progress
    )


def _builder(run: Run) -> BuildIndex:
    return BuildIndex(run.folder.datastores, run.config.knn)


class StoreKeys(Stage):
    name = "datastore"
    settings: tuple[str, ...] = (*(f"knn.{key}" for key in STORE_KEYS), "seed", "trainer.precision")
    splits: tuple[str, ...] = ("trained",)  # the training split, without dialogues from `retort add`
    # index.faiss comes from the index stage, but manifest.json describes it, so another run must reuse both
    # files together. That run's index stage keeps index.faiss if it was built with the same settings.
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
        with advising_on_memory(run, "Storing keys", loaded_model(run).costs):
            _builder(run).store_keys(key_encoder(run))


class AddKeys(StoreKeys):
    """Stores keys for the dialogues from `retort add`, without encoding the other dialogues again."""

    name = "add"
    settings = ()
    splits = ("train",)
    needs = ("datastore",)

    def run(self, run: Run) -> None:
        with advising_on_memory(run, "Storing new keys", loaded_model(run).costs):
            _builder(run).add_keys(key_encoder(run))


class Index(Stage):
    name = "index"
    settings = tuple(f"knn.{key}" for key in INDEX_KEYS)
    splits = ("valid",)  # for measuring recall
    revision = 2
    writes = ("datastore/*/manifest.json",)

    def __init__(self, stores: list[Stage]) -> None:
        self.needs = [stage.name for stage in stores]

    def tolerates(self, key: str, run: Run) -> bool:
        """Allow changes to how the index is searched, which need no new index."""
        return key != "knn.index"

    def run(self, run: Run) -> None:
        _builder(run).index_keys(key_encoder(run))

    def publish(self, run: Run, scores: Scores) -> None:
        publish_recall(run, scores)
