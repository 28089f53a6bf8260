"""The `data.*` settings that say how to read a file that is named on the command line."""

from dataclasses import fields

from datamodules.corpora.custom import CustomOptions
from retort.config.overrides import Overrides, unquoted
from retort.config.typed import typed
from retort.config.values import Values

_NAMES = [field.name for field in fields(CustomOptions) if field.name != "language"]


def without_file_options(overrides: Overrides) -> Overrides:
    return {key: value for key, value in overrides.items() if key not in [f"data.{name}" for name in _NAMES]}


def file_options(overrides: Overrides, saved: Values | None = None) -> CustomOptions:
    """`saved` is a run's data section, which fills in what the overrides leave out."""
    options = {name: value for name, value in (saved or {}).items() if name in _NAMES}
    for name in _NAMES:
        if (value := overrides.get(f"data.{name}")) is not None:
            options[name] = None if value == "null" else unquoted(value)
    return typed(CustomOptions, options, "data.")
