"""Settings that name a file or folder. A run saves absolute paths, so that it works from any folder."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from retort.config import targets
from retort.config.overrides import option_type
from retort.config.values import Values, flatten, set_value

_PATH_SETTINGS = (
    "data.root",
    "data.references",
    "data.preferences",
    "conversations.openings",
    "conversations.partner.run",
)
# The path option of each built-in class, listed here because importing the classes is slow. A user's class
# declares a path option by annotating it as a Path.
_PATH_OPTIONS = {
    "retort.pipeline.systems.mmi.Mmi": "backward",
    "evaluation.learned.coherence.Coherence": "judge",
}
_HUB_ID_OR_PATH_OPTIONS = {
    "evaluation.learned.bertscore.BertScore": "model",
    "evaluation.learned.bleurt.Bleurt": "model",
}


def path_settings(values: Values, schemas: Mapping[str, Any]) -> set[str]:
    """Return the dotted keys of the settings that may be paths.

    `schemas` maps a config section that names a class, such as `rerank`, to the dataclass of its options.
    """
    return {"run_dir", *_always_paths(values, schemas), *_maybe_paths(values)}


def make_paths_absolute(values: Values, schemas: Mapping[str, Any], saved: Values) -> None:
    """Make the paths in `values` absolute, in place.

    A path that is the same in the run's `saved` config is left alone, since a resume refuses changes.
    """
    given, earlier, path_keys = flatten(values), flatten(saved), _always_paths(values, schemas)
    for key in (*path_keys, *_maybe_paths(values)):
        value = given.get(key)
        if value == earlier.get(key):
            continue
        if isinstance(value, list) and key in path_keys:
            set_value(values, key, list(map(_absolute, value)))
        elif isinstance(value, str) and (key in path_keys or os.path.exists(_absolute(value))):  # noqa: PTH110
            set_value(values, key, _absolute(value))


def _absolute(path: object) -> str:
    # Path.expanduser raises for a name such as ~draft.txt, and Path.exists for one that is too long.
    return str(Path(os.path.expanduser(str(path))).absolute())  # noqa: PTH111


def _always_paths(values: Values, schemas: Mapping[str, Any]) -> list[str]:
    annotated = [
        f"{section}.{field.name}"
        for section, schema in schemas.items()
        for field in (fields(schema) if schema else ())
        if option_type(schema, field.name) in (Path, list[Path])
    ]
    return [*_PATH_SETTINGS, *_option_keys(values, _PATH_OPTIONS), *annotated]


def _maybe_paths(values: Values) -> list[str]:
    """Return the keys of the settings that are either a path or a Hub id."""
    return ["model.pretrained", *_option_keys(values, _HUB_ID_OR_PATH_OPTIONS)]


def _option_keys(values: Values, by_class: Mapping[str, str]) -> list[str]:
    names = {section: targets.target_name(values, section) for section in targets.sections(values)}
    return [f"{section}.{by_class[name]}" for section, name in names.items() if name in by_class]
