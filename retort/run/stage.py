"""What a stage declares, so that the runner can tell when its result may be reused."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from datamodules.dialogue import SPLITS
from retort.config.values import Values
from retort.run.inputs import named_files
from retort.run.publishing import Scores
from retort.run.run import Run
from retort_core.files import content_hash


class Stage:
    """One step of a run. Subclass it, give it a `name`, and define `run`.

    The defaults declare too much rather than too little. Narrow them to have the stage reused more often.

    Attributes:
        name: Letters, digits, `_`, `+`, `-` and spaces. Stages with one name and one fingerprint run once.
        settings: The dotted keys and groups that it reads. None stands for all of its system's options.
        splits: The splits whose text and leak flags it reads.
        files: The files and folders outside the run that it reads, by any label. They count by their
            content. Those that its system's options name, and its own source file, need not be listed.
        needs: The names of the stages whose results it reads.
        publishes: The names of the scores that `publish` adds, so that a study's claims can name them.
        revision: Raise it when other code than its own file changes the result.
        distributed: True runs it in every process. Otherwise the others wait for the first.
    """

    name = ""
    settings: Sequence[str] | None = None
    splits: Sequence[str] = SPLITS
    files: Mapping[str, Path] = {}
    needs: Sequence[str] = ("fit",)
    publishes: Sequence[str] = ()
    revision = 1
    distributed = False

    # Patterns of what it writes outside `run.output(name)`. The first must match, or the result is lost.
    writes: Sequence[str] = ()
    rounds = False  # other devices, libraries or batch sizes may give another result
    is_final = False  # it never runs twice in a run, so a change to what it has read is refused
    is_shared = True  # another run may link its result
    stage_names: Mapping[str, str] = {}  # see `RenamingRun`

    def check(self, run: Run) -> None:
        """Raise a UserError for settings that cannot work. This is called before any stage runs."""

    def run(self, run: Run) -> Any:
        """Do the work.

        Args:
            run: The run. `run.output(self.name)` is an empty folder for the stage's files.

        Returns:
            None, or a value that JSON can hold. `run.result(self.name)` gives it back.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run.")

    def rename(self, stage_names: Mapping[str, str]) -> None:
        """Take on the names under which the run keeps the stages of this stage's system."""
        if stage_names:
            self.name, self.stage_names = stage_names.get(self.name, self.name), stage_names
            self.needs = [stage_names.get(need, need) for need in self.needs]

    def view_of(self, run: Run) -> Run:
        """Return the run as this stage's code must see it."""
        return renaming(run, self.stage_names)

    def reads(self, values: Values) -> list[str]:
        """Return the keys and groups of its `settings`, and those that decide the examples of its splits."""
        reads = list(self.settings or ())
        if self.splits:
            reads.append("data.tasks")
        if "test" in self.splits:
            reads.append("data.test_examples")
        return reads

    def file_hashes(self, run: Run) -> dict[str, str | None]:
        """Hash the files that the stage reads, by label. A missing file has None, and counts as unchanged."""
        files = {**named_files(run.values, self.reads(run.values)), **self.files}
        return {label: content_hash(Path(path)) for label, path in files.items()} | self.fixed_hashes(run)

    def fixed_settings(self, values: Values) -> list[str]:
        """Return the keys and groups that a resume may not change for this final stage."""
        return self.reads(values)

    def fixed_hashes(self, run: Run) -> dict[str, str | None]:
        """Hash the files that a resume may not change, once this final stage has made progress."""
        return {}

    def has_progress(self, run: Run) -> bool:
        """Tell whether this unfinished final stage would continue from a saved state."""
        return False

    def result_hash(self, run: Run) -> str | None:
        """Hash this final stage's output, for the fingerprints of later stages."""
        return None

    def tolerates(self, key: str, run: Run) -> bool:
        """Tell whether the stage's result still serves a chat or an eval that changes this setting."""
        return False

    def publish(self, run: Run, scores: Scores) -> None:
        """Add this stage's scores to metrics.json, and so to tables, confidence intervals and claims.

        Args:
            run: The run, once every system has replied. Read the stage's work from `run.result(self.name)`.
            scores: Takes the scores, through `scores.add`, and any warnings, through `scores.warn`.
        """


class RenamingRun:
    """A run in which a system finds its own stages under the names that its code gave them.

    Two systems may each have a stage of one name with different fingerprints. The second is then kept under
    another name, which `stage_names` gives.
    """

    def __init__(self, run: Run, stage_names: Mapping[str, str]) -> None:
        self._run, self._stage_names = run, stage_names

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)

    def output(self, stage: str) -> Path:
        return self._run.output(self._stage_names.get(stage, stage))

    def result(self, stage: str) -> Any:
        return self._run.result(self._stage_names.get(stage, stage))


def renaming(run: Run, stage_names: Mapping[str, str]) -> Run:
    return cast(Run, RenamingRun(run, stage_names)) if stage_names else run
