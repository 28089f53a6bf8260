"""The runner, which executes a run's unfinished stages.

A stage's fingerprint lists the settings, data and code that its result depends on. A stage's `needs` are the
stages whose results it reads. Some stages, such as fit, are never redone within a run.

In a multi-process run, every process iterates over all stages. `ranks.on_first` calls a function on rank 0
and gives its result to every process.
"""

import logging
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from conf.schema import ROUNDING
from datamodules.audit.audited import AUDIT_REVISION
from lightning_modules.training import ranks
from retort.config.values import Values, flatten
from retort.messages import as_notice
from retort.run.fingerprint import ABSENT, Fingerprint, with_needs
from retort.run.run import Run
from retort.run.stage import Stage
from retort_core.errors import UserError, require, require_choice
from retort_core.files import remove, text_hash, write_json, write_text

log = logging.getLogger(__name__)


class Runner:
    """Runs each stage whose fingerprint differs from the one in run.json.

    A stage may need a stage that is not in `stages`, provided that the run has finished it.
    """

    def __init__(self, run: Run, stages: Iterable[Stage]) -> None:
        self.run, self.stages = run, in_order(stages, run.stages)
        self._result_hashes: dict[str, str | None] = {}

    def check(self) -> None:
        for stage in self.stages.values():
            if not (stage.is_never_redone and stage.name in self.run.stages):
                stage.check(self.run)

    def fingerprint(self, stage: Stage) -> Fingerprint:
        """Return the fingerprint of the stage's direct inputs. This runs and downloads nothing."""
        run, revisions = self.run, {stage.name: stage.revision}
        data = {need: result_hash for need in stage.needs if (result_hash := self._result_hash(need))}
        if "prepare" in run.stages:
            data |= {split: run.split_hashes[split] for split in stage.splits}
        elif stage.splits:  # the splits have no hashes before prepare, so the leak audit's revision stands in
            revisions["audit"] = AUDIT_REVISION
        return Fingerprint.of(run.values, stage.reads(run.values), stage.file_hashes(run), data, revisions)

    def planned(self, *names: str) -> dict[str, Fingerprint]:
        """Return each named stage's fingerprint, merged with those of the stages that it needs."""
        parts = {name: self.fingerprint(stage) for name, stage in self.stages.items()}
        needs = {name: stage.needs for name, stage in self.stages.items()}
        return {
            name: Fingerprint.merged(parts[need] for need in with_needs(needs, [name]))
            for name in names
            if name in parts
        }

    def pending(self) -> list[Stage]:
        """Return the stages that `execute` will run."""
        pending: dict[str, Stage] = {}
        for name, stage in self.stages.items():
            if not pending.keys().isdisjoint(stage.needs) or not self._is_done(stage):
                pending[name] = stage
        return list(pending.values())

    def take_over(self, other: Run) -> None:
        """Reuse the other run's results wherever the fingerprints match, by hard-linking their files."""
        matching = self._matching_stages(other)
        # If every stage matches, as in a `retort eval` with no new setting, the user wants to repeat the
        # test. The stages with `depends_on_rounding`, which run the model on the test set, then run again.
        tests_again = all(stage.is_never_redone or name in matching for name, stage in self.stages.items())
        entries = dict(self.run.stages)
        for name, wanted in matching.items():
            stage = self.stages[name]
            is_reusable = (
                stage.is_shared
                and not (tests_again and stage.depends_on_rounding)
                and _has_result(other, stage)
            )
            if is_reusable and name not in entries and entries.keys() >= set(stage.needs):
                link_result(stage, other, self.run.folder.path)
                fingerprint = Fingerprint.merged(
                    [Fingerprint.from_json(other.stages[name]).as_read(), wanted]
                )
                entries[name] = other.stages[name] | fingerprint.to_json()
        if reused := entries.keys() - self.run.stages.keys():
            log.info("Cached stages reused from %s: %d.", other.folder.path, len(reused))
        self.run.update(stages=entries)

    def _matching_stages(self, other: Run) -> dict[str, Fingerprint]:
        """Return the fingerprints that match the other run's. A stage's dependencies must match too."""
        matching: dict[str, Fingerprint] = {}
        # A stage such as fit is not compared here, since later fingerprints include a hash of its output.
        never_redone = [name for name, stage in self.stages.items() if stage.is_never_redone]
        for name, stage in self.stages.items():
            needs_are_equal = all(need in matching or need in never_redone for need in stage.needs)
            if not stage.is_never_redone and needs_are_equal and (entry := other.stages.get(name)):
                wanted = self.fingerprint(stage)
                if _has_same_inputs(entry, stage, wanted) and entry["rounding"] == self._rounding_factors(
                    stage
                ):
                    matching[name] = wanted
        return matching

    def execute(self) -> None:
        for stage in self.stages.values():
            if wanted := ranks.on_first(partial(self._begin, stage)):
                self._run(stage, wanted)
            self.run.record = ranks.on_first(lambda: self.run.record)

    def _run(self, stage: Stage, wanted: Fingerprint) -> None:
        start, run = time.monotonic(), stage.view_of(self.run)
        if stage.distributed:
            result = stage.run(run)
            ranks.gather(None)  # so that every process has written its files
            ranks.on_first(lambda: self._finish(stage, wanted, result, start))
        else:
            ranks.on_first(lambda: self._finish(stage, wanted, stage.run(run), start))

    def _is_done(self, stage: Stage) -> bool:
        if stage.is_never_redone or not _has_result(self.run, stage):
            return stage.is_never_redone and stage.name in self.run.stages
        # Code revisions are ignored here, so that upgrading Retort does not redo a run's finished stages.
        wanted = replace(self.fingerprint(stage), revisions={})
        return _has_same_inputs(self.run.stages[stage.name], stage, wanted)

    def _begin(self, stage: Stage) -> Fingerprint | None:
        """Return None if the stage is cached. Otherwise discard stale results and return its fingerprint."""
        run = self.run
        if stage.is_never_redone:
            self._guard_fixed_files(stage)
        if self._is_done(stage):
            return None
        if not stage.is_never_redone:
            run.forget(stage.name)
        if stage.distributed:
            run.update(precision=run.precision)
        wanted = self.fingerprint(stage)
        if stage.is_resumable:
            self._discard_outdated_progress(stage, wanted)
        else:
            remove(run.folder.output(stage.name))
        return wanted

    def _discard_outdated_progress(self, stage: Stage, wanted: Fingerprint) -> None:
        """Delete a resumable stage's files, unless it wrote them with the inputs that it has now."""
        folder = self.run.folder
        inputs = Fingerprint.merged([Fingerprint.recorded(self.run.record, *stage.needs), wanted])
        marker = folder.output(stage.name) / f"inputs-{inputs.digest}"
        if not marker.exists():
            remove(marker.parent)
            for path in [path for pattern in stage.writes for path in folder.path.glob(pattern)]:
                remove(path)
            write_text(marker, "")

    def _guard_fixed_files(self, stage: Stage) -> None:
        """Refuse to resume if the input files of a stage such as fit have changed since that stage began."""
        run, began_with = self.run, f"{stage.name}_began_with"
        if "evaluates" in run.record:  # `retort eval` takes the corpus and the model from another run
            return
        if (entry := run.stages.get(stage.name)) and entry["revisions"][stage.name] != stage.revision:
            log.info(
                "An earlier release ran the %s stage. The run continues with that cached result.",
                stage.name,
                extra=as_notice(),
            )
        elif entry:
            _refuse_changed_files(run, stage, entry["files"])
        elif stage.has_progress(run):
            _refuse_changed_files(run, stage, run.record.get(began_with, {}))
        else:
            run.update(**{began_with: stage.fixed_hashes(run)})

    def _finish(self, stage: Stage, wanted: Fingerprint, result: object, start: float) -> None:
        """Store the stage's result, and record its fingerprint and time in run.json."""
        run = self.run
        if result is not None or not stage.writes:
            try:
                write_json(run.folder.result(stage.name), result)
            except (TypeError, ValueError) as error:
                raise UserError(
                    f"The stage {stage.name} must return a JSON-serialisable value: {error}."
                ) from error
        if None in wanted.files.values():  # hash missing files again, as the stage may have downloaded them
            files = self.fingerprint(stage).files
            wanted = replace(wanted, files={label: digest or ABSENT for label, digest in files.items()})
        entry = {
            "seconds": round(time.monotonic() - start, 1),
            "needs": list(stage.needs),
            "rounding": self._rounding_factors(stage),
        }
        run.update(stages=run.stages | {stage.name: entry | wanted.to_json()})

    def _result_hash(self, name: str) -> str | None:
        if name not in self._result_hashes and name in self.stages and name in self.run.stages:
            result_hash = self.stages[name].result_hash(self.run)
            self._result_hashes[name] = result_hash and text_hash(result_hash)
        return self._result_hashes.get(name)

    def _rounding_factors(self, stage: Stage) -> Values:
        """Return the device, library versions and batch sizes, if floating-point error affects the stage."""
        if not stage.depends_on_rounding:
            return {}
        sizes = {key: value for key, value in flatten(self.run.values).items() if key in ROUNDING}
        libraries = {name: version(name) for name in ("torch", "transformers")}
        return sizes | libraries | {"device": str(self.run.device).partition(":")[0]}


def _has_same_inputs(entry: Values, stage: Stage, wanted: Fingerprint) -> bool:
    return set(entry["needs"]) == set(stage.needs) and wanted.matches(Fingerprint.from_json(entry))


def in_order(stages: Iterable[Stage], finished: Collection[str] = ()) -> dict[str, Stage]:
    """Return the stages by name, in the given order, except that each follows the stages that it needs."""
    known: dict[str, Stage] = {}
    for stage in stages:
        is_plain = bool(re.fullmatch(r"[\w+-][\w +-]*", stage.name))
        require(is_plain, f"{type(stage).__name__}.name", repr(stage.name), "letters, digits, _, + and -")
        if type(known.setdefault(stage.name, stage)) is not type(stage):
            raise UserError(f"Two different stages have the name {stage.name}. Rename one.")
    ordered: dict[str, Stage] = {}

    def visit(name: str, waiting: Sequence[str]) -> None:
        if name in waiting:
            raise UserError(f"These stages need each other: {', '.join(waiting)}.")
        if name not in ordered:
            for need in known[name].needs:
                require_choice(f"What the stage {name} needs", need, dict.fromkeys([*known, *finished]))
                if need in known:
                    visit(need, [*waiting, name])
            ordered[name] = known[name]

    for name in known:
        visit(name, [])
    return ordered


def _refuse_changed_files(run: Run, stage: Stage, earlier: Mapping[str, str | None]) -> None:
    if not earlier:
        return
    wanted, recorded = (Fingerprint.of({}, (), files) for files in (stage.fixed_hashes(run), earlier))
    for label in wanted.changed_files(recorded):
        key = ".".join(label.split(".")[:2])
        raise UserError(
            f"The content of {key}={flatten(run.values)[key]} has changed since the run began, so the run "
            "cannot resume. Restore that content, or start a new run."
        )


def require_results(run: Run, stages: Iterable[Stage]) -> None:
    """Raise a UserError unless these stages have results that match the current settings.

    Chat and generation call this, because they only load a run's results and never execute stages.
    """
    for stage in stages:
        if not _has_result(run, stage):
            raise UserError(
                f"{run.folder.path} lacks the {stage.name} stage. Continue it with resume=true "
                f"run_dir={run.folder.path}, or give these settings to `retort eval`."
            )
        wanted = Fingerprint.of(run.values, stage.settings or (), stage.file_hashes(run))
        recorded = Fingerprint.from_json(run.stages[stage.name])
        keys = [key for key in wanted.changed_settings(recorded) if not stage.tolerates(key, run)]
        files = [stage.files.get(label, label) for label in wanted.changed_files(recorded)]
        changes = [f"a different {key}" for key in keys] or [f"different content in {file}" for file in files]
        if changes:
            raise UserError(
                f"The {stage.name} stage ran with {' and '.join(changes)}. Pass your new settings to "
                "`retort eval`, and use the new run that it creates."
            )


def _has_result(run: Run, stage: Stage) -> bool:
    if stage.name not in run.stages:
        return False
    return (
        any(run.folder.path.glob(stage.writes[0])) if stage.writes else run.folder.result(stage.name).exists()
    )


def link_result(stage: Stage, source: Run, target: Path) -> None:
    """Hard-link the stage's files from the `source` run into the run folder `target`."""
    root = source.folder.path
    paths = [
        *source.folder.output(stage.name).rglob("*"),
        *(path for pattern in stage.writes for path in root.glob(pattern)),
    ]
    for path in filter(Path.is_file, paths):
        link(path, target / path.relative_to(root))


def link(source: Path, copy: Path) -> None:
    """Hard-link a file, or else copy it. Links are safe because runs never modify a file in place."""
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        try:
            os.link(source, copy)
        except OSError:
            shutil.copyfile(source, copy)
    except OSError as error:
        raise UserError(f"Cannot copy {source} to {copy}: {error.strerror}.") from error
