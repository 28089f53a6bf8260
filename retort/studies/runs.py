"""A study's runs, one for each row and seed, and the stored results that each can reuse.

A run's results are its folder and its kept scores, which are a copy of its score record. A place is the pair
of their paths (`RunPaths`). A fingerprint lists the settings, data and code that the results depend on.
A run's parents are the runs whose model it starts from, or whose preference pairs it trains on.
"""

import logging
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from datamodules.dialogue import Corpus
from retort.config.overrides import Overrides
from retort.config.values import Values, flatten
from retort.pipeline.stages.prepare import Corpora
from retort.run.fingerprint import Fingerprint
from retort.run.folder import RunFolder
from retort.run.migrations.identities import checked_against_inputs
from retort.run.parents import SETTING_OF_ROLE, is_from_parent
from retort.run.score_record import ScoreRecord
from retort.run.system import main_system
from retort.studies.fingerprints import PlannedRun
from retort.studies.folder import (
    RunPaths,
    all_places,
    move,
    move_folder,
    place_name,
    places_with_model,
    unused_replaced_place,
)
from retort.studies.spec import StudyRow
from retort_core.errors import UserError, errors_prefixed
from retort_core.files import read_json, remove

log = logging.getLogger(__name__)


@dataclass(eq=False)
class StudyRun:
    """One run of a study. It reuses stored results only if they have its fingerprint.

    Attributes:
        row: The run's row, which is a named set of settings in the study's file.
        label: The run's name within its row, such as `seed=0`.
        out: The study's folder.
        overrides: The row's settings, as they would be typed on the command line.
        values: The run's complete config.
        planned: The systems and fingerprints that the run is expected to have.
        corpora: The cache of corpora that all of the study's runs share.
        replies: The file of another tool's replies, if the row imports replies and has no model.
        is_candidate: Whether the run belongs to a hyperparameter search, and so is scored on the validation
            split only.
        parents: The run's parents, by their role: `model_from` or `pairs_from`.
        needs_folder: Whether an unfinished run has this run as its parent. Kept scores alone then do not
            make this run done.
        spares: Other places that hold results with this run's fingerprint, and that no other run uses. They
            arise when a row is renamed, or when a changed setting is changed back.
    """

    row: StudyRow
    label: str
    out: Path
    overrides: Overrides
    values: Values
    planned: PlannedRun
    corpora: Corpora
    replies: Path | None = None
    is_candidate: bool = False
    parents: dict[str, "StudyRun"] = field(default_factory=dict)
    needs_folder: bool = False
    spares: list[RunPaths] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.row.name}, {self.label}"

    @property
    def _place_name(self) -> Path:
        return place_name(self.row.name, self.label, self.is_candidate)

    @cached_property
    def place(self) -> RunPaths:
        return RunPaths.current(self.out, self._place_name)

    @property
    def folder(self) -> RunFolder:
        return self.place.folder

    @property
    def scores(self) -> Path:
        return self.place.scores

    @property
    def all_scores(self) -> Path:
        """The folder that holds the kept scores of all the study's runs."""
        return self.out / "scores"

    @property
    def system(self) -> str:
        """The way of replying whose scores the row reports, such as `model` or `knn`."""
        return self.row.system or main_system(self.planned.systems)

    @property
    def tables(self) -> list[tuple[str, str]]:
        """The corpus and task of each table in which the run appears."""
        return [(self.values["data"]["name"], task) for task in self.values["data"]["tasks"]]

    @property
    def fit(self) -> str | None:
        """The hash of the fit stage, which is equal for runs that share a model."""
        return self.planned.fit.digest if self.planned.fit else None

    @cached_property
    def metrics(self) -> list[str]:
        """The names of the run's extra metrics: the planned ones, and any that `retort measure` added."""
        measured: list[str] = []
        for place in (self.place, *self.spares):
            if self._is_finished_in(place):
                measured += read_json(place.folder.metrics).get("metrics", {})
            elif kept := self._kept_in(place):
                measured += [*kept.metrics, *kept.conversation_metrics]
        return list(dict.fromkeys([*self.planned.scores, *measured]))

    # Finding stored results.

    def has_stage(self, stage: str) -> bool:
        return self.place.has_stage(stage) and not self.folder_changes()

    def kept(self) -> ScoreRecord | None:
        return self._kept_in(self.place)

    def stored_record(self) -> ScoreRecord | None:
        """Return the finished run's score record, even if it is in `spares` or not yet in `scores/`."""
        for place in (self.place, *self.spares):
            if kept := self._kept_in(place):
                return kept
            if self._is_finished_in(place):
                return ScoreRecord.read(place.folder.score_record(self.system))
        return None

    @property
    def has_diverged(self) -> bool:
        """Whether the training in the run's folder stopped because its loss was no longer finite."""
        return self._has_folder_in(self.place) and "diverged" in self.folder.read_record()

    @property
    def is_done(self) -> bool:
        return self._is_done_in(self.place)

    @property
    def was_done(self) -> bool:
        """Whether one of `spares` holds the finished results, so that the run needs no job."""
        return any(map(self._is_done_in, self.spares))

    @property
    def can_start(self) -> bool:
        """Whether all that the run needs from other runs is there."""
        return all(parent._is_finished_in(parent.place) for parent in self.parents.values())

    def folder_changes(self) -> list[str]:
        """Return the differences between this run and the run that is stored in its folder."""
        if stored := self._folder_fingerprint(self.place):
            return self.planned.fingerprint.differences(stored)
        return ["its origin"] if self.folder.record.exists() else []  # no study created the folder

    def changes(self) -> list[str]:
        """Return what has changed since the run was last run, on this machine or on another."""
        if stored := self._kept_fingerprint(self.place):
            return self.planned.fingerprint.differences(stored)
        return self.folder_changes()

    def has_results_in(self, place: RunPaths) -> bool:
        return self._kept_in(place) is not None or self._has_folder_in(place)

    def unchecked_inputs(self) -> list[str]:
        """Return the fingerprint's keys for the files that the results depend on but this machine lacks."""
        outputs_of_parents = [SETTING_OF_ROLE[role] for role in self.parents]
        missing = [
            label
            for label, file_hash in self.planned.fingerprint.files.items()
            if file_hash is None and label not in outputs_of_parents and not is_from_parent(label)
        ]
        for place in (self.place, *self.spares) if missing else ():
            if self._is_done_in(place):
                stored = (
                    self._kept_fingerprint(place) if self._kept_in(place) else self._folder_fingerprint(place)
                )
                return [label for label in missing if stored and stored.has_hashed(label)]
        return []

    def require_inputs(self) -> None:
        """Raise a UserError if an input file is missing, unless it is a downloadable corpus or model."""
        for label in self.unchecked_inputs():
            key = label.partition("[")[0]
            paths = flatten(self.values).get(key)
            if isinstance(paths, list) or (paths and os.path.isabs(paths)):  # noqa: PTH117
                name = "replies" if self.replies and key == "model.file" else key
                raise UserError(
                    f"{name}={paths} is missing, so Retort cannot check that the row's results are up to "
                    "date. Correct the path, or add --report to use the results without this check."
                )

    def whole_fingerprint(self) -> Fingerprint:
        """Return the finished run's fingerprint, with the recorded hash of any file that is now missing."""
        recorded = self._folder_fingerprint(self.place) or Fingerprint()
        files = {
            label: file_hash or recorded.files.get(label)
            for label, file_hash in self.planned.fingerprint.files.items()
        }
        return replace(self.planned.fingerprint, files=files)

    def folders_with_its_model(self) -> list[Path]:
        """Return the study's other folders that hold this run's trained model, in any row."""
        return [
            place.folder.path
            for place in places_with_model(self.out)
            if self.has_model_in(place) and (place != self.place or self.folder_changes())
        ]

    def has_model_in(self, place: RunPaths) -> bool:
        """Return whether the model in this place's folder has the fingerprint of this run's model."""
        return _matches(self.planned.fit, self._folder_fingerprint(place))

    def _is_done_in(self, place: RunPaths) -> bool:
        return (not self.needs_folder and self._kept_in(place) is not None) or self._is_finished_in(place)

    def _is_finished_in(self, place: RunPaths) -> bool:
        return place.has_stage("report") and self._has_folder_in(place)

    def _has_folder_in(self, place: RunPaths) -> bool:
        has_started = place.folder.record.exists()
        return has_started and _matches(self.planned.fingerprint, self._folder_fingerprint(place))

    def _kept_in(self, place: RunPaths) -> ScoreRecord | None:
        kept = place.kept()
        if (
            kept
            and kept.system == self.system
            and _matches(self.planned.fingerprint, self._kept_fingerprint(place))
        ):
            return kept
        return None

    def _kept_fingerprint(self, place: RunPaths) -> Fingerprint | None:
        kept = place.kept()
        return self._comparable(kept.run_fingerprint if kept else None, place)

    def _folder_fingerprint(self, place: RunPaths) -> Fingerprint | None:
        return self._comparable(place.folder_fingerprint(), place)

    def _comparable(self, stored: Fingerprint | None, place: RunPaths) -> Fingerprint | None:
        """Make a stored fingerprint comparable with a current one, if an earlier release wrote it."""
        return stored and checked_against_inputs(stored, self.values, place.run, self._corpus)

    def _corpus(self) -> Corpus | None:
        return self.corpora.dialogues(self.values) if self.corpora.hash(self.values) else None

    # Moving stored results.

    def set_aside_outdated(self) -> None:
        """Move results with a different fingerprint to `replaced/`, where their model can be reused."""
        aside = unused_replaced_place(self.out, self._place_name)
        if changes := self.folder_changes():
            move_folder(self.place, aside)
            log.info(
                "%s has changed in %s. Its old folder is now %s.",
                self.title,
                ", ".join(changes),
                aside.folder.path,
            )
        if self.scores.exists() and not self.kept():
            move(self.scores, aside.scores)

    def take_over_spares(self) -> None:
        for place in self.spares:
            if not self.folder.record.exists() and self._has_folder_in(place):
                remove(self.folder.path)  # holds at most the expected fingerprint and logs
                move_folder(place, self.place)
            if not self.scores.exists() and self._kept_in(place):
                move(place.scores, self.scores)

    def begin(self) -> None:
        """Record the expected fingerprint in the run's folder, before its job is queued."""
        if not self.folder.record.exists():
            self.place.stamp(self.planned.fingerprint)


class RunAwaitingSearch(StudyRun):
    """A placeholder for a run whose settings, or whose parent's, depend on a search that has no winner yet.

    It has the first candidate's settings, so that it can be checked and planned. It is never run, and no
    stored result counts as its result.
    """

    @property
    def can_start(self) -> bool:
        return False

    def has_stage(self, stage: str) -> bool:
        return False

    def changes(self) -> list[str]:
        return []

    def _has_folder_in(self, place: RunPaths) -> bool:
        return False

    def _kept_in(self, place: RunPaths) -> ScoreRecord | None:
        return None


def _matches(expected: Fingerprint | None, stored: Fingerprint | None) -> bool:
    return expected is not None and stored is not None and expected.matches(stored)


def find_spares(runs: Sequence[StudyRun]) -> None:
    """Set the `spares` of each unfinished run: the places with its results that no other run uses."""
    used = {run.place for run in runs if run.has_results_in(run.place)}
    unused = [place for place in all_places(runs[0].out) if place not in used] if runs else []
    for run in runs:
        run.spares = list(filter(run.has_results_in, unused)) if unused and not run.is_done else []


def errors_in_row(row: StudyRow) -> AbstractContextManager[None]:
    """Add the row's name to the message of any UserError."""
    return errors_prefixed(f"In the row {row.name}: ")


def group_by_model(runs: Sequence[StudyRun]) -> list[list[StudyRun]]:
    """Group the runs that share a model. A run that has already started comes first in its group.

    The groups of the first seed come first, so that every row gets a result early.
    """
    by_fit: dict[object, list[StudyRun]] = {}
    seeds = list(dict.fromkeys(run.values["seed"] for run in runs))
    for run in sorted(runs, key=lambda run: seeds.index(run.values["seed"])):
        by_fit.setdefault(run.fit or run, []).append(run)
    return [sorted(group, key=lambda run: not run.has_stage("prepare")) for group in by_fit.values()]


def runs_that_train(groups: Sequence[Sequence[StudyRun]]) -> set[StudyRun]:
    """Return the first run of each group whose shared model is not in any of the study's folders yet."""
    trained_by_seed: dict[int, list[RunPaths]] = {}  # so that each run is compared with few folders
    for place in places_with_model(groups[0][0].out) if groups else ():
        if stored := place.run():
            trained_by_seed.setdefault(stored.saved["seed"], []).append(place)
    return {
        run
        for run, *_ in groups
        if run.planned.fit and not any(map(run.has_model_in, trained_by_seed.get(run.values["seed"], ())))
    }
