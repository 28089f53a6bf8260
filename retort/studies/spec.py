"""A study, read from its file and the command line, with each row's settings resolved and checked.

`retort/studies/schema.py` defines the file's keys, and terms such as row, variant and parent.
"""

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import product
from pathlib import Path

from evaluation.scores.baselines import BASELINES
from retort.config.overrides import Overrides, parsed
from retort.config.targets import CODE_GROUPS
from retort.config.values import Values, is_under
from retort.pipeline.stages.pairs import DEFAULT_COUNT
from retort.run.parents import SETTING_OF_ROLE, placeholder_paths
from retort.studies.schema import (
    Claim,
    Exhibit,
    RowSection,
    SearchSection,
    StudyFile,
    find_study,
    shipped_files,
)
from retort_core.errors import UserError, errors_prefixed, require, require_choice
from retort_core.names import file_name

_SET_BY_THE_STUDY = ("seed", "name", "run_dir", "resume", "trainer.fast_dev_run")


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
        file = StudyFile.read(path := find_study(name))
        seeds = file.seeds
        if "seeds" in typed:
            seeds = StudyFile.validated({"seeds": parsed(typed["seeds"], list[str])}).seeds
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


def _with_typed_keys(search: SearchSection, typed: Overrides) -> SearchSection:
    """Apply `search.by=` and `search.seeds=` from the command line."""
    given: Values = {key.removeprefix("search."): typed[key] for key in typed if is_under(key, ["search"])}
    if "seeds" in given:
        given["seeds"] = parsed(given["seeds"], list[str])
    return StudyFile.validated({"search": search.model_dump(exclude_none=True) | given}).search


def _check_row_names(file: StudyFile) -> None:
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


def _check_parents(file: StudyFile) -> None:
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


def _row(name: str, file: StudyFile, typed: Overrides, ranked_by: str) -> StudyRow:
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
        if settings.get(group) != label and label in shipped_files(group):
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


def _check_grid(name: str, row: RowSection, grid: dict[str, list[str]]) -> None:
    if grid and row.replies:
        raise UserError(f"the row {name} has another tool's replies, so it cannot have a search.")
    if both := grid.keys() & {*(row.model_extra or {}), *row.each}:
        raise UserError(f"the row {name} both sets and searches {min(both)}. Remove one of the two.")
    if "data.evaluate_on" in grid:
        raise UserError(
            f"the row {name} cannot search data.evaluate_on: a search always uses validation data."
        )


def _exhibit(name: str, file: StudyFile) -> Exhibit:
    """Return the exhibit with its default rows and labels."""
    exhibit = file.exhibits[name]
    for row in (*exhibit.rows, *exhibit.levels):
        require_choice(f"a row of the exhibit {name}", row, file.rows)
    rows = exhibit.rows or list(file.rows)
    if exhibit.labels and not len(set(exhibit.labels)) == len(exhibit.labels) == len(rows):
        raise UserError(f"the exhibit {name} needs a different label for each of its {len(rows)} rows.")
    return exhibit.model_copy(update={"rows": rows, "labels": exhibit.labels or rows})
