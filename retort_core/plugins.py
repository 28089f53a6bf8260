"""Helpers for the classes and functions that a config names, whether built in or from a user."""

from collections.abc import Callable
from typing import Any, get_type_hints

PACKAGES = ("retort", "retort_core", "datamodules", "evaluation", "lightning_modules", "retrieval")


def is_built_in(name: str) -> bool:
    return name.partition(".")[0] in PACKAGES


def full_name(target: type) -> str:
    return f"{target.__module__}.{target.__qualname__}"


def options_schema(target: Callable[..., Any]) -> Any:
    """Return the dataclass that annotates the target's `options` argument, or None."""
    return get_type_hints(target.__init__ if isinstance(target, type) else target).get("options")  # type: ignore[misc]
