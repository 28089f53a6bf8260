"""A study's runs: one for each row and seed, and what each has come to."""

import glob
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

from retort.config.composition import compose_config
from retort.config.overrides import Overrides
from retort.config.values import Values
from retort.launch.importing import IMPORT_KEYS, import_config
from retort.launch.locking import locked
from retort.run.folder import RunFolder
from retort.run.migrations import read_config
from retort.studies.corpora import Corpora
from retort.studies.identity import Identity
from retort.studies.kept import Kept
from retort.studies.spec import Study, StudyRow
from retort_core.errors import UserError
from retort_core.files import content_hash, read_json, write_json
from retort_core.moved_classes import with_current_names
from retort_core.names import file_name

log = logging.getLogger(__name__)

_STAMP, _OLD_SCORES = "study.json", "scores.json.gz"


@dataclass(eq=False)
class StudyRun:
    row: StudyRow
    label: str
    out: Path
    overrides: Overrides
    values: Values
    identity: Identity
    replies: Path | None = None

    @property
    def title(self) -> str:
        return f"{self.row.name}, {self.label}"

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.out / "runs" / self._place)

    @property
    def all_scores(self) -> Path:
        return self.out / "scores"

    @property
    def scores(self) -> Path:
        return self.all_scores / f"{self._place}.json.gz"

    @property
    def _place(self) -> Path:
        return Path(file_name(self.row.name), file_name(self.label, spare_bytes=len(".json.gz")))

    @property
    def tables(self) -> list[tuple[str, str]]:
        """The corpus and task of each that it stands in."""
        return [(self.values["data"]["name"], task) for task in self.values["data"]["tasks"]]

    @property
    def fit(self) -> str | None:
        """Equal for the runs that share a model."""
        return None if self.replies else self.identity.of_fit(self.values)

    # What it has come to. A folder or kept scores of other settings count for nothing.

    def folder_changes(self) -> list[str]:
        return self._changes_from(self.folder)

    def _changes_from(self, folder: RunFolder) -> list[str]:
        if not (stamp := folder.path / _STAMP).is_file():
            return ["its origin"] * folder.record.exists()
        changes = self.identity.changes_from(Identity(**with_current_names(read_json(stamp)["identity"])))
        if changes or not folder.record.exists():
            return changes
        return self.identity.changes_from_config(
            read_config(folder.config)
        )  # which a resume may have changed

    def changes(self) -> list[str]:
        """Since it last ran, here or elsewhere."""
        if self.scores.exists():
            return self.identity.changes_from(Kept.read(self.scores).identity)
        return self.folder_changes()

    def has_stage(self, stage: str) -> bool:
        return _has_stage(self.folder, stage) and not self.folder_changes()

    def kept(self) -> Kept | None:
        return self._kept_in(self.scores)

    def _kept_in(self, path: Path) -> Kept | None:
        kept = Kept.read(path) if path.exists() else None
        is_right = (
            kept and self.row.system in (None, kept.system) and kept.is_fullest >= (not self.row.system)
        )
        return kept if kept and is_right and not self.identity.changes_from(kept.identity) else None

    @cached_property
    def metrics(self) -> list[str]:
        """Those that not every run has: of its settings, and from `retort measure`."""
        if self.has_stage("report"):
            measured = read_json(self.folder.metrics).get("metrics", {})
        else:
            measured = kept.metrics if (kept := self.kept()) else {}
        return list(self.values["metrics"] | measured)

    @property
    def is_done(self) -> bool:
        return self.has_stage("report") or self.kept() is not None

    @property
    def was_done(self) -> bool:
        """Before a change that has been undone since, so that `begin` takes it back."""
        return any(
            self._kept_in(one.path / _OLD_SCORES)
            or (_has_stage(one, "report") and not self._changes_from(one))
            for one in self._replaced()
        )

    def _replaced(self) -> list[RunFolder]:
        return list(map(RunFolder, sorted(self.out.glob(f"replaced/{glob.escape(str(self._place))}.*"))))

    def same_model(self) -> list[Path]:
        """The study's other folders that hold this run's trained model, whatever their rows are now."""
        stamps = (
            stamp
            for part in ("runs", "replaced")
            for stamp in sorted((self.out / part).glob(f"*/*/{_STAMP}"))
        )
        folders = [RunFolder(stamp.parent) for stamp in stamps if read_json(stamp)["fit"] == self.fit]
        return [
            one.path
            for one in folders
            if _has_stage(one, "fit")
            and one.best_checkpoint.is_file()
            and (one != self.folder or self.folder_changes())
        ]

    def begin(self) -> None:
        """What ran under other settings moves aside, where it can still lend its model. It can come back."""
        places = (self.out / "replaced" / f"{self._place}.{number}" for number in count(1))
        aside = next(place for place in places if not place.exists())
        if changes := self.folder_changes():
            with locked(self.folder):
                aside.parent.mkdir(parents=True, exist_ok=True)
            self.folder.path.rename(aside)
            log.info("%s has changed in %s. Its old folder is now %s.", self.title, ", ".join(changes), aside)
        if self.scores.exists():
            _move(self.scores, aside / _OLD_SCORES)
        for earlier in self._replaced():
            if not self.scores.exists() and self._kept_in(earlier.path / _OLD_SCORES):
                _move(earlier.path / _OLD_SCORES, self.scores)
            if not self.folder.path.exists() and earlier.record.exists() and not self._changes_from(earlier):
                _move(earlier.path, self.folder.path)
        if not self.folder.record.exists():
            write_json(self.folder.path / _STAMP, {"identity": asdict(self.identity), "fit": self.fit})


def _move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)


def _has_stage(folder: RunFolder, stage: str) -> bool:
    return folder.record.is_file() and stage in folder.read_record()["stages"]


@contextmanager
def naming(row: StudyRow) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In the row {row.name}: {error}") from error


def study_runs(study: Study, out: Path, config_dir: Path | None, corpora: Corpora) -> list[StudyRun]:
    """In the order of the rows, then of their variants, then of the seeds."""
    runs = []
    for row in study.rows:
        of_row = set[tuple[str, str]]()
        for variant in row.variants:
            with naming(row):
                seeds = list(_seeds(study, row, variant, out, config_dir, corpora))
                if twice := sorted(of_row.intersection(seeds[0].tables)):
                    raise UserError(
                        f"`each` must vary the corpus or the task, but it tests {' '.join(twice[0])} "
                        "twice. Make that two rows."
                    )
            of_row.update(seeds[0].tables)
            runs += seeds
    return runs


def _seeds(
    study: Study, row: StudyRow, variant: str, out: Path, config_dir: Path | None, corpora: Corpora
) -> Iterator[StudyRun]:
    labels = [f"file={number}" for number in range(1, len(row.replies) + 1)] or [
        f"seed={seed}" for seed in study.seeds
    ]
    for number, label in enumerate(labels):
        label = "-".join(filter(None, [variant, label]))
        typed, replies = row.variants[variant], row.replies[number] if row.replies else None
        if replies:
            typed = {key: value for key, value in typed.items() if key.partition(".")[0] in IMPORT_KEYS}
            typed |= {"model.name": file_name(row.name)}
            values, files = import_config(replies, typed, config_dir), {"replies": content_hash(replies)}
        else:
            values, files = compose_config(typed | {"seed": str(study.seeds[number])}, config_dir), {}
        identity = Identity.of(values, files | {"data.root": corpora.hash(values)})
        run = StudyRun(row, label, out, typed, values, identity, replies)
        values |= {"name": f"{row.name} {label}", "run_dir": str(run.folder.path)}
        values["logger"]["group"] = values["logger"]["group"] or study.name
        values["logger"]["job_type"] = values["logger"]["job_type"] or row.name
        yield run


def families(runs: Sequence[StudyRun]) -> list[list[StudyRun]]:
    """The runs that share a model, led by any that has begun to train it. All first seeds come first."""
    by_fit: dict[object, list[StudyRun]] = {}
    seeds = list(dict.fromkeys(run.values["seed"] for run in runs))
    for run in sorted(runs, key=lambda run: seeds.index(run.values["seed"])):
        by_fit.setdefault(run.fit or run, []).append(run)
    return [sorted(family, key=lambda run: not run.has_stage("prepare")) for family in by_fit.values()]


def needs_fit(family: Sequence[StudyRun]) -> bool:
    return bool(family[0].fit) and not (any(run.has_stage("fit") for run in family) or family[0].same_model())
