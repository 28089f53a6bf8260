"""UserError, for mistakes that a user can fix, and helpers that raise it."""

import difflib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

# Exit codes.
USER_ERROR, INTERRUPTED = 2, 130


class UserError(Exception):
    """Bad input. A command prints the message without a traceback, and exits with code 2.

    Args:
        message: What is wrong and how to fix it. It names the file, line or key.
    """


class DivergenceError(UserError):
    """Raised when the training loss, a gradient or the validation score is no longer finite."""


@contextmanager
def errors_prefixed(prefix: str) -> Iterator[None]:
    """Add `prefix`, such as a file's name, to the message of any UserError that the block raises."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{prefix}{error}") from error


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean NAME?" for the nearest known name, or an empty string if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def require(holds: bool, key: str, value: object, expected: str) -> None:
    """Raise UserError unless `holds`. The message says that the setting `key` must be `expected`."""
    if not holds:
        raise UserError(f"{key} must be {expected}, not {value}.")


def require_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(
            f"{key} must be one of {', '.join(choices)}, not {value}.{suggestion(value, choices)}"
        )
