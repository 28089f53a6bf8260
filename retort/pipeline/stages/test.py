"""The stage in which one system replies to the test examples."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from datamodules.queries import Query
from evaluation.predictions import KEYS, Prediction, write_predictions
from lightning_modules.inference.reranker import Candidate
from lightning_modules.training import ranks
from retort.run.run import Run
from retort.run.stage import Stage
from retort.run.system import System, stages_of
from retort_core.errors import UserError


def answer_queries(
    system: System,
    title: str,
    step: Callable[[list[Query]], Sequence[Any]],
    queries: Sequence[Query],
    n: int = 1,
    callbacks: Sequence[Any] = (),
    host: Run | None = None,
) -> list[Any]:
    """Batch the queries, call `step` on each batch, and return the results in the order of the queries.

    If the system uses the model, the run's processes divide the batches under a Trainer with these callbacks,
    and every process gets all results. Other systems run in this process alone, without torch. `n` is the
    number of candidates per query, which limits the batch size. `host` is the run whose processes do the
    work, if the system belongs to another run, as a conversation's partner does.
    """
    batches, results = system.batched(queries, n), dict[int, Any]()

    def answer(batch: list[Query]) -> dict[int, Any]:
        results.update(answers := dict(zip((query.number for query in batch), step(batch), strict=True)))
        return answers

    if next(system.layers()).uses_model:
        from retort.pipeline.stages.batches import run_batches_of_rank

        run_batches_of_rank(system.run, title, answer, batches, callbacks, host)
        results = {number: result for share in ranks.gather(results) for number, result in share.items()}
    else:
        for batch in batches:
            answer(batch)
    return [results[query.number] for query in queries]


class SystemStage(Stage):
    """A stage that runs one system on the test examples, and so depends on all of that system's inputs."""

    revision = 2

    def __init__(self, action: str, system: System) -> None:
        # The layers are the innermost system, such as the model, and then its wrappers, such as kNN.
        layers = list(system.layers())
        self.name, self.system = f"{action} {system.name}", system
        self.settings = ["data.test_labels", *(key for layer in layers for key in layer.settings)]
        self.splits = sorted({"test", *(split for layer in layers for split in layer.splits)})
        self.files = {label: path for layer in layers for label, path in layer.files.items()}
        self.needs = [*layers[0].needs, *(stage.name for stage in stages_of(system))]
        self.distributed = self.depends_on_rounding = layers[0].uses_model


class Test(SystemStage):
    __test__ = False  # stops pytest from collecting this class

    def __init__(self, system: System) -> None:
        super().__init__("test", system)
        self.writes = (f"predictions/{system.name}.jsonl",)

    def check(self, run: Run) -> None:
        for layer in self.system.layers():
            layer.check()

    def run(self, run: Run) -> None:
        name, callbacks = self.system.name, []
        if self.distributed:
            from retort.pipeline.stages.batches import SystemScores

            callbacks.append(SystemScores(run, name))
        system = run.system(name)
        replies = answer_queries(system, f"Testing {name}", system.reply, run.queries("test"), 1, callbacks)
        _check_evidence(name, replies)
        predictions = [
            Prediction(**example, prediction=reply.text, evidence=dict(reply.evidence))
            for example, reply in zip(run.divided.described("test"), replies, strict=True)
        ]
        if ranks.rank() == 0:
            write_predictions(run.folder.predictions(name), predictions)


def _check_evidence(system: str, replies: list[Candidate]) -> None:
    """Check that each reply's evidence, which is any extra data that a system attaches, can be stored."""
    try:
        json.dumps([dict(reply.evidence) for reply in replies], allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"The evidence of {system} must be JSON-serialisable: {error}.") from error
    if reserved := {key for reply in replies for key in reply.evidence}.intersection(KEYS):
        raise UserError(
            f"The evidence of {system} has the key {min(reserved)}, which is reserved. Rename it."
        )
