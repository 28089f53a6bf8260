"""What a stage declares, so that the runner can tell when its result may be reused."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datamodules.dialogue import SPLITS
from retort_core.files import content_hash

if TYPE_CHECKING:
    from retort.run.run import Run


class Stage:
    """One step of a run. Subclass it, give it a `name`, and define `run`.

    The defaults declare too much rather than too little. Narrow them to have the stage reused more often.

    Attributes:
        name: Letters, digits, `_`, `+`, `-` and spaces. Stages of one name run once.
        settings: The dotted keys and groups that it reads. None stands for all of its system's options.
        splits: The splits whose text and leak flags it reads.
        files: The files and folders outside the run that it reads, by any label. They count by their
            content. Those that its system's options name, and its own source file, need not be listed.
        needs: The names of the stages whose results it reads.
        revision: Raise it when other code than its own file changes the result.
        distributed: True runs it in every process. Otherwise the others wait for the first.
    """

    name = ""
    settings: Sequence[str] | None = None
    splits: Sequence[str] = SPLITS
    files: Mapping[str, Path] = {}
    needs: Sequence[str] = ("fit",)
    revision = 1
    distributed = False

    # Patterns of what it writes outside `run.output(name)`. The first must match, or the result is lost.
    writes: Sequence[str] = ()
    rounds = False  # other devices, libraries or batch sizes may give another result
    is_final = False  # it never runs twice, so a change to its files is refused
    is_shared = True  # another run may link its result

    def check(self, run: "Run") -> None:
        """Raise a UserError for settings that cannot work. This is called before any stage runs."""

    def run(self, run: "Run") -> Any:
        """Do the work.

        Args:
            run: The run. `run.output(self.name)` is an empty folder for the stage's files.

        Returns:
            None, or a value that JSON can hold. `run.result(self.name)` gives it back.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run.")

    def file_hashes(self, run: "Run") -> dict[str, str | None]:
        """By label. A file that is gone has None, and counts as unchanged."""
        return {label: content_hash(Path(path)) for label, path in self.files.items()}

    def result_hash(self, run: "Run") -> str:
        """Of a final stage. Later ones rest on this, and not on how the result was made."""
        raise NotImplementedError

    def tolerates(self, key: str, run: "Run") -> bool:
        """Whether its result still serves a chat in which this setting has the run's new value."""
        return False

    def publish(self, run: "Run", scores: Any) -> None:
        """Add this stage's scores to metrics.json, and so to tables, confidence intervals and claims.

        Args:
            run: The run, once every system has replied. Read the stage's work from `run.result(self.name)`.
            scores: Takes the scores, through `scores.add`, and any warnings, through `scores.warn`.
        """
