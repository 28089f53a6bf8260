"""The `KEY=VALUE` words of a command line, and the jobs that a sweep makes of them.

Values stay as typed until the schema gives them a type, so paths and faiss strings need no quoting.
"""

from collections.abc import Collection
from itertools import product
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from datamodules.corpora.sources import matching_paths
from retort_core.errors import UserError

Overrides = dict[str, str]


def parse_overrides(words: list[str]) -> Overrides:
    overrides = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not key:
            raise UserError(f"{word} is not of the form KEY=VALUE.")
        overrides[key.lstrip("+")] = value
    return overrides


def require_keys(overrides: Overrides, allowed: Collection[str], command: str) -> None:
    """`allowed` holds keys and whole groups."""
    for key in overrides:
        if key not in allowed and key.partition(".")[0] not in allowed:
            raise UserError(f"`retort {command}` has no use for {key}. It takes {', '.join(allowed)}.")


def unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value


def expand_sweep(overrides: Overrides) -> list[tuple[Overrides, str]]:
    """Each job's overrides, with a label made of its swept values."""
    choices = {key: _choices(key, value) for key, value in overrides.items()}
    swept = [key for key, values in choices.items() if len(values) > 1]
    jobs = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    return [(job, "-".join(f"{key}={unquoted(job[key])}" for key in swept)) for job in jobs]


def _choices(key: str, value: str) -> list[str]:
    is_factory_string = key == "knn.index" and not value.startswith(("'", '"', "choice("))
    if is_factory_string or ("," in value and key == "data.root" and matching_paths(Path(value))):
        return [value]
    try:
        override = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return value.split(",")
    if override.is_interval_sweep():
        raise UserError(f"{key}={value} has no end of values. List them, or use range(start,stop,step).")
    if not override.is_sweep_override():
        return [value]
    # Hydra's own text of a plain word has escapes, as in 1\:3.
    pairs = zip(override.sweep_iterator(), override.sweep_string_iterator(), strict=True)
    return [word if isinstance(word, str) else text for word, text in pairs]
