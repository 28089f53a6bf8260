"""The schema of a study's file: its rows, seeds, claims and exhibits.

A row is a named set of settings, which is run once per seed. It may also have a grid: the values that a
hyperparameter search tries. The key `each` lists the corpora or tasks on which a row is repeated, and each
combination is a variant of the row. A row's parents are the rows whose model it starts from, or whose
preference pairs it trains on. A claim is a hypothesis that compares rows.
"""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from collections.abc import Collection
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, field_validator, model_validator

from evaluation.ratings.criteria import CRITERIA
from evaluation.scores.baselines import BASELINES
from evaluation.scores.subsets import SUBSETS
from retort.config.overrides import Overrides, parsed
from retort.config.targets import CODE_GROUPS
from retort.config.values import Values, is_under
from retort.pipeline.stages.pairs import DEFAULT_COUNT
from retort.run.parents import SETTING_OF_ROLE, placeholder_paths
from retort.studies.document import (
    ByName,
    BySetting,
    Count,
    Omittable,
    OneOrMore,
    Section,
    SettingValue,
    Text,
    as_mapping,
    must_be,
    one_of,
    read_yaml,
    with_dotted_keys,
)
from retort_core.errors import UserError, errors_prefixed, require, require_choice, suggestion
from retort_core.names import file_name

_SET_BY_THE_STUDY = ("seed", "name", "run_dir", "resume", "trainer.fast_dev_run")
# The keys that each kind of exhibit takes besides `kind`, `rows` and `task`.
_EXHIBIT_KEYS = {
    "table": ("metrics", "subset"),
    "curve": ("metrics", "subset", "labels", "levels"),
    "corpus": (),
    "replies": ("samples", "subset"),
    "conversations": ("samples",),
    "embeddings": (),
    "ratings": ("criteria", "samples", "raters", "subset"),
}

_Subset = Annotated[Text, one_of(SUBSETS)]
_NonEmptyTexts = Annotated[OneOrMore[Text], Field(min_length=1), must_be("one or more values")]
_Margin = Annotated[
    float, Field(gt=0, allow_inf_nan=False), must_be("a number above 0, in the metric's units")
]


def _refuse_repeated_seeds(seeds: list[int]) -> list[int]:
    if len(set(seeds)) < len(seeds):
        raise ValueError(f"must be different numbers, not {seeds}.")
    return seeds


_GridValues = Annotated[
    OneOrMore[SettingValue], Field(min_length=1), must_be("a list of values to try, such as [1e-3, 3e-3]")
]
_Seeds = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**64)]],
    Field(min_length=1),
    must_be("a list, such as [0, 1, 2], of whole numbers from 0"),
    AfterValidator(_refuse_repeated_seeds),
]


class Claim(Section):
    """The hypothesis that the row `better` beats each row in `than`, in each of `metrics`."""

    better: Text
    than: _NonEmptyTexts
    metrics: _NonEmptyTexts = Field(alias="in")
    subsets: OneOrMore[_Subset] = Field([], alias="subset")  # test subsets; empty means `novel`
    corpus: Omittable[Text] = None
    tasks: OneOrMore[Text] = Field([], alias="task")  # empty means every task that both rows have
    than_task: Omittable[Text] = None  # the task of the `than` rows, if it differs from that of `better`
    same_within: Omittable[_Margin] = None  # claims instead that the scores differ by less than this

    @model_validator(mode="after")
    def _refuse_self_comparison(self) -> Self:
        if self.better in self.than and not self.than_task:
            raise ValueError(f"compares {self.better} with itself.")
        return self

    def covers(self, corpus: str, task: str) -> bool:
        return self.corpus in (None, corpus) and (not self.tasks or task in self.tasks)


class Exhibit(Section):
    """An additional table, figure or set of rating sheets in a study's report."""

    kind: Annotated[Text, one_of(_EXHIBIT_KEYS)]
    rows: OneOrMore[Text] = []  # empty means all rows
    tasks: OneOrMore[Text] = Field([], alias="task")
    metrics: OneOrMore[Text] = []  # empty means the study's metrics
    subset: _Subset = "novel"
    labels: OneOrMore[Text] = []  # the label of each row's point on a curve
    levels: OneOrMore[Text] = []  # the rows that a curve shows as horizontal lines
    criteria: Annotated[Text, one_of(CRITERIA)] = "xdailydialog"
    samples: Count = Field(default_factory=lambda fields: 100 if fields.get("kind") == "ratings" else 5)
    raters: Count = 4

    @classmethod
    def known_keys(cls, content: Values) -> Collection[str]:
        if (kind := str(content.get("kind"))) in _EXHIBIT_KEYS:
            return ("kind", "rows", "task", *_EXHIBIT_KEYS[kind])
        return super().known_keys(content)

    def covers(self, task: str) -> bool:
        return not self.tasks or task in self.tasks


class _RowSection(Section):
    """A row as it is written in the file. Every key that is not a field is a setting."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, SettingValue]

    system: Text | None = None  # the system to report, such as `knn`; None means the run's main system
    replies: OneOrMore[Text] = []  # files of another tool's replies, in place of a model
    each: BySetting[OneOrMore[SettingValue]] = {}  # the row is run for each combination of these values
    search: Omittable[BySetting[_GridValues]] = None  # the grid; its key `by` names the ranking metric
    model_from: Omittable[Text] = None  # the row whose model of the same seed this row starts from
    pairs_from: Omittable[Text] = None  # the row whose reranker makes the pairs that this row trains on

    @property
    def parents(self) -> dict[str, str]:
        """The names of the row's parents, by the key that names each, which is called its role."""
        return {role: name for role in SETTING_OF_ROLE if (name := getattr(self, role)) is not None}

    @field_validator("search")
    @classmethod
    def _check_search(cls, search: dict[str, list[str]]) -> dict[str, list[str]]:
        if not search.keys() - {"by"}:
            raise ValueError("is an empty grid. List the values to try, as in {optim.lr: [1e-3, 3e-3]}.")
        if len(search.get("by", ())) > 1:
            raise ValueError("must have one metric as its `by`.")
        return search

    @classmethod
    def known_keys(cls, content: Values) -> Collection[str]:
        return content  # no key is unknown, since any key may be a setting

    @model_validator(mode="before")
    @classmethod
    def _flatten_settings(cls, content: Any) -> Values:
        fields = {key: value for key, value in as_mapping(content).items() if key in cls.model_fields}
        settings = {key: value for key, value in as_mapping(content).items() if key not in fields}
        return fields | with_dotted_keys(settings)


class _SearchSection(Section):
    """The metric and the seeds with which every row's search ranks its candidates."""

    by: Text = "perplexity"
    seeds: Omittable[_Seeds] = None  # None means the first of the file's seeds


class _StudyFile(Section):
    extends: Omittable[Text] = None
    settings: BySetting[SettingValue] = {}
    seeds: _Seeds = [0]
    each: BySetting[OneOrMore[SettingValue]] = {}
    rows: ByName[_RowSection] = {}
    search: _SearchSection = _SearchSection()
    baseline: Omittable[Text] = None
    metrics: OneOrMore[Text] = []
    claims: OneOrMore[Claim] = []
    exhibits: ByName[Exhibit] = {}
    slurm: BySetting[SettingValue] = {}

    @classmethod
    def read(cls, path: Path, extended_by: Collection[Path] = ()) -> Self:
        """Read a study's file, merged over the file that it extends."""
        if path.resolve() in extended_by:
            raise UserError(f"{path} extends itself.")
        content = read_yaml(path)
        with errors_prefixed(f"{path}: "):
            file = cls.validated(content)
            if file.extends is None:
                return file
            base_path = find_study(file.extends, path.parent)
        base = cls.read(base_path, [*extended_by, path.resolve()])
        written = {key: getattr(file, key) for key in file.model_fields_set}
        return base.model_copy(update=written | {"settings": base.settings | file.settings})


@dataclass(frozen=True)
class StudyRow:
    name: str
    variants: dict[str, Overrides]  # each variant's settings, by its label, which is "" without `each`
    system: str | None  # the system to report, such as `knn`; None means the run's main system
    replies: list[Path]  # another tool's replies, with one file for each seed
    grid: dict[str, list[str]]  # the values to try for each searched setting; empty if there is no search
    ranked_by: str  # the metric that ranks the search's candidates
    parents: dict[str, str]  # the names of the row's parents, by role: `model_from` or `pairs_from`


@dataclass(frozen=True)
class Study:
    """A study's file merged with the command line, with all defaults filled in."""

    path: Path
    rows: list[StudyRow]
    seeds: list[int]
    search_seeds: list[int]  # the seeds on which each candidate of a search is trained
    baseline: str  # the row that the others are tested against
    metrics: list[str]  # the tables' columns; empty means all
    claims: list[Claim]
    exhibits: dict[str, Exhibit]
    slurm: Overrides
    has_metrics_override: (
        bool  # whether the command line chooses the rows' extra metrics, as in `metrics=none`
    )

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def generations(self) -> list[list[StudyRow]]:
        """The rows in groups. The first group has no parents, and each later one has only earlier parents."""
        sorter, groups = TopologicalSorter({row.name: row.parents.values() for row in self.rows}), []
        sorter.prepare()
        while names := sorter.get_ready():
            groups.append([row for row in self.rows if row.name in names])
            sorter.done(*names)
        return groups

    @classmethod
    def read(cls, name: str, typed: Overrides) -> "Study":
        """Read a file or a shipped study. `typed` has the command line's settings, for every row."""
        file = _StudyFile.read(path := find_study(name))
        seeds = file.seeds
        if "seeds" in typed:
            seeds = _StudyFile.validated({"seeds": parsed(typed["seeds"], list[str])}).seeds
        search = _with_typed_keys(file.search, typed)
        slurm = {key.removeprefix("slurm."): typed[key] for key in typed if key.startswith("slurm.")}
        settings = {
            key: value for key, value in typed.items() if not is_under(key, ("slurm", "seeds", "search"))
        }
        with errors_prefixed(f"{path}: "):
            _check_row_names(file)
            _check_parents(file)
            rows = [_row(row_name, file, settings, search.by) for row_name in file.rows]
            exhibits = {title: _exhibit(title, file) for title in file.exhibits}
        return cls(
            path=path,
            rows=rows,
            seeds=seeds,
            # Ignore `seeds=` on the command line, so machines that run different seeds find the same winners.
            search_seeds=search.seeds or file.seeds[:1],
            baseline=file.baseline or rows[0].name,
            metrics=file.metrics,
            claims=file.claims,
            exhibits=exhibits,
            slurm=file.slurm | slurm,
            has_metrics_override="metrics" in typed,
        )


def _with_typed_keys(search: _SearchSection, typed: Overrides) -> _SearchSection:
    """Apply `search.by=` and `search.seeds=` from the command line."""
    given: Values = {key.removeprefix("search."): typed[key] for key in typed if is_under(key, ["search"])}
    if "seeds" in given:
        given["seeds"] = parsed(given["seeds"], list[str])
    return _StudyFile.validated({"search": search.model_dump(exclude_none=True) | given}).search


def shipped_studies() -> dict[str, Path]:
    return _shipped("studies")


def _shipped(group: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("conf")), group).glob("*.yaml"))}


def find_study(name: str, folder: Path = Path()) -> Path:
    """Return the file of that name in `folder`, or else the shipped study of that name."""
    path, shipped = folder / Path(name).expanduser(), shipped_studies()
    if path.is_file():
        return path
    if name not in shipped:
        raise UserError(
            f"{name} is neither a file nor one of the shipped studies: {', '.join(shipped)}."
            + suggestion(name, shipped)
        )
    return shipped[name]


def _check_row_names(file: _StudyFile) -> None:
    require(bool(file.rows), "rows", "empty", "at least one row")
    by_folder: dict[str, str] = {}
    for name in file.rows:
        require(name not in BASELINES, "the name of a row", name, "one that no built-in baseline has")
        if (other := by_folder.setdefault(file_name(name).casefold(), name)) != name:
            raise UserError(
                f"the rows {other} and {name} differ only in case or spacing, so they would share a folder. "
                "Rename one of them."
            )
    if file.baseline:
        require_choice("baseline", file.baseline, file.rows)
    for number, claim in enumerate(file.claims, start=1):
        for name in (claim.better, *claim.than):
            require_choice(f"a row of claim {number}", name, [*file.rows, *BASELINES])


def _check_parents(file: _StudyFile) -> None:
    for name, row in file.rows.items():
        for role, parent in row.parents.items():
            require_choice(f"{role} of the row {name}", parent, file.rows)
            if importing := [other for other in (name, parent) if file.rows[other].replies]:
                raise UserError(
                    f"the row {name} cannot have {role}, because {importing[0]} only has another tool's "
                    "replies."
                )
            if (key := SETTING_OF_ROLE[role]) in {*(row.model_extra or {}), *row.each, *(row.search or {})}:
                raise UserError(f"the row {name} has both {role} and {key}. Remove one of the two.")
    try:
        TopologicalSorter({name: row.parents.values() for name, row in file.rows.items()}).prepare()
    except CycleError as error:
        cycle = " needs ".join(reversed(error.args[1]))
        raise UserError(f"model_from and pairs_from must not form a cycle, but {cycle}.") from error


def _without_replaced_metrics(settings: Overrides, typed: Overrides) -> Overrides:
    """Drop the file's options for any metric that `metrics=` on the command line switches off."""
    in_file, in_use = (
        parsed(source.get("metrics", ""), list[str]) or [] for source in (settings, settings | typed)
    )
    switched_off = [f"metrics.{name}" for name in in_file if name not in in_use]
    return {key: value for key, value in settings.items() if not is_under(key, switched_off)}


def _row(name: str, file: _StudyFile, typed: Overrides, ranked_by: str) -> StudyRow:
    row = file.rows[name]
    row_settings: Overrides = row.model_extra or {}
    each = row.each if "each" in row.model_fields_set else file.each
    grid = dict(row.search or {})
    (ranked_by,) = grid.pop("by", [ranked_by])
    _check_grid(name, row, grid)
    from_parents = placeholder_paths(row.parents)
    if "model_from" in row.parents:
        from_parents["model.revision"] = "null"
    overridden = {*typed, *row_settings, *grid, *from_parents}
    each_values = {key: values or ["null"] for key, values in each.items() if key not in overridden}
    settings = _without_replaced_metrics(file.settings | row_settings, typed)
    if any(other.pairs_from == name for other in file.rows.values()):
        settings = {"pairs.count": str(DEFAULT_COUNT)} | settings
    elif "pairs.count" not in row_settings:
        # No row uses this row's pairs, so it makes none, even if the study sets a count for all rows.
        settings.pop("pairs.count", None)
        typed = {key: value for key, value in typed.items() if key != "pairs.count"}
    for group in CODE_GROUPS:
        label = settings.get(f"{group}.name")
        if settings.get(group) != label and label in _shipped(group):
            raise UserError(
                f"in the row {name}, {group}.name is only a label. "
                f"To choose {label}, write `{group}: {label}`."
            )
    if reserved := [key for key in _SET_BY_THE_STUDY if key in {*settings, *each_values, *grid, *typed}]:
        raise UserError(
            f"the row {name} cannot have {reserved[0]}, because the study sets it. Remove that setting."
        )
    variants = [dict(zip(each_values, values, strict=True)) for values in product(*each_values.values())]
    return StudyRow(
        name,
        {
            "-".join(map("=".join, variant.items())): settings | variant | typed | from_parents
            for variant in variants
        },
        row.system,
        [Path(path).expanduser() for path in row.replies],
        {key: values for key, values in grid.items() if key not in typed},
        ranked_by,
        row.parents,
    )


def _check_grid(name: str, row: _RowSection, grid: dict[str, list[str]]) -> None:
    if grid and row.replies:
        raise UserError(f"the row {name} has another tool's replies, so it cannot have a search.")
    if both := grid.keys() & {*(row.model_extra or {}), *row.each}:
        raise UserError(f"the row {name} both sets and searches {min(both)}. Remove one of the two.")
    if "data.evaluate_on" in grid:
        raise UserError(
            f"the row {name} cannot search data.evaluate_on: a search always uses validation data."
        )


def _exhibit(name: str, file: _StudyFile) -> Exhibit:
    """Return the exhibit with its default rows and labels."""
    exhibit = file.exhibits[name]
    for row in (*exhibit.rows, *exhibit.levels):
        require_choice(f"a row of the exhibit {name}", row, file.rows)
    rows = exhibit.rows or list(file.rows)
    if exhibit.labels and not len(set(exhibit.labels)) == len(exhibit.labels) == len(rows):
        raise UserError(f"the exhibit {name} needs a different label for each of its {len(rows)} rows.")
    return exhibit.model_copy(update={"rows": rows, "labels": exhibit.labels or rows})
