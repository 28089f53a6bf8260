"""The stage that writes report.html, and the stage that collects sample kNN neighbours for it."""

from collections.abc import Mapping
from dataclasses import asdict, replace

from evaluation.metric import Metric
from retort.reports.html import write_run_report
from retort.run.run import Run
from retort.run.stage import Stage
from retort.run.system import System, stages_of
from retort_core.files import write_json

_EXAMPLES_PER_TASK = 3


class Report(Stage):
    name = "report"
    splits = ()
    needs = ("score",)
    writes = ("report.html",)
    is_shared = False  # no other run may reuse the report, which shows this run's name and settings

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self.metrics = metrics

    def run(self, run: Run) -> None:
        write_run_report(run.folder, self.metrics)


class Evidence(Stage):
    """Records the retrieved neighbours for a few of kNN's test replies."""

    name = "evidence"
    splits = ("train", "test")
    writes = ("logs/evidence.json",)
    depends_on_rounding = True

    def __init__(self, system: System) -> None:
        self.system, self.needs = system.name, [stage.name for stage in stages_of(system)]
        self.settings = ["data.test_labels", *(key for layer in system.layers() for key in layer.settings)]
        self.files = system.files

    def run(self, run: Run) -> None:
        system, rows = run.system(self.system), run.divided.sample("test", _EXAMPLES_PER_TASK)
        queries = [replace(query, explain=True) for query in run.queries("test", rows)]
        shown = {
            query.number: {"task": query.task, "context": query.context, "reply": reply.text}
            | {"tokens": list(map(asdict, reply.evidence["tokens"]))}
            for batch in system.batched(queries)
            for query, reply in zip(batch, system.reply(batch), strict=True)
        }
        write_json(run.folder.evidence, [shown[query.number] for query in queries])
