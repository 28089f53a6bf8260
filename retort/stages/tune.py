"""The stages that choose kNN's and a reranker's values on validation data."""

import logging
from functools import partial

from lightning_modules import ranks
from lightning_modules.inference.reranker import Trial
from retort.run.run import Run
from retort.run.scoring import answered
from retort.run.stage import Stage
from retort.run.system import Wrapper, stages_of
from retort_core.files import write_json

log = logging.getLogger(__name__)

_FIXED_VALUES = ("knn.k", "knn.weight", "knn.temperature")


class TuneKnn(Stage):
    name = "tune"
    settings = (*_FIXED_VALUES, "knn.adaptive", "knn.tune_on", "knn.tune_examples")
    splits = ("valid",)
    needs = ("index",)
    writes = ("datastore/*/tuning.json",)
    distributed = True

    def tolerates(self, key: str, run: Run) -> bool:
        """A fixed value can take the place of a tuned one, but not the reverse, nor one of Meta-k's."""
        knn = run.values["knn"]
        return key in _FIXED_VALUES and not knn["adaptive"] and knn[key.removeprefix("knn.")] is not None

    def run(self, run: Run) -> None:
        from lightning_modules.knn_tuning import tune_knn
        from retort.stages.batches import each_batch
        from retort.stages.index import datastores

        tune_knn(datastores(run), partial(each_batch, run, "Tuning kNN"))


class TuneReranker(Stage):
    splits = ("valid",)
    distributed = rounds = True

    def __init__(self, system: Wrapper) -> None:
        self.name, self.system = f"tune {system.name}", system
        self.settings = [key for layer in system.layers() for key in layer.settings]
        self.files = {label: path for layer in system.layers() for label, path in layer.files.items()}
        self.needs = ["fit", *(stage.name for stage in stages_of(system.inner))]
        self.writes = (f"checkpoints/{system.name}.json",)

    def tolerates(self, key: str, run: Run) -> bool:
        return not key.startswith("rerank.")

    def run(self, run: Run) -> None:
        from retort.run.devices import computing_in
        from retort.stages.batches import map_batches

        path, examples = run.folder.reranker_tuning(self.system.name), run.examples["valid"]
        system, n = run.system(self.system.name), run.config.rerank.candidates
        reranker = system.reranker  # type: ignore[attr-defined]
        queries = run.queries("valid", run.divided.sample("valid", reranker.tune_examples, "novel"))
        if not queries:
            log.info("No validation example is novel, so the reranker has fixed settings.")
        in_batches = partial(map_batches, run, f"Tuning {system.name}")
        found = answered(system, queries, partial(system.candidates, n=n), in_batches, n)
        trials = [
            Trial(list(examples.past(query.number)), examples.response(query.number), candidates, query.task)
            for query, candidates in zip(queries, found, strict=True)
        ]
        with computing_in(run.precision, run.model.device):  # with gradients, which a reranker may learn by
            ranks.on_first(lambda: write_json(path, reranker.tune(trials)))
