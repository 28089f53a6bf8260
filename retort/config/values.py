"""A config as plain nested values, and its dotted keys."""

from collections.abc import Iterable, Mapping
from typing import Any

Values = dict[str, Any]


def flatten(values: Mapping[str, Any], prefix: str = "") -> Values:
    flat: Values = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Return whether a dotted key is in `sections`, or is nested in one, as `knn.k` is in `knn`."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def section_at(values: Values, key: str) -> Values:
    """Return the mapping under a dotted key, creating it if necessary."""
    for name in filter(None, key.split(".")):
        if not isinstance(values.get(name), dict):
            values[name] = {}
        values = values[name]
    return values


def set_value(values: Values, key: str, value: Any) -> None:
    section, _, name = key.rpartition(".")
    section_at(values, section)[name] = value


def merged(below: Values, above: Values) -> Values:
    """Merge two nested mappings. Where both have a value, `above` wins."""
    both = {
        key
        for key in below.keys() & above.keys()
        if isinstance(below[key], dict) and isinstance(above[key], dict)
    }
    return below | above | {key: merged(below[key], above[key]) for key in both}


def changed_keys(before: Values, after: Values) -> list[str]:
    old, new = flatten(before), flatten(after)
    return [key for key in old | new if old.get(key) != new.get(key)]
