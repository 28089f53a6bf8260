"""The layout of a study's folder: where each run's folder and kept scores are stored.

Kept scores are a copy of a finished run's statistics for each test dialogue. They are enough for the report,
even without the run's folder. A "place" is the pair of paths for a run's folder and kept scores (`RunPaths`).
Current runs are in `runs/` and `scores/`, and outdated runs are moved to `replaced/`.
"""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from retort.launch.locking import locked
from retort.run.fingerprint import Fingerprint
from retort.run.folder import RunFolder
from retort.run.migrations.identities import fingerprint_of_stamp
from retort.run.opening import open_run
from retort.run.parents import is_from_parent
from retort.run.run import Run
from retort.run.score_record import ScoreRecord
from retort.studies.kept import read_kept
from retort_core.errors import UserError
from retort_core.files import read_json, remove, write_json
from retort_core.names import file_name

T = TypeVar("T")

SCORES_SUFFIX = ".json.gz"
_SEARCH_SUFFIX = "+search"  # no row's folder can end in this, since `file_name` replaces a plus sign


@dataclass(frozen=True)
class RunPaths:
    """The paths of one run's folder and kept scores. Either path may not exist."""

    folder: RunFolder
    scores: Path

    @classmethod
    def current(cls, out: Path, name: Path) -> "RunPaths":
        """Return the place of a run in the current study. `name` is ROW/LABEL, such as `gpt/seed=0`."""
        return cls(RunFolder(out / "runs" / name), out / "scores" / f"{name}{SCORES_SUFFIX}")

    @classmethod
    def replaced(cls, path: Path) -> "RunPaths":
        """Return a place under `replaced/`, where the kept scores are inside the run's folder."""
        return cls(RunFolder(path), path / f"scores{SCORES_SUFFIX}")

    def run(self) -> Run | None:
        """Return the run in the folder, for reading only, or None if it has not started."""
        return _cached(open_run, self.folder.path, self.folder.record, self.folder.config)

    def kept(self) -> ScoreRecord | None:
        return _cached(read_kept, self.scores, self.scores)

    def has_stage(self, stage: str) -> bool:
        return self.folder.record.is_file() and stage in self.folder.read_record()["stages"]

    def stamp(self, fingerprint: Fingerprint) -> None:
        """Record the expected fingerprint (the settings, data and code of the run) in the folder."""
        write_json(self.folder.study_stamp, {"fingerprint": fingerprint.to_json()})

    def record_row(self, row: str, system: str) -> None:
        """Record which row reports which of the run's systems, for the labels of `retort compare`."""
        stamp = read_json(self.folder.study_stamp)
        if (updated := stamp | {"row": row, "system": system}) != stamp:
            write_json(self.folder.study_stamp, updated)

    def folder_fingerprint(self) -> Fingerprint | None:
        """Return the fingerprint of the folder's run, or None if no study created the folder."""
        path = self.folder.study_stamp
        if (stamp := _cached(_read_stamp, path, path)) is None or (run := self.run()) is None:
            return stamp
        # The stamp may be outdated: resuming can change the settings, and an input file can change before the
        # job starts. So take the settings and the files' hashes from the run itself.
        recorded = Fingerprint.merged([stamp, *map(Fingerprint.from_json, run.stages.values())])
        # Only the stamp knows the settings of the rows whose model or pairs the run used.
        of_parents = {key: text for key, text in stamp.settings.items() if is_from_parent(key)}
        return replace(stamp, settings=run.cached(_portable_settings) | of_parents, files=recorded.files)


def place_name(row: str, label: str, is_candidate: bool) -> Path:
    """Return a run's path under `runs/`. The candidates of a hyperparameter search go in `ROW+search/`."""
    suffix = _SEARCH_SUFFIX if is_candidate else ""
    row_folder = file_name(row, spare_bytes=len(suffix)) + suffix
    return Path(row_folder, file_name(label, spare_bytes=len(SCORES_SUFFIX)))


def _portable_settings(run: Run) -> dict[str, str]:
    """Return all of the run's settings in a fingerprint's form, which hides this machine's paths."""
    return Fingerprint.of(run.saved, run.saved).settings


def _read_stamp(path: Path) -> Fingerprint:
    try:
        return fingerprint_of_stamp(read_json(path))
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged. Restore it, or delete it so that the study repeats this run."
        ) from error


def _cached(read: Callable[[Path], T], path: Path, *files: Path) -> T | None:
    """Return `read(path)`, cached until one of `files` changes, or None if one of them is missing."""
    try:
        versions = [(status.st_ino, status.st_size, status.st_ctime_ns) for status in map(Path.stat, files)]
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _read_version(read, path, *versions)


@lru_cache(maxsize=8192)
def _read_version(read: Callable[[Path], Any], path: Path, *_: object) -> Any:
    return read(path)


def all_places(out: Path) -> list[RunPaths]:
    """Return every place that holds a run or kept scores, even if its row is no longer in the study."""
    folders = (path for path in out.glob("runs/*/*") if RunFolder(path).study_stamp.is_file())
    names = {path.relative_to(out / "runs") for path in folders}
    for scores in out.glob(f"scores/*/[!.]*{SCORES_SUFFIX}"):
        names.add(Path(scores.parent.name, scores.name.removesuffix(SCORES_SUFFIX)))
    current = [RunPaths.current(out, name) for name in sorted(names)]
    return [*current, *map(RunPaths.replaced, sorted(out.glob("replaced/*/*")))]


def places_with_model(out: Path) -> list[RunPaths]:
    """Return every place whose folder holds a fully trained model."""
    return [
        place
        for place in all_places(out)
        if place.folder.best_checkpoint.is_file() and place.has_stage("fit")
    ]


def unused_replaced_place(out: Path, name: Path) -> RunPaths:
    paths = (out / "replaced" / f"{name}.{number}" for number in count(1))
    return RunPaths.replaced(next(path for path in paths if not path.exists()))


def move_folder(source: RunPaths, target: RunPaths) -> None:
    """Move a run's folder but not its kept scores. Raise a UserError if a job is running in the folder."""
    with locked(source.folder):
        pass
    has_scores_inside = source.scores.parent == source.folder.path and source.scores.exists()
    move(source.folder.path, target.folder.path)
    if has_scores_inside:
        move(target.folder.path / source.scores.name, source.scores)


def move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    with suppress(OSError):  # fails if the row's folder still holds other runs
        path.parent.rmdir()


def remove_leftovers(out: Path) -> None:
    """Delete the partial files of interrupted writes, except in the folders of running jobs."""
    for path in list(out.glob("**/.*.partial")):
        parts = path.relative_to(out).parts
        in_run_folder = parts[0] == "runs" and len(parts) > 3
        with (
            suppress(UserError),
            locked(RunFolder(out.joinpath(*parts[:3]))) if in_run_folder else nullcontext(),
        ):
            remove(path)
