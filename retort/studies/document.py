"""A study's YAML file as plain values. Each scalar stays text, as it is on the command line."""

from collections import Counter
from collections.abc import Collection, Hashable
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from retort.config.overrides import Overrides
from retort.config.values import Values, flatten
from retort_core.errors import UserError, require, require_choice, suggestion

_SHIPPED = Path(str(files("conf") / "studies"))
_KEPT_TAGS = ("tag:yaml.org,2002:merge", "tag:yaml.org,2002:null")


class _Loader(yaml.SafeLoader):
    """YAML would read the ratio 1:3 as 63, and would let a second row of one name replace the first."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set[Hashable]()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen or key.tag == _KEPT_TAGS[1]:
                raise yaml.MarkedYAMLError(
                    problem="this key is repeated, or is no name", problem_mark=key.start_mark
                )
            seen.add(key.value)
        return node


def shipped_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.yaml"))}


def study_file(name: str, folder: Path = Path()) -> Path:
    """A file, or else the shipped study of that name."""
    path, shipped = folder / Path(name).expanduser(), shipped_studies()
    if path.is_file():
        return path
    if name not in shipped:
        raise UserError(
            f"{name} is no file, and none of the shipped studies: {', '.join(shipped)}."
            + suggestion(name, shipped)
        )
    return shipped[name]


def read_document(path: Path, extended_by: Collection[Path] = ()) -> Values:
    """On top of the study that it extends: settings add to that one's, and other keys replace its own."""
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself.")
    try:
        with path.open("rb") as stream:
            document = mapping(yaml.load(stream, _Loader), str(path))
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if "extends" not in document:
        return document
    base = read_document(
        study_file(text(document.pop("extends"), "extends"), path.parent), [*extended_by, path.resolve()]
    )
    settings = [overrides(one.get("settings"), "settings") for one in (base, document)]
    return base | document | {"settings": settings[0] | settings[1]}


def mapping(value: Any, key: str, allowed: Collection[str] = ()) -> Values:
    require(value is None or isinstance(value, dict), key, value, "keys with values")
    for name in value if value and allowed else ():
        require_choice(f"A key of {key}", name, allowed)
    return dict(value or {})


def text(value: Any, key: str) -> str:
    require(isinstance(value, str) and bool(value.strip()), key, value or "empty", "one value")
    return value


def listed(value: Any) -> list[Any]:
    """One value stands for a list of one."""
    return [] if value is None else value if isinstance(value, list) else [value]


def texts(value: Any, key: str) -> list[str]:
    return [text(one, key) for one in listed(value)]


def count(value: Any, key: str, least: int = 1) -> int:
    is_whole = text(value, key).isdecimal() and len(value) < 20
    require(is_whole and int(value) >= least, key, value, f"a whole number from {least}")
    return int(value)


def typed_value(value: Any, key: str) -> str:
    if isinstance(value, list):
        return f"[{','.join(texts(value, key))}]"
    return "null" if value in (None, "") else text(value, key)


def overrides(value: Any, key: str) -> Overrides:
    """Keys may be dotted or nested."""
    try:
        pairs = [pair for name, one in mapping(value, key).items() for pair in flatten({name: one}).items()]
    except RecursionError as error:
        raise UserError(f"{key} contains itself.") from error
    if twice := [name for name, times in Counter(name for name, _ in pairs).items() if times > 1]:
        raise UserError(f"{key} gives {twice[0]} twice.")
    return {name: typed_value(one, f"{key}: {name}") for name, one in pairs}
