"""A job's config: Hydra's groups, or an earlier run's config, with the user's overrides on top."""

import copy
import json
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from conf.schema import DEVICE_KEYS, Config
from retort.config.overrides import Overrides, unquoted
from retort.config.typed import Target, Values, flatten, option_values, typed_config
from retort_core.errors import UserError, require_choice, suggestion

GROUPS = ("experiment", "data", "model", "optim", "knn", "decode", "trainer", "logger")
# On top of a saved config, choosing one of these groups resets only the keys that make up the choice.
_CHOICE_KEYS = {
    "trainer": DEVICE_KEYS,
    "logger": ("logger.name",),
    "decode": tuple(f"decode.{key}" for key in ("beams", "top_k", "top_p", "temperature")),
    "knn": tuple(
        f"knn.{key}"
        for key in ("name", "enabled", "adaptive", "k", "weight", "temperature", "index", "probes", "rerank")
    ),
}
# Typing one of these keys unsets the other, whose default would otherwise hold it back.
_UNSETS = {
    "data.batch_size": "data.batch_tokens",
    "data.batch_tokens": "data.batch_size",
    "trainer.max_steps": "trainer.max_epochs",
}

_ADVICE = {
    "trainer.accumulate_grad_batches": " Set data.batch_size or data.batch_tokens for a whole step, "
    "and data.device_tokens for what fits in memory; accumulation follows from them."
}

# As plain values, so that a group's file may add the options of its reader or method.
ConfigStore.instance().store("schema", asdict(Config()))
OmegaConf.register_new_resolver("if_set", lambda value, then, otherwise: then if value else otherwise)


def compose_config(
    overrides: Overrides, config_dir: Path | None = None, saved: Values | None = None
) -> Values:
    """Checked, resolved values. With `saved`, whatever the overrides leave alone comes from there."""
    if config_dir is not None and not config_dir.expanduser().is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    folder = str(config_dir.expanduser().resolve()) if config_dir else (saved or {}).get("config_dir")
    groups = {key: unquoted(value) for key, value in overrides.items() if key in GROUPS}
    values = _from_groups(groups, folder)
    values["config_dir"] = folder
    values["experiment_name"] = groups.get("experiment")
    if saved is not None:
        values = _on_top_of(saved, values, groups, _from_groups({}, folder))
    if saved is None or "data" in groups:
        _add_reader_defaults(values)
    for key, value in overrides.items():
        if key not in GROUPS:
            _override(values, key, value)
    for key, other in _UNSETS.items():
        if key in overrides and other not in overrides and flatten(values)[key] not in (None, "-1"):
            _set(values, other, None)
    return _finished(values, check_reader=saved is None or any(key.startswith("data") for key in overrides))


def read_config(path: Path) -> Values:
    """A saved config, with the default for any setting that is newer than the file."""
    try:
        saved = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the config {path}: {error}") from error
    if not isinstance(saved, dict) or not all(isinstance(saved.get(group, {}), dict) for group in GROUPS):
        raise UserError(f"{path} is not a run's config.")
    values = asdict(Config())
    for key, value in flatten(saved).items():
        _set(values, key, value)
    return values


def changed_keys(before: Values, after: Values) -> list[str]:
    old, new = flatten(before), flatten(after)
    return [key for key in old | new if old.get(key) != new.get(key)]


def _from_groups(groups: Overrides, folder: str | None) -> Values:
    search = [f"hydra.searchpath=['file://{_escaped(folder)}']"] if folder and Path(folder).is_dir() else []
    try:
        with initialize_config_module("conf", version_base="1.3"):
            loader = GlobalHydra.instance().config_loader()
            for group, choice in groups.items():
                require_choice(group, choice, loader.get_group_options(group, None, "config", search))
            composed = compose(
                "config", [*(f"{group}={choice}" for group, choice in groups.items()), *search]
            )
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(f"The config does not compose: {error}") from error
    return cast(Values, OmegaConf.to_container(composed))


def _escaped(text: str) -> str:
    return text.replace("'", "\\'")


def _on_top_of(saved: Values, composed: Values, groups: Overrides, defaults: Values) -> Values:
    values, fresh = copy.deepcopy(saved), flatten(composed)
    values |= {group: composed[group] for group in groups.keys() - {"experiment", *_CHOICE_KEYS}}
    if values["data"]["name"] == saved["data"]["name"]:
        values["data"]["root"] = saved["data"]["root"]
    keys = [key for key in changed_keys(defaults, composed) if key in fresh]
    for key in [*keys, *(key for group in groups for key in _CHOICE_KEYS.get(group, ()))]:
        _set(values, key, fresh[key])
    return values


def _add_reader_defaults(values: Values) -> None:
    if (options := Target.named_in(values, "data").options) is not None:
        values["data"] |= asdict(options)


def _set(values: Values, key: str, value: Any) -> None:
    *groups, name = key.split(".")
    for group in groups:
        values = values.setdefault(group, {})
    values[name] = value


def _override(values: Values, key: str, typed_in: str) -> None:
    known = flatten(values)
    if key not in known:
        in_a_group = [name for name in known if name.endswith(f".{key}")]
        nearest = f" Did you mean {in_a_group[0]}?" if in_a_group else suggestion(key, [*known, *GROUPS])
        raise UserError(f"There is no setting {key}.{_ADVICE.get(key, nearest)}")
    value: Any = unquoted(typed_in)
    if typed_in in ("null", "None", ""):
        value = None
    elif isinstance(known[key], list):
        value = [unquoted(item.strip()) for item in value.strip("[]").split(",") if item.strip()]
    elif key.removeprefix("model.") in option_values(values, "model") and not isinstance(known[key], str):
        value = _method_option(typed_in)
    _set(values, key, value)


def _method_option(typed_in: str) -> Any:
    """A value by its looks: the method's types are known only where it is imported, which takes seconds."""
    if ratio := re.fullmatch(r"(\d+):([1-9]\d*)", typed_in):
        return int(ratio[1]) / int(ratio[2])
    for parse in (json.loads, float):
        with suppress(ValueError):
            return parse(typed_in.lower() if typed_in in ("True", "False") else typed_in)
    return unquoted(typed_in)


def _finished(values: Values, check_reader: bool) -> Values:
    if check_reader:
        _add_reader_defaults(values)
    try:
        values = cast(Values, OmegaConf.to_container(OmegaConf.create(values), resolve=True))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key} cannot be resolved: {str(error).splitlines()[0]}") from error
    if isinstance(values["trainer"]["devices"], list):
        values["trainer"]["devices"] = str(values["trainer"]["devices"])
    config = typed_config(values)
    if not config.knn.enabled and (config.knn.k, config.knn.weight, config.knn.temperature) != (None,) * 3:
        raise UserError("knn.k, knn.weight and knn.temperature do nothing with knn=none. Add knn=tuned.")
    config.name = config.name or config.experiment_name or f"{config.model.name}-{config.data.name}"
    if config.data.root is not None:
        config.data.root = str(Path(config.data.root).expanduser().absolute())
    if config.model.pretrained is not None and (local := Path(config.model.pretrained).expanduser()).is_dir():
        config.model.pretrained = str(local.absolute())
    finished = asdict(config)
    for group in ("data", "model"):
        finished[group] |= option_values(values, group)
    return finished
