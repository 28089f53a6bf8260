"""Importing and instantiating the classes and functions that a config names.

A section is a part of the config that names code, such as `model` or `metrics.bleurt`. Its `_target_` key
(`reader`, for `data`) gives the import path. Keys that Retort does not define go to that code as its options.
"""

import json
import os
import sys
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, fields, replace
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, cast

from datamodules.audit.audited import limited
from datamodules.dialogue import SPLITS, Corpus, Dialogue, ReadRequest, References
from datamodules.examples import backwards, cut_splits
from datamodules.preferences import with_preferences
from datamodules.references import read_references
from evaluation.metric import Metric
from evaluation.scores.catalogue import METRICS
from retort.config.sources import source_files
from retort.config.typed import (
    OPEN_GROUPS,
    cached_typed,
    literal,
    own_keys,
    shared_options,
    typed,
    typed_config,
)
from retort.config.values import Values, flatten, section_at
from retort_core.errors import UserError
from retort_core.files import weights_hash
from retort_core.plugins import is_built_in, options_schema

T = TypeVar("T")

LIST_GROUPS = ("systems", "stages", "metrics", "callbacks")  # each holds any number of named sections
CODE_GROUPS = ("data", "model", "knn", "exemplars", "rerank", *LIST_GROUPS)  # these can name code
REPLYING_GROUPS = ("knn", "exemplars", "systems", "rerank")  # their code runs when a trained model replies


def sections(values: Values, groups: Collection[str] = CODE_GROUPS) -> list[str]:
    """Return the dotted keys of the sections that name code."""
    entries = [f"{group}.{name}" for group in LIST_GROUPS for name, entry in values[group].items() if entry]
    named = [*(group for group in OPEN_GROUPS if _is_on(values, group)), *entries]
    return [section for section in named if section.partition(".")[0] in groups]


def _is_on(values: Values, group: str) -> bool:
    """Return whether a group is active.

    `data` and `model` always are. Any other group needs `enabled=true` or, without that key, a `_target_`.
    """
    switch = "enabled" if "enabled" in own_keys(group) else "_target_"
    return group not in REPLYING_GROUPS or bool(values[group][switch])


def target_key(section: str) -> str:
    return "reader" if section == "data" else "_target_"


def target_name(values: Values, section: str) -> str:
    return str(section_at(values, section).get(target_key(section)))


def option_values(values: Values, section: str) -> Values:
    return {key: value for key, value in section_at(values, section).items() if key not in own_keys(section)}


def outside_code(values: Values, groups: Collection[str] = CODE_GROUPS) -> list[str]:
    """Return `key=name` for each class or function in these groups that is not Retort's."""
    names = {
        f"{section}.{target_key(section)}": target_name(values, section)
        for section in sections(values, groups)
    }
    return [f"{key}={name}" for key, name in names.items() if not is_built_in(name)]


def imported(values: Values, section: str) -> Any:
    """Import and return the class or function that a section names."""
    # The folder goes last on sys.path, so that a user's file cannot hide one of Retort's packages.
    name, folder = target_name(values, section), values["config_dir"]
    if folder is not None and folder not in sys.path and not is_built_in(name):
        sys.path.append(folder)
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import {section}.{target_key(section)}={name}: {error}. Install its module, or put it "
            "in the --config-dir folder."
        ) from error


def schema_of(values: Values, section: str) -> Any:
    """Return the dataclass of the section's options, or None."""
    schema = options_schema(imported(values, section))
    reserved = own_keys(section).difference(shared_options(section))
    if schema and (taken := [field.name for field in fields(schema) if field.name in reserved]):
        raise UserError(
            f"{section}.{taken[0]} is one of Retort's settings, so it would never reach {schema.__name__}. "
            "Give that option another name."
        )
    return schema


def input_files(values: Values, section: str) -> dict[str, Path]:
    """Return the source files of a section's code, and the files and folders that its options name."""
    files, options = source_files(imported(values, section)), Target.named_in(values, section).options
    for key, value in flatten(asdict(options) if options else {}, f"{section}.").items():
        for number, item in enumerate(value if isinstance(value, list) else [value]):
            label = f"{key}[{number}]" if isinstance(value, list) else key
            if isinstance(item, Path | str) and os.path.isfile(f"{item}/run.json"):  # noqa: PTH113
                # For a run folder, only the checkpoint counts, since the logs and the report may change.
                files[label] = Path(item, "checkpoints", "best.ckpt")
            elif isinstance(item, Path) or (isinstance(item, str) and os.path.isfile(item)):  # noqa: PTH113
                files[label] = Path(item)
    return files


@dataclass(frozen=True)
class Target:
    """A class or function, with its options if it takes any."""

    function: Callable[..., Any]
    options: Any

    @classmethod
    def named_in(cls, values: Values, section: str, base: type | None = None) -> "Target":
        function, name = imported(values, section), target_name(values, section)
        if base is not None and not (isinstance(function, type) and issubclass(function, base)):
            raise UserError(f"{section}._target_={name} is not a subclass of {base.__name__}.")
        schema, given = schema_of(values, section), option_values(values, section)
        for field in fields(schema) if schema else ():
            if field.name in shared_options(section) and values[section][field.name] is not None:
                given[field.name] = values[section][field.name]
        if schema is None and given:
            raise UserError(f"There is no setting {section}.{next(iter(given))} for {name}.")
        to_options = cached_typed if is_built_in(name) else typed
        return cls(function, to_options(schema, given, f"{section}.") if schema else None)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments, **({} if self.options is None else {"options": self.options}))


def read_corpus(values: Values, *, for_testing: bool = False) -> Corpus:
    """Read the corpus with `data.references` and, unless it is only `for_testing`, `data.preferences`."""
    data, corpus = typed_config(values).data, read_dialogues(values, for_testing)
    if data.references:
        test = limited(corpus, data.limit).splits["test"]
        corpus = replace(corpus, references=further_references(values, test))
    return corpus if for_testing else with_preferences(corpus, data)


def read_dialogues(values: Values, for_testing: bool = False) -> Corpus:
    """Call the corpus reader. The files of `data.references` and `data.preferences` are not read."""
    data = typed_config(values).data
    root = Path(data.root) if data.root else None
    request = ReadRequest(root, data.languages, data.split_seed, for_testing)
    corpus = cast(Corpus, Target.named_in(values, "data")(request))
    if missing := [split for split in SPLITS if split not in corpus.splits]:
        raise UserError(
            f"data.reader={data.reader} gave no {missing[0]} split. It must give {', '.join(SPLITS)}."
        )
    if data.turns == "reversed":
        corpus = replace(
            corpus, splits={name: list(map(backwards, split)) for name, split in corpus.splits.items()}
        )
    return corpus


def further_references(values: Values, test: list[Dialogue]) -> References:
    """Read the extra test references from the file that `data.references` names, if there is one."""
    if (path := values["data"]["references"]) is None:
        return {}
    # The references belong to the test split. A run that evaluates on `valid` stores them for a later test.
    settings = replace(typed_config(values).data, evaluate_on="test")
    return read_references(Path(path).expanduser(), cut_splits({"test": test}, settings)["test"])


def make_metrics(values: Values, names: Collection[str] | None = None) -> dict[str, Metric]:
    """Return the built-in metrics, followed by those of the config's metrics in `names` (default: all)."""
    metrics = dict(METRICS)
    for name in (name for name in values["metrics"] if names is None or name in names):
        metrics[name] = Target.named_in(values, f"metrics.{name}", Metric)()
        metrics[name].title = metrics[name].title or name
        metrics[name].identity = metrics[name].identity or _identity(values["metrics"][name])
    return metrics


def _identity(settings: Values) -> str:
    """Return a metric's settings as JSON, with each path to model weights replaced by the weights' hash."""
    hashes = {
        key: weights_hash(Path(value))
        for key, value in settings.items()
        if isinstance(value, str) and Path(value).name and os.path.exists(value)  # noqa: PTH110
    }
    return json.dumps(
        settings | {key: f"weights {digest}" for key, digest in hashes.items() if digest}, sort_keys=True
    )


def make_callbacks(values: Values, base: type[T]) -> list[T]:
    """Make the callbacks, whose keys are their constructors' arguments as in lightning-hydra-template."""
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    callbacks = []
    for section in sections(values, ["callbacks"]):
        imported(values, section)
        # Escape `${` twice, because `instantiate` resolves interpolations twice.
        arguments = literal(literal(section_at(values, section)))
        try:
            callbacks.append(instantiate(arguments, _convert_="all"))
        except InstantiationException as error:
            raise UserError(f"Cannot instantiate {section}: {error.__cause__ or error}") from error
        if not isinstance(callbacks[-1], base):
            raise UserError(f"{section}._target_={target_name(values, section)} is not a {base.__name__}.")
    return callbacks
