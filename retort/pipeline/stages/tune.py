"""The stages that choose kNN's and a reranker's values on validation data."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_modules.inference.reranker import Trial
from lightning_modules.training import ranks
from retort.run.run import Run
from retort.run.scoring import answered
from retort.run.stage import Stage
from retort.run.system import Wrapper, stages_of
from retort_core.files import write_json
from retrieval.settings import INDEX_KEYS, STORE_KEYS

if TYPE_CHECKING:
    from retrieval.mixing import Mixer

log = logging.getLogger(__name__)


class TuneKnn(Stage):
    name = "tune"
    splits = ("valid",)
    needs = ("index",)
    writes = ("datastore/*/tuning.json",)
    revision = 2
    distributed = True

    def __init__(self, system: Wrapper, make_mixer: Callable[[], "Mixer"]) -> None:
        self.make_mixer, self.files = make_mixer, system.files
        others = ("name", "enabled", *STORE_KEYS, *INDEX_KEYS)
        self.settings = [f"knn.{key}" for key in system.run.values["knn"] if key not in others]

    def tolerates(self, key: str, run: Run) -> bool:
        """A value that the mixer holds fixed takes the place of a tuned one."""
        from retrieval.interpolation import Interpolation

        mixer = self.make_mixer()
        return isinstance(mixer, Interpolation) and key.removeprefix("knn.") in mixer.fixed

    def run(self, run: Run) -> None:
        from lightning_modules.knn.tuning import tune_knn
        from retort.pipeline.stages.batches import each_batch
        from retort.pipeline.stages.index import datastores

        each = partial(each_batch, run, "Tuning kNN")
        tune_knn(datastores(run), self.make_mixer, each, run.model.device, run.model.computing)


class TuneReranker(Stage):
    revision = 2
    distributed = rounds = True

    def __init__(self, system: Wrapper) -> None:
        self.name, self.system = f"tune {system.name}", system
        self.settings = [key for layer in system.layers() for key in layer.settings]
        self.splits = sorted({"valid", *(split for layer in system.layers() for split in layer.splits)})
        self.files = {label: path for layer in system.layers() for label, path in layer.files.items()}
        self.needs = ["fit", *(stage.name for stage in stages_of(system.inner))]
        self.writes = (f"checkpoints/{system.name}.json",)

    def tolerates(self, key: str, run: Run) -> bool:
        return not key.startswith("rerank.")

    def run(self, run: Run) -> None:
        from retort.pipeline.stages.batches import map_batches
        from retort.run.devices import computing_in

        path, examples = run.folder.reranker_tuning(self.system.name), run.examples["valid"]
        system: Any = run.system(self.system.name)  # a Reranked, whose module imports this one
        reranker, n = system.reranker, run.config.rerank.candidates
        queries = run.queries("valid", run.divided.sample("valid", reranker.tune_examples, "novel"))
        if not queries:
            log.info("No validation example is novel, so the reranker has fixed settings.")
        in_batches = partial(map_batches, run, f"Tuning {system.name}")
        found = answered(system, queries, partial(system.candidates, n=n), in_batches, n)
        trials = [
            Trial(system.context_of(query), examples.response(query.number), candidates, query.task)
            for query, candidates in zip(queries, found, strict=True)
        ]
        with computing_in(run.precision, run.model.device):  # with gradients, which a reranker may learn by
            ranks.on_first(lambda: write_json(path, reranker.tune(trials)))
