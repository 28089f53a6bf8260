"""From a config's plain values to checked dataclasses."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, cast, get_type_hints

from omegaconf import OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from conf.schema import Config
from datamodules.dialogue import SPLITS, Corpus, ReadRequest
from datamodules.settings import DataSettings
from lightning_modules.settings import ModelSettings
from retort_core.errors import UserError, suggestion

T = TypeVar("T")
Values = dict[str, Any]

# In these groups, keys beyond the schema's belong to the `options` of the reader or method that is named.
_OPEN_GROUPS = {"data": (DataSettings, "reader"), "model": (ModelSettings, "_target_")}


def flatten(values: Mapping[str, Any], prefix: str = "") -> Values:
    flat: Values = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def typed(schema: type[T], values: Values, prefix: str = "") -> T:
    try:
        return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), values)))
    except ConfigKeyError as error:
        key, known = f"{prefix}{error.full_key}", flatten(asdict(cast(Any, schema())), prefix)
        raise UserError(f"There is no setting {key}.{suggestion(key, known)}") from error
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        hint = " To sweep over several values, add -m." if "," in reason else ""
        raise UserError(f"{prefix}{error.full_key} has a bad value: {reason}.{hint}") from error


def option_values(values: Values, group: str) -> Values:
    own = {field.name for field in fields(_OPEN_GROUPS[group][0])}
    return {key: value for key, value in values[group].items() if key not in own}


@dataclass(frozen=True)
class Target:
    """A reader or a method, with its options if it takes any."""

    function: Callable[..., Any]
    options: Any

    @classmethod
    def named_in(cls, values: Values, group: str) -> "Target":
        name_key = _OPEN_GROUPS[group][1]
        function = _imported(values[group][name_key], f"{group}.{name_key}", values["config_dir"])
        schema = get_type_hints(function.__init__ if isinstance(function, type) else function).get("options")  # type: ignore[misc]
        given = option_values(values, group)
        if schema is None and given:
            raise UserError(f"There is no setting {group}.{next(iter(given))} for {values[group][name_key]}.")
        own = {field.name for field in fields(_OPEN_GROUPS[group][0])}
        if schema and (taken := [field.name for field in fields(schema) if field.name in own]):
            raise UserError(
                f"{group}.{taken[0]} is one of Retort's settings, so it would never reach {schema.__name__}. "
                "Give that option another name."
            )
        return cls(function, typed(schema, given, f"{group}.") if schema else None)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments, **({} if self.options is None else {"options": self.options}))


def _imported(name: str, key: str, config_dir: str | None) -> Any:
    # Last on the path, so that a user's file cannot hide one of Retort's packages.
    if config_dir is not None and config_dir not in sys.path:
        sys.path.append(config_dir)
    module, _, attribute = str(name).rpartition(".")
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import {key}={name}: {error}. Install its module, or put it in the --config-dir folder."
        ) from error


def typed_config(values: Values) -> Config:
    known = dict(values)
    for group in _OPEN_GROUPS:
        options = option_values(values, group)
        known[group] = {key: value for key, value in values[group].items() if key not in options}
    return typed(Config, known)


def read_corpus(values: Values) -> Corpus:
    data = typed_config(values).data
    request = ReadRequest(Path(data.root) if data.root else None, data.languages, data.split_seed)
    corpus = cast(Corpus, Target.named_in(values, "data")(request))
    if missing := [split for split in SPLITS if split not in corpus.splits]:
        raise UserError(
            f"data.reader={data.reader} gave no {missing[0]} split. It must give {', '.join(SPLITS)}."
        )
    return corpus
