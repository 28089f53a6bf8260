"""The fingerprints that a study's runs should have, from their settings and files alone."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lightning_modules.inference.reranker import Reranker
from retort.config.targets import outside_code
from retort.config.values import Values, is_under
from retort.pipeline.runner import Runner
from retort.pipeline.stages.plan import plan
from retort.pipeline.stages.prepare import Corpora, Prepare
from retort.pipeline.systems.plan import planned_systems
from retort.pipeline.systems.reranked import Reranked
from retort.run.fingerprint import Fingerprint
from retort.run.folder import RunFolder
from retort.run.run import Run

# These decide which stages a run has.
_STAGE_CHOICES = (
    "model._target_",
    "knn.enabled",
    "exemplars._target_",
    "rerank._target_",
    "systems",
    "stages",
)


class PlannedRun(NamedTuple):
    """What a run will consist of.

    Attributes:
        systems: The names of its systems.
        scores: The names of its extra metrics, and of the scores that its stages publish.
        fingerprint: The fingerprint of its score stage, which needs every earlier stage.
        fit: The fingerprint of its fit stage, or None if it trains nothing.
    """

    systems: list[str]
    scores: list[str]
    fingerprint: Fingerprint
    fit: Fingerprint | None


class Planner:
    """Plans runs without an audit or a download. Runs that differ only in their seed are planned once."""

    def __init__(self, corpora: Corpora) -> None:
        self.corpora = corpora
        self._planned: dict[str, PlannedRun] = {}

    def planned(self, values: Values) -> PlannedRun:
        key = json.dumps(values | dict.fromkeys(("seed", "name", "run_dir", "logger")))
        if key not in self._planned:
            self._planned[key] = self._plan(unstarted_run(values))
        planned, seed = self._planned[key], values["seed"]
        fit = planned.fit and _with_seed(planned.fit, seed)
        return planned._replace(fingerprint=_with_seed(planned.fingerprint, seed), fit=fit)

    def _plan(self, run: Run) -> PlannedRun:
        systems = planned_systems(run)
        if outside_code(run.values, ["rerank"]):
            # Its constructor may load a model that this machine lacks. Its code and options count anyway.
            for system in systems.values():
                if isinstance(system, Reranked):
                    system.reranker = Reranker()
        stages = plan(run, systems, metrics={})
        for stage in stages:
            if isinstance(stage, Prepare):
                stage.corpora = self.corpora
        fingerprints = Runner(run, stages).planned("score", "fit")
        whole = Fingerprint.merged([fingerprints["score"], Fingerprint.of(run.values, _STAGE_CHOICES)])
        if not run.has_model:  # `model.name` is then the row's name, which may change freely
            reads = [key for key in whole.reads if key == "model._target_" or not is_under(key, ["model"])]
            whole = replace(whole, reads=reads).as_read()
        scores = [*run.values["metrics"], *(name for stage in stages for name in stage.publishes)]
        return PlannedRun(list(systems), scores, whole, fingerprints.get("fit"))


def unstarted_run(values: Values) -> Run:
    """Return a run that has these settings and no folder yet, for planning and checks."""
    return Run(RunFolder(Path(values["run_dir"])), {"stages": {}}, values)


def _with_seed(fingerprint: Fingerprint, seed: int) -> Fingerprint:
    return replace(fingerprint, settings=fingerprint.settings | {"seed": json.dumps(seed)})
