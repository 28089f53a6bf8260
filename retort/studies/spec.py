"""What a study asks for: its rows, seeds and claims."""

import math
from dataclasses import dataclass
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Any

from evaluation.scores.baselines import BASELINES
from evaluation.scores.subsets import SUBSETS
from retort.config.overrides import Overrides
from retort.config.parsing import parsed
from retort.config.targets import CODE_GROUPS
from retort.config.values import Values, flatten
from retort.studies.document import (
    count,
    listed,
    mapping,
    overrides,
    read_document,
    study_file,
    text,
    texts,
    typed_value,
)
from retort_core.errors import UserError, require, require_choice
from retort_core.names import file_name

_KEYS = ("settings", "seeds", "each", "rows", "baseline", "metrics", "claims", "exhibits", "slurm")
_CLAIM_KEYS = ("better", "than", "in", "subset", "corpus", "task", "than_task", "same_within")
_SET_BY_THE_STUDY = ("seed", "name", "run_dir", "resume", "trainer.fast_dev_run")


@dataclass(frozen=True)
class StudyRow:
    name: str
    variants: dict[str, Overrides]  # by a label, which is empty unless the row has `each`
    system: str | None
    replies: list[Path]  # another tool's, with a file for each of its seeds


Row = StudyRow


@dataclass(frozen=True)
class Claim:
    better: str
    than: list[str]
    metrics: list[str]
    subsets: list[str]  # none stands for novel
    corpus: str | None
    tasks: list[str]  # none stands for each that both sides have
    than_task: str | None
    same_within: float | None = None  # claims that the gap is smaller than this, in either direction

    def covers(self, corpus: str, task: str) -> bool:
        return self.corpus in (None, corpus) and (not self.tasks or task in self.tasks)


@dataclass(frozen=True)
class Study:
    name: str
    rows: list[StudyRow]
    seeds: list[int]
    baseline: str
    metrics: list[str]  # the tables' columns; none stands for all
    claims: list[Claim]
    exhibits: dict[str, Values]
    slurm: Overrides

    @classmethod
    def read(cls, name: str, typed: Overrides) -> "Study":
        """`typed` comes from the command line, and has the last word in every row."""
        path = study_file(name)
        document = read_document(path)
        try:
            return cls._of(path.stem, mapping(document, "a study", _KEYS), typed)
        except UserError as error:
            raise UserError(f"{path}: {error}") from error

    @classmethod
    def _of(cls, name: str, document: Values, typed: Overrides) -> "Study":
        slurm = {
            key.removeprefix("slurm."): value for key, value in typed.items() if key.startswith("slurm.")
        }
        document |= {"seeds": parsed(typed["seeds"], list[str])} if "seeds" in typed else {}
        typed = {
            key: value for key, value in typed.items() if key.partition(".")[0] not in ("slurm", "seeds")
        }
        rows = [_row(*one, document, typed) for one in mapping(document.get("rows"), "rows").items()]
        names = [row.name for row in rows]
        require(bool(rows), "rows", "empty", "at least one row")
        if len({file_name(name).casefold() for name in names}) < len(names):
            raise UserError("Two rows differ only in case or spacing, so their folders would be one.")
        given = document.get("seeds", ["0"])
        require(isinstance(given, list), "seeds", given, "a list, such as [0, 1, 2]")
        seeds = [count(seed, "seeds", 0) for seed in given]
        require(0 < len(seeds) == len(set(seeds)), "seeds", seeds, "different numbers")
        baseline = text(document.get("baseline", names[0]), "baseline")
        require_choice("baseline", baseline, names)
        claims = [
            _claim(one, f"claim {number}", names)
            for number, one in enumerate(listed(document.get("claims")), 1)
        ]
        return cls(
            name,
            rows,
            seeds,
            baseline,
            texts(document.get("metrics"), "metrics"),
            claims,
            mapping(document.get("exhibits"), "exhibits"),
            overrides(document.get("slurm"), "slurm") | slurm,
        )


def _row(name: str, content: Any, document: Values, typed: Overrides) -> StudyRow:
    key = f"the row {text(name, 'The name of a row')}"
    require(name not in BASELINES, "The name of a row", name, "none of the built-in baselines' names")
    content = mapping(content, key)
    system, replies = content.pop("system", None), texts(content.pop("replies", None), f"replies of {key}")
    each = flatten(mapping(content.pop("each", document.get("each")), f"each of {key}"))
    own = overrides(content, key)
    choices = {
        setting: [typed_value(one, f"each: {setting}") for one in listed(values) or [None]]
        for setting, values in each.items()
        if setting not in typed | own
    }
    common = overrides(document.get("settings"), "settings") | own
    for group in CODE_GROUPS:
        label = common.get(f"{group}.name")
        if common.get(group) != label and label in _shipped_choices(group):
            raise UserError(
                f"In {key}, {group}.name is only a label. To choose {label}, write `{group}: {label}`."
            )
    if taken := [setting for setting in _SET_BY_THE_STUDY if setting in common | choices | typed]:
        raise UserError(f"{key} cannot have {taken[0]}, which a study sets itself.")
    variants = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    return StudyRow(
        name,
        {"-".join(map("=".join, one.items())): common | one | typed for one in variants},
        system and text(system, f"system of {key}"),
        [Path(path).expanduser() for path in replies],
    )


def _shipped_choices(group: str) -> list[str]:
    return [path.stem for path in Path(str(files("conf")), group).glob("*.yaml")]


def _claim(content: Any, key: str, rows: list[str]) -> Claim:
    content = mapping(content, key, _CLAIM_KEYS)
    if lacking := [name for name in _CLAIM_KEYS[:3] if not content.get(name)]:
        raise UserError(f"{key} lacks `{lacking[0]}`. A claim is {{better: ROW, than: ROW, in: METRIC}}.")
    one = {
        name: text(content[name], f"{name} of {key}")
        for name in ("better", "corpus", "than_task")
        if name in content
    }
    than, metrics, subsets, tasks = (
        texts(content.get(name), f"{name} of {key}") for name in ("than", "in", "subset", "task")
    )
    for name in (one["better"], *than):
        require_choice(f"A row of {key}", name, [*rows, *BASELINES])
    for subset in subsets:
        require_choice(f"subset of {key}", subset, SUBSETS)
    if one["better"] in than and "than_task" not in one:
        raise UserError(f"{key} compares {one['better']} with itself.")
    margin = _margin(content["same_within"], f"same_within of {key}") if "same_within" in content else None
    return Claim(
        one["better"], than, metrics, subsets, one.get("corpus"), tasks, one.get("than_task"), margin
    )


def _margin(value: Any, key: str) -> float:
    try:
        margin = float(text(value, key))
    except ValueError:
        margin = math.nan
    require(0 < margin < math.inf, key, value, "a number above 0, in the metric's units")
    return margin
