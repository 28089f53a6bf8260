"""Log output, which goes to the terminal and to a run's log file.

A command such as `retort study` starts many runs in worker processes. A notice is a message that many of
those runs would repeat, such as a warning about the corpus. The terminal shows each notice once per command.
A run's log file gets every message.
"""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from retort_core.files import text_hash
from retort_core.plugins import PACKAGES
from retort_core.terminal import notices, visible

log = logging.getLogger(__name__)

# These packages never log a run's progress, so all of their messages are notices.
_NOTICE_PACKAGES = ("datamodules.", "retrieval.", "retort.tracking.")
_LOG_LABELS = {logging.INFO: "Note: ", logging.WARNING: "Warning: "}  # mark the notices in a log file
_SHOWN_NOTICES = "RETORT_SHOWN_NOTICES"  # the environment variable that `sharing_notices` gives to workers
# A sweep sets this environment variable for its workers, so that nobody chooses settings by test scores.
HIDES_TEST_SCORES = "RETORT_HIDES_TEST_SCORES"


def as_notice(key: str = "") -> dict[str, str]:
    """Return the `extra=` argument that makes a log message a notice.

    Notices with the same `key` count as repeats. Without a key, their texts are compared.
    """
    return {"notice": key}


def _notice_key(record: logging.LogRecord) -> str | None:
    """Return the text that identifies a notice, or None for a progress message or an error."""
    is_marked = hasattr(record, "notice") or record.name.startswith(_NOTICE_PACKAGES)
    if record.levelno == logging.WARNING or (record.levelno == logging.INFO and is_marked):
        return getattr(record, "notice", "") or record.getMessage()
    return None


@contextmanager
def sharing_notices() -> Iterator[dict[str, str]]:
    """Yield environment variables that make the workers share one record of the notices shown."""
    with TemporaryDirectory(prefix="retort-notices-", ignore_cleanup_errors=True) as folder:
        yield {_SHOWN_NOTICES: folder}


def claim_notice(key: str) -> bool:
    """Mark a notice as shown. Return False if any worker of this command has already marked it."""
    try:
        if folder := os.environ.get(_SHOWN_NOTICES):
            Path(folder, text_hash(ascii(key))).touch(exist_ok=False)
    except OSError as error:  # on a full disk, repeating a notice is better than hiding it
        return not isinstance(error, FileExistsError)
    return True


def shows_scores(split: str) -> bool:
    """Return whether this worker may print its scores on this split."""
    return split != "test" or HIDES_TEST_SCORES not in os.environ


class _Terminal(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.shown_notices: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (key := _notice_key(record)) is not None:
            if key in self.shown_notices or not claim_notice(key):
                return
            self.shown_notices.add(key)
        # A message may quote a user's file, whose escape codes must not reach the terminal.
        text = visible(record.getMessage(), keeping="\n\t")
        if record.levelno >= logging.ERROR:
            notices.print(f"Error: {text}", style="red", soft_wrap=True)
        elif record.levelno >= logging.WARNING:
            notices.print(f"Warning: {text}", style="yellow", soft_wrap=True)
        else:
            notices.print(text, soft_wrap=True)


class _LogFileFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        label = "" if _notice_key(record) is None else _LOG_LABELS[record.levelno]
        return f"{self.formatTime(record)} {label}{record.message}"


def relay(title: str, line: str) -> None:
    """Show a line from a run's log file, prefixed with the run's title. A repeated notice is skipped."""
    if not line[:2].isdecimal():  # only a message's first line starts with the date and time
        return
    text = line.split(" ", 2)[-1]
    for level, label in _LOG_LABELS.items():
        if text.startswith(label):
            notice = text.removeprefix(label)
            log.log(level, "%s: %s", title, notice, extra=as_notice(notice))
            return
    log.info("%s: %s", title, text)


def show_messages(level: int = logging.INFO, file: Path | None = None) -> None:
    """Send Retort's log messages to the terminal, and also to `file` if one is given."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Replies may be in any script, whatever the system's default encoding is.
        sys.stdout.reconfigure(
            encoding=sys.stdout.encoding if sys.stdout.isatty() else "utf-8", errors="replace"
        )
    handlers: list[logging.Handler] = [_Terminal()]
    if file is not None:
        file.parent.mkdir(exist_ok=True)
        handlers.append(logging.FileHandler(file, encoding="utf-8"))
        handlers[-1].setFormatter(_LogFileFormatter())
    logging.raiseExceptions = False  # no traceback if the log cannot be written: the run reports the error
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = list(handlers), False
        logger.setLevel(level)


def quiet_libraries() -> None:
    """Hide library messages that are irrelevant to the run. Other warnings still appear."""
    from huggingface_hub.utils import enable_progress_bars
    from lightning.fabric.utilities.warnings import PossibleUserWarning
    from transformers.utils import logging as transformers_logging

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec")  # Lightning's own use of a deprecated torch class
    transformers_logging.disable_progress_bar()
    enable_progress_bars()  # for downloads
    # transformers warns that mT5's output layer is not tied to its embedding, which is intended.
    logging.getLogger("transformers.modeling_utils").addFilter(
        lambda note: "NOT tie" not in note.getMessage()
    )
