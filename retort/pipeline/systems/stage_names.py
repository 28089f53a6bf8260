"""Distinct names for user-defined stages that share a name but have different inputs.

For example, a wrapper's stage may depend on the system that it wraps. The stage then runs once for `model`
and once for `knn`, and the two results need different names.
"""

from retort.run.stage import Stage, renaming
from retort.run.system import System, Wrapper, stages_of


class StageNames:
    """Names the stages of a run's systems. Stages with equal names and inputs share one result.

    The first stage with a name keeps it. A later one with different inputs becomes `NAME of SYSTEM`.
    """

    def __init__(self) -> None:
        # Maps a stage's name in the code, and then its declared inputs, to the name assigned to it.
        self._names: dict[str, dict[str, str]] = {}

    def assign(self, system: System) -> None:
        """Name the stages that this system adds. Any system that it wraps must have been assigned first."""
        inner = system.inner if isinstance(system, Wrapper) else None
        names = dict(inner.stage_names) if inner else {}
        for stage in stages_of(system)[len(stages_of(inner)) if inner else 0 :]:
            by_inputs = self._names.setdefault(stage.name, {})
            unused_name = f"{stage.name} of {system.name}" if by_inputs else stage.name
            names[stage.name] = by_inputs.setdefault(_declared_inputs(stage, names), unused_name)
        system.stage_names = {name: assigned for name, assigned in names.items() if name != assigned}
        system.run = renaming(system.run, system.stage_names)


def _declared_inputs(stage: Stage, names: dict[str, str]) -> str:
    """Describe the inputs that determine the stage's fingerprint in one run, without hashing files."""
    needs = [names.get(need, need) for need in stage.needs]
    return repr((list(stage.settings or ()), list(stage.splits), dict(stage.files), needs, stage.revision))
