"""Distinct names for user-defined stages that share a name but have different fingerprints."""

from retort.run.stage import Stage, renaming
from retort.run.system import System, Wrapper, stages_of


class StageNames:
    """Decides which of a run's systems share a stage. The first stage of each name keeps that name."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, str]] = {}  # by the name in the code, then by the declared inputs

    def assign(self, system: System) -> None:
        """Name the stages of the system's outermost layer. Its inner layers must already be assigned."""
        inner = system.inner if isinstance(system, Wrapper) else None
        names = dict(inner.stage_names) if inner else {}
        for stage in stages_of(system)[len(stages_of(inner)) if inner else 0 :]:
            taken = self._names.setdefault(stage.name, {})
            fresh = f"{stage.name} of {system.name}" if taken else stage.name
            names[stage.name] = taken.setdefault(_declared_inputs(stage, names), fresh)
        system.stage_names = {name: kept for name, kept in names.items() if name != kept}
        system.run = renaming(system.run, system.stage_names)


def _declared_inputs(stage: Stage, names: dict[str, str]) -> str:
    """Describe the inputs that determine the stage's fingerprint in one run, without hashing files."""
    needs = [names.get(need, need) for need in stage.needs]
    return repr((list(stage.settings or ()), list(stage.splits), dict(stage.files), needs, stage.revision))
