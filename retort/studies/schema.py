"""The schema of a study's file: its rows, seeds, claims and exhibits.

A row is a named set of settings, which is run once per seed. It may also have a grid: the values that a
hyperparameter search tries. The key `each` lists the corpora or tasks on which a row is repeated, and each
combination is a variant of the row. A row's parents are the rows whose model it starts from, or whose
preference pairs it trains on. A claim is a hypothesis that compares rows.
"""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from collections.abc import Collection
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, field_validator, model_validator

from evaluation.ratings.criteria import CRITERIA
from evaluation.scores.subsets import SUBSETS
from retort.config.values import Values
from retort.run.parents import SETTING_OF_ROLE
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
from retort_core.errors import UserError, errors_prefixed, suggestion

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


class RowSection(Section):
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


class SearchSection(Section):
    """The metric and the seeds with which every row's search ranks its candidates."""

    by: Text = "perplexity"
    seeds: Omittable[_Seeds] = None  # None means the first of the file's seeds


class StudyFile(Section):
    extends: Omittable[Text] = None
    settings: BySetting[SettingValue] = {}
    seeds: _Seeds = [0]
    each: BySetting[OneOrMore[SettingValue]] = {}
    rows: ByName[RowSection] = {}
    search: SearchSection = SearchSection()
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


def shipped_studies() -> dict[str, Path]:
    return shipped_files("studies")


def shipped_files(group: str) -> dict[str, Path]:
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
