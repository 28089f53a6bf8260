"""Progress bars on standard error. If standard error is not a terminal, a line is logged every minute."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich import progress

from retort_core.terminal import notices

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 60


@contextmanager
def progress_bar(title: str, total: int, shown: bool, done: int = 0) -> Iterator[Callable[..., None]]:
    """Show a bar, and yield a function that advances it by an amount, with an optional note.

    If `shown` is false, nothing is drawn or logged. `done` is the amount that is already complete.
    """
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


class StageProgress(ProgressBar):
    """A single progress bar that covers all training steps or all test batches."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self.title, self.shown = title, True
        self.bar = ExitStack()

    def disable(self) -> None:
        self.shown = False

    def _start(self, total: float, done: int = 0) -> None:
        self.advance = self.bar.enter_context(progress_bar(self.title, int(total), self.shown, done))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer.max_steps, trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        epoch = trainer.global_step / trainer.num_training_batches
        loss = trainer.progress_bar_metrics.get("loss") or float(outputs["loss"])
        self.advance(1, f"epoch {epoch:.1f}, loss {loss:.2f}")

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn == "fit":
            self.advance(0, "validating")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(sum(trainer.num_test_batches))

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        self.advance(1)

    def _stop(self, *_: Any, **__: Any) -> None:
        self.bar.close()

    on_train_end = on_test_epoch_end = on_exception = _stop
