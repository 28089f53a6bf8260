"""Where log messages go: to the terminal, and for a run also to its log file."""

import io
import logging
import sys
import warnings
from pathlib import Path

from retort_core.plugins import PACKAGES
from retort_core.terminal import notices, visible


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A message may quote a user's file, whose escape codes must not reach the terminal.
        text = visible(record.getMessage(), keeping="\n\t")
        if record.levelno >= logging.ERROR:
            notices.print(f"Error: {text}", style="red", soft_wrap=True)
        elif record.levelno >= logging.WARNING:
            notices.print(f"Warning: {text}", style="yellow", soft_wrap=True)
        else:
            notices.print(text, soft_wrap=True)


def show_messages(level: int = logging.INFO, file: Path | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Replies may be in any script, whatever the system's default encoding is.
        sys.stdout.reconfigure(
            encoding=sys.stdout.encoding if sys.stdout.isatty() else "utf-8", errors="replace"
        )
    handlers: list[logging.Handler] = [_Terminal()]
    if file is not None:
        file.parent.mkdir(exist_ok=True)
        handlers.append(logging.FileHandler(file, encoding="utf-8"))
        handlers[-1].setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logging.raiseExceptions = False  # on a full disk, the run's own error says so
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = list(handlers), False
        logger.setLevel(level)


def quiet_libraries() -> None:
    """Drop the notices that say nothing about this run. Other warnings still show."""
    from huggingface_hub.utils import enable_progress_bars
    from lightning.fabric.utilities.warnings import PossibleUserWarning
    from transformers.utils import logging as transformers_logging

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec")  # Lightning's own use of a deprecated torch class
    transformers_logging.disable_progress_bar()
    enable_progress_bars()  # of downloads
    # mT5's output layer is meant to differ from its embedding.
    logging.getLogger("transformers.modeling_utils").addFilter(
        lambda note: "NOT tie" not in note.getMessage()
    )
