"""From a value as it was typed to one of the kind that its setting has."""

import json
import re
from contextlib import suppress
from dataclasses import is_dataclass
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from retort.config.overrides import unquoted
from retort_core.json_values import is_too_deep


def option_type(schema: Any, key: str) -> Any:
    """The annotation of a dotted key in nested dataclasses and dicts, if any, without its `| None`."""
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
    """Numbers, switches and names stay text, which their dataclass converts."""
    if text in ("null", "None", ""):
        return None
    container = get_origin(kind) or kind
    if container in (list, tuple):
        if (get_args(kind) or [Any])[0] is not str and isinstance(items := _by_looks(text), list):
            return items
        return [unquoted(item.strip()) for item in unquoted(text).strip("[]").split(",") if item.strip()]
    if kind is int and isinstance(number := _by_looks(text), float) and number.is_integer():
        return int(number)  # W&B's sweeps write 200.0
    if kind in (float, Any) and (ratio := re.fullmatch(r"(\d+):([1-9]\d*)", text)):
        return int(ratio[1]) / int(ratio[2])
    return _by_looks(text) if container in (Any, dict) or is_dataclass(kind) else unquoted(text)


def _by_looks(text: str) -> Any:
    for parse in (json.loads, float):
        with suppress(ValueError, RecursionError):
            if not is_too_deep(value := parse(text.lower() if text in ("True", "False") else text)):
                return value
    return unquoted(text)
