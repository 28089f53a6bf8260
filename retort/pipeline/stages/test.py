"""The stage in which one system replies to the test examples."""

from functools import partial

from evaluation.predictions import write_predictions
from lightning_modules.training import ranks
from retort.run.extra_metrics import forget_measures
from retort.run.run import Run
from retort.run.scoring import replies_of
from retort.run.stage import Stage
from retort.run.system import System, stages_of


class SystemStage(Stage):
    """It gives the test examples to one system, so it reads all that the system does."""

    revision = 2

    def __init__(self, work: str, system: System) -> None:
        layers = list(system.layers())
        self.name, self.system = f"{work} {system.name}", system
        self.settings = ["data.test_labels", *(key for layer in layers for key in layer.settings)]
        self.splits = sorted({"test", *(split for layer in layers for split in layer.splits)})
        self.files = {label: path for layer in layers for label, path in layer.files.items()}
        self.needs = [*layers[0].needs, *(stage.name for stage in stages_of(system))]
        self.distributed = self.rounds = layers[0].uses_model


class Test(SystemStage):
    __test__ = False  # for pytest, which would take it for a class of tests

    def __init__(self, system: System) -> None:
        super().__init__("test", system)
        self.writes = (f"predictions/{system.name}.jsonl",)

    def check(self, run: Run) -> None:
        for layer in self.system.layers():
            layer.check()

    def run(self, run: Run) -> None:
        name = self.system.name
        if self.distributed:
            from retort.pipeline.stages.batches import map_batches

            predictions = replies_of(run.system(name), partial(map_batches, run, f"Testing {name}"))
        else:
            predictions = replies_of(self.system.loaded())
        if ranks.rank() == 0:
            forget_measures(run.folder, name)
            write_predictions(run.folder.predictions(name), predictions)
