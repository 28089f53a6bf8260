"""Opening a run folder of any format."""

from functools import partial
from pathlib import Path

from retort.run.folder import RunFolder
from retort.run.migrations import migrated_run
from retort.run.run import Run


def open_run(path: Path, descendants: frozenset[Path] = frozenset()) -> Run:
    """Open the run in this folder. This writes nothing, and imports none of the code that the run names.

    Args:
        path: The run's folder.
        descendants: The folders of the runs on whose behalf this one is opened.
    """
    return migrated_run(RunFolder.open(path), partial(_open_ancestor, descendants | {path.resolve()}))


def _open_ancestor(descendants: frozenset[Path], path: Path) -> Run | None:
    """Return None if a later run has taken the ancestor's place, so that a search for ancestors ends."""
    return None if path.resolve() in descendants else open_run(path, descendants)
