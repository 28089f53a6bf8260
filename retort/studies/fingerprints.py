"""The expected fingerprints of a study's runs, computed from their settings and files alone.

A fingerprint lists the settings, data and code that a result depends on. A stored result is reused only if
its fingerprint matches the expected fingerprint.
"""

import copy
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lightning_modules.inference.reranker import Reranker
from retort.config.targets import outside_code
from retort.config.values import Values, is_under, set_value
from retort.pipeline.runner import Runner
from retort.pipeline.stages.plan import plan
from retort.pipeline.stages.prepare import Corpora, Prepare
from retort.pipeline.systems.plan import planned_systems
from retort.pipeline.systems.reranked import Reranked
from retort.run.fingerprint import Fingerprint
from retort.run.folder import RunFolder
from retort.run.parents import in_role, placeholder_paths
from retort.run.run import Run
from retort_core.errors import UserError

# These settings decide which stages a run has.
_STAGE_CHOICES = (
    "model._target_",
    "knn.enabled",
    "exemplars._target_",
    "rerank._target_",
    "conversations.name",
    "systems",
    "stages",
)


class PlannedRun(NamedTuple):
    """The systems, scores and fingerprints that a run will have.

    Attributes:
        systems: The names of the run's ways of replying, such as `model`, `knn` and the baselines.
        scores: The names of the run's extra metrics, and of the scores that its stages add.
        fingerprint: The fingerprint of the score stage, which depends on every earlier stage.
        fit: The fingerprint of the fit stage, or None if the run trains nothing.
        pairs: The fingerprint of the stage that makes preference pairs, or None if the run makes none.
    """

    systems: list[str]
    scores: list[str]
    fingerprint: Fingerprint
    fit: Fingerprint | None
    pairs: Fingerprint | None


class Planner:
    """A planner that computes a run's fingerprints without searching for leaks or downloading anything.

    Runs that differ only in their seed, name, folder or logger share one cached plan.
    """

    def __init__(self, corpora: Corpora) -> None:
        self.corpora = corpora
        self._planned: dict[str, PlannedRun] = {}

    def planned(self, values: Values, parents: Mapping[str, PlannedRun]) -> PlannedRun:
        """Plan a run. `parents` has the plans of the runs whose model or pairs it uses, by role.

        A parent's output counts by that output's fingerprint, and never by its path or content. So the plan
        is the same before the parent has run, after it is renamed, and on a machine without its folder.
        """
        if parents:
            values = copy.deepcopy(values)
            for setting, path in placeholder_paths(parents).items():
                set_value(values, setting, path)
        key = json.dumps(values | dict.fromkeys(("seed", "name", "run_dir", "logger")))
        if key not in self._planned:
            self._planned[key] = self._plan(unstarted_run(values))
        planned = self._planned[key]
        additions = [
            Fingerprint(settings={"seed": json.dumps(values["seed"])}),
            *(in_role(_output_of(parent, role), role) for role, parent in parents.items()),
        ]
        return planned._replace(
            fingerprint=Fingerprint.merged([planned.fingerprint, *additions]),
            fit=planned.fit and Fingerprint.merged([planned.fit, *additions]),
            pairs=planned.pairs and Fingerprint.merged([planned.pairs, *additions]),
        )

    def _plan(self, run: Run) -> PlannedRun:
        systems = planned_systems(run)
        if outside_code(run.values, ["rerank"]):
            # A user's reranker may load a model that this machine lacks, so a placeholder replaces it. The
            # reranker's code and options still count in the fingerprint.
            for system in systems.values():
                if isinstance(system, Reranked):
                    system.reranker = Reranker()
        stages = plan(run, systems, metrics={})
        for stage in stages:
            if isinstance(stage, Prepare):
                stage.corpora = self.corpora
        fingerprints = Runner(run, stages).planned("score", "fit", "pairs")
        fingerprint = Fingerprint.merged([fingerprints["score"], Fingerprint.of(run.values, _STAGE_CHOICES)])
        # A run that only scores imported replies gets its `model.name` from its row in the study. Leave out
        # the model's settings, so that renaming the row does not invalidate the run.
        if not run.has_model and not run.uses_api:
            reads = [
                key for key in fingerprint.reads if key == "model._target_" or not is_under(key, ["model"])
            ]
            fingerprint = replace(fingerprint, reads=reads).as_read()
        scores = [*run.values["metrics"], *(name for stage in stages for name in stage.publishes)]
        return PlannedRun(
            list(systems), scores, fingerprint, fingerprints.get("fit"), fingerprints.get("pairs")
        )


def unstarted_run(values: Values) -> Run:
    """Return a run that has these settings and no folder yet, for planning and checks."""
    return Run(RunFolder(Path(values["run_dir"])), {"stages": {}}, values)


def _output_of(parent: PlannedRun, role: str) -> Fingerprint:
    """Return the fingerprint of the parent's model or of its pairs, whichever the role stands for."""
    if (output := parent.fit if role == "model_from" else parent.pairs) is None:
        lack = "trains no model" if role == "model_from" else "has pairs.count=null"
        raise UserError(f"{role} names a row that {lack}.")
    return output
