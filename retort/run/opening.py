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
        descendants: Only for recursion. Migrating an old run may open the run that it was fine-tuned from
            (its ancestor). These are the folders of the runs that are already being opened.
    """
    return migrated_run(RunFolder.open(path), partial(_open_ancestor, descendants | {path.resolve()}))


def _open_ancestor(descendants: frozenset[Path], path: Path) -> Run | None:
    """Open an ancestor. Return None if a descendant now occupies its folder, to avoid an endless loop."""
    return None if path.resolve() in descendants else open_run(path, descendants)
