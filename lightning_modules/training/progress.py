"""Progress bars on standard error. Where that is a file, a line now and then takes their place."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich import progress

from retort_core.terminal import notices

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 60


@contextmanager
def progress_bar(title: str, total: int, shown: bool, done: int = 0) -> Iterator[Callable[..., None]]:
    """Gives a function that takes how much more is done and, optionally, a note."""
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    drawn = shown and notices.is_terminal
    bar = progress.Progress(
        *columns, console=notices, transient=True, refresh_per_second=2, disable=not drawn
    )
    task = bar.add_task(title, total=total, completed=done, note="")
    last_line = time.monotonic()

    def advance(amount: int, note: str = "") -> None:
        nonlocal last_line
        bar.update(task, advance=amount, note=note)
        if shown and not drawn and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            log.info("%s: %d of %d. %s", title, bar.tasks[0].completed, total, note)
            last_line = time.monotonic()

    with ExitStack() as stack:
        if drawn:
            stack.enter_context(bar)
        yield advance
