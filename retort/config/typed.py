"""Conversion between a config's plain values and validated dataclasses."""

import copy
import json
import re
from collections.abc import Callable
from dataclasses import asdict, fields, is_dataclass, make_dataclass
from enum import Enum
from functools import cache, lru_cache
from typing import Any, TypeVar, cast

from omegaconf import OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from conf.schema import Config
from datamodules.settings import DataSettings
from lightning_modules.settings import ModelSettings, RerankSettings
from retort.config.values import Values, flatten
from retort_core.errors import UserError, require, suggestion
from retrieval.settings import ExemplarSettings, KnnSettings

T = TypeVar("T")

# Each of these config groups selects a class or function, its target. The group is open: it accepts keys that
# its dataclass lacks, and passes them to the target as options.
OPEN_GROUPS = {
    "data": DataSettings,
    "model": ModelSettings,
    "knn": KnnSettings,
    "exemplars": ExemplarSettings,
    "rerank": RerankSettings,
}
# The config is validated in parts: each group that has a dataclass, and then all of the other keys.
_GROUP_SCHEMAS: dict[str, Any] = {
    field.name: field.type for field in fields(Config) if is_dataclass(field.type)
}
_Ungrouped = make_dataclass(
    "Config",
    [
        (field.name, field.type, copy.copy(field))
        for field in fields(Config)
        if field.name not in _GROUP_SCHEMAS
    ],
)


def literal(value: Any) -> Any:
    """Escape every string in the value, so that OmegaConf does not interpolate `${`."""
    return _mapped(
        value, lambda item: re.sub(r"(\\*)\$\{", r"\1\1\\${", item) if isinstance(item, str) else item
    )


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {
            change(key) if isinstance(key, Enum) else key: _mapped(item, change)
            for key, item in value.items()
        }
    return [_mapped(item, change) for item in value] if isinstance(value, list | tuple) else change(value)


# Building a schema is slow. Caching it is safe, because OmegaConf.merge works on a copy.
_structured: Callable[[Any], Any] = cache(OmegaConf.structured)


def typed(schema: type[T], values: Values, prefix: str = "") -> T:
    """Build the dataclass from `values`. `${...}` stays literal: only `compose_config` interpolates."""
    try:
        return cast(T, OmegaConf.to_object(OmegaConf.merge(_structured(schema), literal(values))))
    except ConfigKeyError as error:
        key, known = f"{prefix}{error.full_key}", flatten(plain(schema), prefix)
        raise UserError(f"There is no setting {key}.{suggestion(key, known)}") from error
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        hint = " To sweep over several values, add -m." if "," in reason else ""
        raise UserError(f"{prefix}{error.full_key} has a bad value: {reason}.{hint}") from error


def plain(options: Any) -> Values:
    """Return a dataclass instance's values, or a dataclass's defaults, as types that YAML can store."""
    if isinstance(options, type):
        values = OmegaConf.to_container(_structured(options), enum_to_str=True)
    else:
        values = _mapped(asdict(options), lambda item: item.name if isinstance(item, Enum) else item)
    return cast(Values, json.loads(json.dumps(values, default=str)))


def own_keys(section: str) -> set[str]:
    """Return the keys that Retort defines in a config section. Other keys are its target's options."""
    return {field.name for field in fields(OPEN_GROUPS[section])} if section in OPEN_GROUPS else {"_target_"}


def shared_options(section: str) -> tuple[str, ...]:
    """Return those of `own_keys` that the section's target may also declare as options."""
    return getattr(OPEN_GROUPS.get(section), "shared_options", ())


def typed_config(values: Values) -> Config:
    """Return the validated config, without the options of its groups' targets."""
    groups = {}
    for group, schema in _GROUP_SCHEMAS.items():
        settings = values.get(group, {})
        require(isinstance(settings, dict), group, settings, "a group of settings")
        if group in OPEN_GROUPS:
            retort_keys = own_keys(group)
            settings = {key: value for key, value in settings.items() if key in retort_keys}
        groups[group] = cached_typed(schema, settings, f"{group}.")
    ungrouped = {key: value for key, value in values.items() if key not in groups}
    return Config(**vars(cached_typed(_Ungrouped, ungrouped)), **groups)


def cached_typed(schema: Any, values: Values, prefix: str = "") -> Any:
    """Return a copy of `typed`'s cached result. OmegaConf is slow, and the same values recur often.

    Use this only for Retort's dataclasses. A user's dataclass may read files, so its result could go stale.
    """
    return copy.deepcopy(_typed_from_json(schema, json.dumps(values), prefix))


@lru_cache(maxsize=1024)
def _typed_from_json(schema: Any, values: str, prefix: str) -> Any:
    return typed(schema, json.loads(values), prefix)
