"""The stages that tune the hyperparameters of kNN and of a reranker on the validation set."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_modules.inference.reranker import Trial
from lightning_modules.knn.tuning import tune_knn
from lightning_modules.training import ranks
from retort.messages import as_notice
from retort.pipeline.devices import advising_on_memory
from retort.pipeline.loaded_model import computing_in, loaded_model
from retort.pipeline.stages.index import key_encoder
from retort.pipeline.stages.test import answer_queries
from retort.run.run import Run
from retort.run.stage import Stage
from retort.run.system import Wrapper, stages_of
from retort_core.files import write_json
from retrieval.interpolation import Interpolation
from retrieval.mixing import Mixer
from retrieval.settings import INDEX_KEYS, STORE_KEYS

log = logging.getLogger(__name__)


class TuneKnn(Stage):
    name = "tune"
    splits = ("valid",)
    needs = ("index",)
    writes = ("datastore/*/tuning.json",)
    revision = 2
    distributed = True

    def __init__(self, system: Wrapper, make_mixer: Callable[[], Mixer]) -> None:
        # A mixer combines the model's next-token distribution with that of the retrieved neighbours.
        self.make_mixer, self.files = make_mixer, system.files
        unrelated_keys = ("name", "enabled", *STORE_KEYS, *INDEX_KEYS)
        self.settings = [f"knn.{key}" for key in system.run.values["knn"] if key not in unrelated_keys]

    def tolerates(self, key: str, run: Run) -> bool:
        """Return whether `key` can change without retuning. A value that the user fixes needs no tuning."""
        mixer = self.make_mixer()
        return isinstance(mixer, Interpolation) and key.removeprefix("knn.") in mixer.fixed

    def run(self, run: Run) -> None:
        with advising_on_memory(run, "Tuning kNN", loaded_model(run).costs):
            tunings = tune_knn(run.folder.datastores, key_encoder(run), self.make_mixer)
        if ranks.rank() == 0:
            for language, tuning in tunings.items():
                write_json(run.folder.tuning(language), tuning)


class TuneReranker(Stage):
    revision = 2

    def __init__(self, system: Wrapper) -> None:
        self.name, self.system = f"tune {system.name}", system
        self.settings = [key for layer in system.layers() for key in layer.settings]
        self.splits = sorted({"valid", *(split for layer in system.layers() for split in layer.splits)})
        self.files = {label: path for layer in system.layers() for label, path in layer.files.items()}
        base = next(system.layers())
        self.distributed = self.depends_on_rounding = base.uses_model
        self.needs = [*base.needs, *(stage.name for stage in stages_of(system.inner))]
        self.writes = (f"checkpoints/{system.name}.json",)

    def tolerates(self, key: str, run: Run) -> bool:
        return not key.startswith("rerank.")

    def run(self, run: Run) -> None:
        path, examples = run.folder.reranker_tuning(self.system.name), run.examples["valid"]
        system: Any = run.system(self.system.name)  # importing its class, `Reranked`, would be circular
        reranker, n = system.reranker, run.config.rerank.candidates
        queries = run.queries("valid", run.divided.sample("valid", reranker.tune_examples, "novel"))
        if not queries:
            log.info("No validation example is novel, so the reranker is not tuned.", extra=as_notice())
        candidate_lists = answer_queries(
            system, f"Tuning {system.name}", partial(system.candidates, n=n), queries, n
        )
        # A trial is one validation example with its candidates, on which the reranker is tuned.
        trials = [
            Trial(system.context_of(query), examples.response(query.number), candidates, query.task)
            for query, candidates in zip(queries, candidate_lists, strict=True)
        ]
        if ranks.rank() == 0:
            # Gradients stay enabled, since a reranker may be trained here.
            with computing_in(run.precision, torch.device(run.device)):
                write_json(path, reranker.tune(trials))
