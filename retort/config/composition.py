"""A job's config: Hydra's groups, or an earlier run's config, with the user's overrides on top."""

import copy
from collections.abc import Collection, Hashable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, cast, get_origin

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from conf.schema import DEVICE_KEYS, Config, ConversationSettings
from evaluation.scores.baselines import BASELINES
from evaluation.scores.catalogue import METRICS
from evaluation.scores.perplexity import LIKELIHOODS
from lightning_modules.settings import LIKELIHOOD_MONITORS, OPTIM_ALGORITHMS
from retort.config import targets
from retort.config.overrides import Overrides, option_type, parsed, unquoted
from retort.config.paths import make_paths_absolute, path_settings
from retort.config.targets import LIST_GROUPS
from retort.config.typed import OPEN_GROUPS, literal, own_keys, plain, shared_options, typed_config
from retort.config.values import Values, changed_keys, flatten, merged, section_at, set_value
from retort_core.errors import UserError, require, require_choice, suggestion
from retort_core.plugins import is_built_in

GROUPS = (
    "experiment",
    "data",
    "model",
    "lora",
    "optim",
    "knn",
    "exemplars",
    "decode",
    "rerank",
    "conversations",
    *LIST_GROUPS,
    "trainer",
    "logger",
)
# Choosing a group normally replaces all of its saved settings. For these groups, it resets only the listed
# keys. For example, `decode=beam` keeps the saved `decode.max_tokens`.
_CHOICE_KEYS = {
    "trainer": DEVICE_KEYS,
    "logger": ("logger.name",),
    "decode": tuple(f"decode.{key}" for key in ("beams", "top_k", "top_p", "temperature")),
} | {
    group: tuple(f"{group}.{key}" for key in schema.choice_keys)
    for group, schema in OPEN_GROUPS.items()
    if hasattr(schema, "choice_keys")
}
# Setting one of these keys on the command line unsets the key that it maps to. Otherwise, for example, the
# default trainer.max_epochs could end training before the requested trainer.max_steps.
_UNSETS = {
    "data.batch_size": "data.batch_tokens",
    "data.batch_tokens": "data.batch_size",
    "trainer.max_steps": "trainer.max_epochs",
}

# Advice for settings that users may expect, but that Retort does not have.
_ADVICE = {
    "trainer.accumulate_grad_batches": " Gradient accumulation is automatic. Set data.batch_size or "
    "data.batch_tokens for one optimiser step, and data.device_tokens for what fits in memory."
}

# Maps a --config-dir and a choice of groups to the config that Hydra composed from them.
GroupCache = dict[Hashable, Values]
_BUILT_IN_GROUPS: GroupCache = {}

# The schema is stored as plain values, so that a group's file may add the options of its reader or method.
ConfigStore.instance().store("schema", asdict(Config()))
OmegaConf.register_new_resolver("if_set", lambda value, then, otherwise: then if value else otherwise)


def compose_config(
    overrides: Overrides,
    config_dir: Path | None = None,
    saved: Values | None = None,
    imports: Collection[str] = targets.CODE_GROUPS,
    group_cache: GroupCache | None = None,
) -> Values:
    """Return the validated, resolved settings. `saved` supplies any that the overrides do not set.

    A section such as `model` names a class or function, which declares the types of that section's options.
    To find them, user code is imported, but only for the groups in `imports`. Calls that share a
    `group_cache` read each choice of groups from `config_dir` only once.
    """
    if config_dir is not None and not config_dir.expanduser().is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    folder = str(config_dir.expanduser().resolve()) if config_dir else (saved or {}).get("config_dir")
    overrides = _with_shorthands_expanded(overrides)
    groups = {key: unquoted(value) for key, value in overrides.items() if key in GROUPS}
    values = _from_groups(groups, folder, group_cache)
    values["config_dir"] = folder
    values["experiment_name"] = groups.get("experiment")
    asks_to_send_text = "logger.log_text" in overrides or values["logger"]["log_text"]
    if saved is not None:
        values = _apply_groups_to_saved(literal(saved), values, groups, _from_groups({}, None)) | {
            "config_dir": folder
        }
    key_overrides = {key: text for key, text in overrides.items() if key not in GROUPS}
    for key in [key for key in key_overrides if key.endswith("._target_") or key == "data.reader"]:
        _set_target(values, key, key_overrides.pop(key))

    schemas = {
        section: targets.schema_of(values, section)
        for section in _sections_to_import(values, overrides, imports, is_new=saved is None)
    }
    for section, schema in schemas.items():
        given = section_at(values, section)
        given |= merged(plain(schema) if schema else {}, given)
    paths = path_settings(values, schemas)
    for key, text in key_overrides.items():
        value = parsed(text, _setting_type(key, values, schemas))
        set_value(values, key, literal(value) if key in paths else value)
    for key, other in _UNSETS.items():
        if key in overrides and other not in overrides and flatten(values)[key] not in (None, "-1"):
            set_value(values, other, None)
    if saved is not None and not asks_to_send_text:
        _withdraw_consent_to_send_text(values, saved)
    values = _resolve_and_validate(
        values | {"config_dir": literal(values["config_dir"])}, schemas, saved or {}
    )
    if saved is None or "trainer.monitor" in overrides:
        monitorable = [name for name, metric in METRICS.items() if metric.higher_is_better is not None]
        monitors = [*LIKELIHOOD_MONITORS, *monitorable, *values["metrics"]]
        require_choice("trainer.monitor", values["trainer"]["monitor"], monitors)
    return values


def with_typed_options(values: Values, sections: Collection[str]) -> Values:
    """Return the values with these sections' options converted to their types, and defaults filled in."""
    values = copy.deepcopy(values)
    for section in sections:
        if (options := targets.Target.named_in(values, section).options) is not None:
            section_at(values, section).update(plain(options))
    return values


def _with_shorthands_expanded(overrides: Overrides) -> Overrides:
    """Give the full keys to `conversations.partner=FOLDER`, `optim=muon` and `optim=adamw`."""
    full_keys = {"conversations.partner": "conversations.partner.run"}
    # Replacing the whole `optim` group would also discard the model's learning rate and label smoothing.
    if unquoted(overrides.get("optim", "")) in OPTIM_ALGORITHMS:
        full_keys["optim"] = "optim.algorithm"
    return {full_keys.get(key, key): text for key, text in overrides.items()}


def _from_groups(groups: Overrides, folder: str | None, cache: GroupCache | None = None) -> Values:
    """Compose the groups. Hydra is slow, so built-in groups are cached even without a `cache`."""
    if folder is None:
        cache = _BUILT_IN_GROUPS
    elif cache is None:  # the user's files may change between calls
        cache = {}
    if (key := (folder, *groups.items())) not in cache:
        cache[key] = _composed(groups, folder)
    return copy.deepcopy(cache[key])


def _composed(groups: Overrides, folder: str | None) -> Values:
    search = [f"hydra.searchpath=['file://{_escaped(folder)}']"] if folder and Path(folder).is_dir() else []
    try:
        with initialize_config_module("conf", version_base="1.3"):
            loader = GlobalHydra.instance().config_loader()
            words = []
            for group, choice in groups.items():
                is_list = group in LIST_GROUPS
                choices = (parsed(choice, list[str]) or ["none"]) if is_list else [choice]
                for option in choices:
                    require_choice(group, option, loader.get_group_options(group, None, "config", search))
                words.append(f"{group}=[{','.join(choices)}]" if is_list else f"{group}={choice}")
            composed = compose("config", [*words, *search])
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(f"The config does not compose: {error}") from error
    return cast(Values, OmegaConf.to_container(composed))


def _escaped(text: str) -> str:
    return text.replace("'", "\\'")


def _apply_groups_to_saved(saved: Values, composed: Values, groups: Overrides, defaults: Values) -> Values:
    """Return the saved config with the changes that choosing `groups` makes.

    `composed` is Hydra's config with those groups, and `defaults` is Hydra's config without them.
    """
    values, composed_by_key = copy.deepcopy(saved), flatten(composed)
    values |= {group: composed[group] for group in groups.keys() - {"experiment", *_CHOICE_KEYS}}
    if values["data"]["name"] == saved["data"]["name"]:
        values["data"]["root"] = saved["data"]["root"]
    # These groups keep their general settings, but take the options of the newly chosen class.
    for group in groups.keys() & _CHOICE_KEYS.keys() & OPEN_GROUPS.keys():
        kept = {key: value for key, value in values[group].items() if key in own_keys(group)}
        values[group] = kept | targets.option_values(composed, group)
    keys = [key for key in changed_keys(defaults, composed) if key in composed_by_key]
    for key in [*keys, *(key for group in groups for key in _CHOICE_KEYS.get(group, ()))]:
        set_value(values, key, composed_by_key[key])
    return values


def _withdraw_consent_to_send_text(values: Values, saved: Values) -> None:
    """Reset `logger.log_text=true`, since consent to upload dialogues is for one run and one logger."""
    is_same_run = saved["run_dir"] is not None and saved["logger"]["name"] == values["logger"]["name"]
    if values["logger"]["log_text"] and not is_same_run:
        values["logger"]["log_text"] = None


def _set_target(values: Values, key: str, text: str) -> None:
    """Set the key that names a section's class or function: its `_target_`, or `data.reader`."""
    section, _, name = key.rpartition(".")
    is_entry = section.partition(".")[0] in LIST_GROUPS and "." in section
    if not is_entry and (section not in OPEN_GROUPS or name not in own_keys(section)):
        raise _unknown_setting(key, values)
    if section in _CHOICE_KEYS and targets.target_name(values, section) != parsed(text, str):
        _drop_options(values, section)
    set_value(values, key, parsed(text, str))


def _drop_options(values: Values, group: str) -> None:
    """Unset the options of a class that is about to be replaced. A user's class is not imported."""
    if is_built_in(targets.target_name(values, group)) and (schema := targets.schema_of(values, group)):
        for option in {field.name for field in fields(schema)} - own_keys(group):
            values[group].pop(option, None)
    values[group] |= dict.fromkeys(shared_options(group))


def _sections_to_import(
    values: Values, overrides: Overrides, imports: Collection[str], is_new: bool
) -> list[str]:
    """Return the sections whose code must be imported to find their options' types and defaults.

    Imports are slow, so most built-in code is skipped: its YAML file already lists every option.
    """
    chosen = []
    for section in targets.sections(values, [group for group in targets.CODE_GROUPS if group != "callbacks"]):
        group, built_in = section.partition(".")[0], is_built_in(targets.target_name(values, section))
        keys = [key.removeprefix(f"{section}.") for key in overrides if key.startswith(f"{section}.")]
        has_overridden_option = any(
            key not in own_keys(section) or key == targets.target_key(section) for key in keys
        )
        is_chosen = (is_new or group in overrides) and (section == "data" or not built_in)
        if (has_overridden_option or is_chosen) and (built_in or group in imports):
            chosen.append(section)
    return chosen


def _setting_type(key: str, values: Values, schemas: dict[str, Any]) -> Any:
    """Return the type to parse this setting's command-line value as."""
    group, _, rest = key.partition(".")
    for section, schema in (schemas | {"conversations": ConversationSettings}).items():
        if key.startswith(f"{section}.") and (kind := option_type(schema, key.removeprefix(f"{section}."))):
            return kind
    known = flatten(values)
    if group in LIST_GROUPS and rest in values[group]:
        return Any  # setting an entry to `null` removes it
    if group == "callbacks" and rest.partition(".")[0] in values[group]:
        return Any  # any argument of its constructor
    if key not in known:
        raise _unknown_setting(key, values)
    if (declared := option_type(Config, key)) is int:
        return int
    if isinstance(known[key], list) or get_origin(declared) is list:
        return list[str]
    is_option = group in LIST_GROUPS or (group in OPEN_GROUPS and rest not in own_keys(group))
    return Any if is_option and not isinstance(known[key], str) else str


def _unknown_setting(key: str, values: Values) -> UserError:
    known = list(flatten(values))
    full_keys = [name for name in known if name.endswith(f".{key}")]
    nearest = f" Did you mean {full_keys[0]}?" if full_keys else suggestion(key, [*known, *GROUPS])
    return UserError(f"There is no setting {key}.{_ADVICE.get(key, nearest)}")


def _resolve_and_validate(values: Values, schemas: dict[str, Any], saved: Values) -> Values:
    try:
        # OmegaConf is slow, so a new config skips it unless some value refers to another.
        if saved or "${" in str(values):
            values = cast(Values, OmegaConf.to_container(OmegaConf.create(values), resolve=True))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key} cannot be resolved: {str(error).splitlines()[0]}") from error
    if isinstance(values["trainer"]["devices"], list):
        values["trainer"]["devices"] = str(values["trainer"]["devices"])
    for group in LIST_GROUPS:
        values[group] = {name: entry for name, entry in values[group].items() if entry is not None}
        for name, entry in values[group].items():
            require(
                isinstance(entry, dict) and "_target_" in entry,
                f"{group}.{name}",
                entry,
                "an entry with a _target_",
            )
    for name in values["metrics"]:
        is_available = (
            name.isidentifier()
            and name not in (*METRICS, *LIKELIHOODS, "n")
            and not name.startswith(("clean_", "novel_"))
        )
        require(is_available, "A metric's name", name, "an identifier that no built-in score uses")
    for name in values["systems"]:
        is_available = name.isidentifier() and name not in (
            "model",
            "knn",
            "exemplars",
            "reference",
            values["rerank"]["name"],
            *BASELINES,
        )
        require(is_available, "A system's name", name, "an identifier that no other system or reranker uses")
    make_paths_absolute(values, schemas, saved)
    config = typed_config(values)
    config.name = config.name or config.experiment_name or f"{config.model.name}-{config.data.name}"
    finished = asdict(config)
    for group in OPEN_GROUPS:
        finished[group] |= targets.option_values(values, group)
        _refuse_unused_options(finished, group)
    return with_typed_options(
        finished, [section for section in targets.sections(finished) if section in schemas]
    )


def _refuse_unused_options(values: Values, group: str) -> None:
    """Refuse options that are set in a group that is switched off, where they would have no effect."""
    given = [f"{group}.{key}" for key in shared_options(group) if values[group][key] is not None]
    if given and group not in targets.sections(values):
        default = OPEN_GROUPS[group]().name
        raise UserError(f"{' and '.join(given)} would do nothing with {group}=none. Add {group}={default}.")
