"""The base class of stages. A stage declares its inputs, so that the runner can cache its result."""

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

    A stage's result is cached until one of its declared inputs changes. The defaults are broad, to be safe.
    Narrow them so that the result is reused more often.

    Attributes:
        name: The stage's name, made of letters, digits, `_`, `+`, `-` and spaces. Stages with the same name
            and the same inputs run only once.
        settings: The config keys and groups that the stage reads, such as `knn.k` or `decode`. None means all
            options of the system whose `stages` method returns this stage.
        splits: The splits that the stage reads. A split includes its flags for leaked and novel dialogues.
        files: The files and folders outside the run that the stage reads. Each key is a label that you
            choose, as in `{"lexicon": path}`. The files are compared by content. The stage's source file and
            the files in its system's options are always included.
        needs: The names of the stages whose results this stage reads.
        publishes: The names of the scores that `publish` adds, so that a study can test claims about them.
        revision: A number to raise when a change to code outside the stage's file changes the result.
        distributed: Whether the stage runs in every process. If False, only rank 0 runs it.
    """

    name = ""
    settings: Sequence[str] | None = None
    splits: Sequence[str] = SPLITS
    files: Mapping[str, Path] = {}
    needs: Sequence[str] = ("fit",)
    publishes: Sequence[str] = ()
    revision = 1
    distributed = False

    # Glob patterns, relative to the run's folder, for files written outside `run.output(name)`. If the first
    # pattern matches no file, the result counts as missing and the stage runs again.
    writes: Sequence[str] = ()
    # Whether floating-point rounding may change the result on other devices, libraries or batch sizes.
    depends_on_rounding = False
    # Whether the stage, like fit, is never redone once it has finished in a run. A resume then refuses
    # changes to the stage's inputs.
    is_never_redone = False
    # Whether the stage saves its progress in its own files. If its inputs are unchanged after an
    # interruption, it finds those files as it left them. Otherwise the runner deletes them first.
    is_resumable = False
    is_shared = True  # whether another run, such as one from `retort eval`, may reuse the result
    stage_names: Mapping[str, str] = {}  # see `RenamingRun`

    def check(self, run: Run) -> None:
        """Raise a UserError for settings that cannot work. This is called before any stage runs."""

    def run(self, run: Run) -> Any:
        """Do the stage's work.

        Args:
            run: The run. `run.output(self.name)` is an empty folder for the stage's files.

        Returns:
            None, or a JSON-serialisable value, which `run.result(self.name)` returns later.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run.")

    def rename(self, stage_names: Mapping[str, str]) -> None:
        """Replace `name` and the names in `needs` with the names that the run stores those stages under."""
        if stage_names:
            self.name, self.stage_names = stage_names.get(self.name, self.name), stage_names
            self.needs = [stage_names.get(need, need) for need in self.needs]

    def view_of(self, run: Run) -> Run:
        """Return a view of the run in which renamed stages have their original names."""
        return renaming(run, self.stage_names)

    def reads(self, values: Values) -> list[str]:
        """Return the keys and groups in `settings`, and the keys that select the examples of `splits`."""
        reads = list(self.settings or ())
        if self.splits:
            reads.append("data.tasks")
        if "test" in self.splits:
            reads += ["data.evaluate_on", "data.test_examples"]
        return reads

    def file_hashes(self, run: Run) -> dict[str, str | None]:
        """Hash the files that the stage reads, by label.

        A missing file's hash is None, which counts as unchanged. A finished result therefore stays usable
        after its input file is moved or deleted.
        """
        files = {**named_files(run.values, self.reads(run.values)), **self.files}
        return {label: content_hash(Path(path)) for label, path in files.items()} | self.fixed_hashes(run)

    def fixed_settings(self, values: Values) -> list[str]:
        """Return the keys and groups that must be unchanged for a resume, if `is_never_redone` is set."""
        return self.reads(values)

    def fixed_hashes(self, run: Run) -> dict[str, str | None]:
        """Hash the files that must be unchanged for a resume, once this stage has saved progress."""
        return {}

    def has_progress(self, run: Run) -> bool:
        """Return whether this unfinished stage would continue from a saved state. See `is_never_redone`."""
        return False

    def result_hash(self, run: Run) -> str | None:
        """Hash the output of an `is_never_redone` stage. Later stages run again if the hash changes.

        The hash can change without the stage running, as when the user replaces the checkpoint or edits a
        custom generator's code. Equal hashes also show that two runs have the same output.
        """
        return None

    def tolerates(self, key: str, run: Run) -> bool:
        """Return whether the result stays valid when `retort chat` or `retort eval` changes this setting."""
        return False

    def publish(self, run: Run, scores: Scores) -> None:
        """Add this stage's scores to metrics.json, and so to tables, confidence intervals and claims.

        Args:
            run: The run, after every system has replied. `run.result(self.name)` has this stage's result.
            scores: The collector. Call `scores.add` for each score, and `scores.warn` for any warning.
        """


class RenamingRun:
    """A view of a run that translates a system's stage names into the names that they are stored under.

    Two systems may have stages with the same name but different inputs. The second stage is then stored
    under another name, which `stage_names` gives.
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
    """Wrap the run in a `RenamingRun`, unless there is nothing to rename."""
    return cast(Run, RenamingRun(run, stage_names)) if stage_names else run
