"""Parsing a command's `KEY=VALUE` arguments, and expanding a sweep into jobs.

Values stay text until the schema gives them a type, so paths and faiss strings need no quoting.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import fields, is_dataclass
from itertools import product
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from datamodules.corpora.custom import CustomOptions
from datamodules.corpora.sources import matching_paths
from retort.config.typed import typed
from retort.config.values import Values
from retort_core.errors import UserError
from retort_core.json_values import is_too_deep

Overrides = dict[str, str]

# The `data` settings for parsing a command's input file, such as the FILE of `retort add`.
_FILE_OPTIONS = [field.name for field in fields(CustomOptions) if field.name != "language"]


def parse_overrides(words: list[str]) -> Overrides:
    overrides = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not key:
            raise UserError(f"{word} is not of the form KEY=VALUE.")
        overrides[key.lstrip("+")] = value
    return overrides


def require_keys(overrides: Overrides, allowed: Collection[str], command: str) -> None:
    """Refuse any override that is not in `allowed`, which holds keys and whole groups."""
    for key in overrides:
        if key not in allowed and key.partition(".")[0] not in allowed:
            raise UserError(f"`retort {command}` does not accept {key}. It accepts {', '.join(allowed)}.")


def unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value


def expand_sweep(overrides: Overrides) -> list[tuple[Overrides, str]]:
    """Return each job's overrides, with a label made of its swept values."""
    choices = {key: _choices(key, value) for key, value in overrides.items()}
    swept = [key for key, values in choices.items() if len(values) > 1]
    jobs = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    return [(job, "-".join(f"{key}={unquoted(job[key])}" for key in swept)) for job in jobs]


def _choices(key: str, value: str) -> list[str]:
    """Return the values that an override sweeps over. A faiss string or a path is not split at commas."""
    is_factory_string = key == "knn.index" and not value.startswith(("'", '"', "choice("))
    if is_factory_string or ("," in value and key == "data.root" and matching_paths(Path(value))):
        return [value]
    try:
        override = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return value.split(",")
    if override.is_interval_sweep():
        raise UserError(
            f"{key}={value} is a continuous interval. List the values, or use range(start,stop,step)."
        )
    if not override.is_sweep_override():
        return [value]
    # Take strings from `sweep_iterator`, because `sweep_string_iterator` adds escapes, as in 1\:3.
    pairs = zip(override.sweep_iterator(), override.sweep_string_iterator(), strict=True)
    return [word if isinstance(word, str) else text for word, text in pairs]


def option_type(schema: Any, key: str) -> Any:
    """Return a dotted key's type in nested dataclasses and dicts, or None. `X | None` gives `X`."""
    for name in key.split("."):
        if is_dataclass(schema):
            schema = get_type_hints(schema).get(name)
        elif dict in (schema, get_origin(schema)):
            schema = (get_args(schema) or [Any])[-1]
        elif schema is not Any:
            return None
        if get_origin(schema) in (Union, UnionType):
            kinds = [kind for kind in get_args(schema) if kind is not NoneType]
            schema = kinds[0] if len(kinds) == 1 else Any
    return schema


def parsed(text: str, kind: Any) -> Any:
    """Parse command-line text as this type. Numbers and booleans stay text for the dataclass to convert."""
    if text in ("null", "None", ""):
        return None
    container = get_origin(kind) or kind
    if container in (list, tuple):
        if (get_args(kind) or [Any])[0] is not str and isinstance(items := _parse_untyped(text), list):
            return items
        return [unquoted(item.strip()) for item in unquoted(text).strip("[]").split(",") if item.strip()]
    if kind is int and isinstance(number := _parse_untyped(text), float) and number.is_integer():
        return int(number)  # W&B's sweeps write 200.0
    if kind in (float, Any) and (ratio := re.fullmatch(r"(\d+):([1-9]\d*)", text)):
        return int(ratio[1]) / int(ratio[2])  # a ratio, such as 1:3
    return _parse_untyped(text) if container in (Any, dict) or is_dataclass(kind) else unquoted(text)


def _parse_untyped(text: str) -> Any:
    """Parse text as JSON or as a float if possible, and otherwise return it as a string."""
    for parse in (json.loads, float):
        with suppress(ValueError, RecursionError):
            if not is_too_deep(value := parse(text.lower() if text in ("True", "False") else text)):
                return value
    return unquoted(text)


def without_file_options(overrides: Overrides) -> Overrides:
    return {
        key: value
        for key, value in overrides.items()
        if key not in [f"data.{name}" for name in _FILE_OPTIONS]
    }


def file_options(overrides: Overrides, saved: Values | None = None) -> CustomOptions:
    """Return the options for reading a command's input file. The `saved` data settings are the defaults."""
    options = {name: value for name, value in (saved or {}).items() if name in _FILE_OPTIONS}
    for name in _FILE_OPTIONS:
        if (value := overrides.get(f"data.{name}")) is not None:
            options[name] = None if value == "null" else unquoted(value)
    return typed(CustomOptions, options, "data.")
