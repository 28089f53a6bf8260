"""Opening a run folder of any format."""

from pathlib import Path

from retort.run.folder import RunFolder
from retort.run.migrations import opened
from retort.run.run import Run


def open_run(path: Path) -> Run:
    """Open the run in this folder. This imports none of the code that the run's config names."""
    return opened(RunFolder.open(path))
