"""Opening a run folder, and migrating it in memory if its format is older."""

from functools import partial
from pathlib import Path

from retort.run.folder import RunFolder
from retort.run.migrations import migrated_run
from retort.run.run import Run


def open_run(path: Path, descendants: frozenset[Path] = frozenset()) -> Run:
    """Open the run in this folder. This writes nothing, and imports none of the code that the run names.

    Args:
        path: The run's folder.
        descendants: The folders of the runs that are already being opened. Only recursive calls set this:
            migrating an old run may open the run that it was fine-tuned from (its ancestor).
    """
    return migrated_run(RunFolder.open(path), partial(_open_ancestor, descendants | {path.resolve()}))


def _open_ancestor(descendants: frozenset[Path], path: Path) -> Run | None:
    """Open an ancestor. Return None if its path now holds one of its descendants, which would be a cycle."""
    return None if path.resolve() in descendants else open_run(path, descendants)
