"""Running the stages that a run lacks. Every process of a job goes through all of them."""

import logging
import os
import re
import shutil
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from lightning_modules.training import ranks
from retort.config.values import Values, flatten
from retort.run.fingerprints import Inputs, read_settings, reads_of
from retort.run.run import Run
from retort.run.stage import Stage
from retort_core.errors import UserError, require, require_choice
from retort_core.files import remove, write_json

log = logging.getLogger(__name__)


class Runner:
    def __init__(self, run: Run, stages: Iterable[Stage]) -> None:
        self.run, self.stages = run, in_order(stages)
        self._fingerprints: dict[str, str] = {}

    def check(self) -> None:
        for stage in self.stages.values():
            if not (stage.is_final and stage.name in self.run.stages):
                stage.check(self.run)

    def take_over(self, parent: Run) -> None:
        """Link each result that `parent` has under the same fingerprint, and whose needs it has too."""
        found: dict[str, Inputs] = {}
        self._fingerprints = {}
        for name, stage in self.stages.items():
            if stage.is_final:
                self._fingerprints[name] = stage.result_hash(self.run)
            elif self._fingerprints.keys() >= set(stage.needs) and name in parent.stages:
                wanted = self._wanted(stage)
                recorded = wanted.recorded(stage, parent)
                # A release that adds a setting gives an equal result another fingerprint.
                renamed = {parent.stages[need].get("fingerprint"): found[need].fingerprint for need in found}
                needs = {need: renamed.get(earlier, earlier) for need, earlier in recorded.needs.items()}
                if wanted.fingerprint == replace(recorded, needs=needs).fingerprint:
                    found[name], self._fingerprints[name] = wanted, wanted.fingerprint
        # If nothing differs, the point of an eval is to test again.
        tests_again = self._fingerprints.keys() == self.stages.keys()
        entries = dict(self.run.stages)
        for name, wanted in found.items():
            stage = self.stages[name]
            is_offered = stage.is_shared and not (tests_again and stage.rounds) and _has_result(parent, stage)
            if is_offered and name not in entries and entries.keys() >= set(stage.needs):
                link_result(stage, parent, self.run.folder.path)
                entries[name] = _entry(stage, wanted) | parent.stages[name] | {"needs": wanted.needs}
                entries[name]["fingerprint"] = wanted.fingerprint
        if reused := [name for name in entries if name not in self.run.stages]:
            log.info("Reusing these stages: %s.", ", ".join(reused))
        self.run.update(stages=entries)

    def execute(self) -> None:
        for stage in self.stages.values():
            self._execute(stage)
            self.run.record = ranks.on_first(lambda: self.run.record)

    def _execute(self, stage: Stage) -> None:
        if (inputs := ranks.on_first(lambda: self._begin(stage))) is None:
            return
        start = time.monotonic()
        if stage.distributed:
            result = stage.run(self.run)
            ranks.gather(None)  # so that every process has written its files
            ranks.on_first(lambda: self._finish(stage, inputs, result, start))
        else:
            ranks.on_first(lambda: self._finish(stage, inputs, stage.run(self.run), start))

    def _wanted(self, stage: Stage) -> Inputs:
        return Inputs.wanted(stage, self.run, {need: self._fingerprints[need] for need in stage.needs})

    def _begin(self, stage: Stage) -> Inputs | None:
        """None if the run has the stage's result. Otherwise it forgets that, and all that rests on it."""
        run = self.run
        if stage.is_final and stage.name in run.stages:
            if "evaluates" not in run.record:
                self._check_files(stage)
            self._fingerprints[stage.name] = stage.result_hash(run)
            return None
        wanted = self._wanted(stage)
        if _has_result(run, stage):
            recorded = wanted.recorded(stage, run)
            if recorded.on_machine_of(wanted).fingerprint == wanted.fingerprint:
                self._fingerprints[stage.name] = run.stages[stage.name].get("fingerprint", wanted.fingerprint)
                return None
        if not stage.is_final:
            run.forget(stage.name)
        if stage.distributed:
            run.update(precision=run.precision)
        remove(run.folder.output(stage.name))
        return wanted

    def _check_files(self, stage: Stage) -> None:
        entry = self.run.stages[stage.name]
        if entry["revision"] == stage.revision:
            refuse_changed_files(self.run, entry.get("files"), stage)
        else:
            log.info(
                "An earlier release ran the %s stage. The run goes on with what that stored.", stage.name
            )

    def _finish(self, stage: Stage, inputs: Inputs, result: object, start: float) -> None:
        run = self.run
        if result is not None or not stage.writes:
            try:
                write_json(run.folder.result(stage.name), result)
            except (TypeError, ValueError) as error:
                raise UserError(f"The stage {stage.name} must return what JSON can hold: {error}.") from error
        if None in inputs.files.values():  # it may have downloaded them
            inputs = replace(inputs, files=stage.file_hashes(run))
        entry = {"seconds": round(time.monotonic() - start, 1)} | _entry(stage, inputs)
        run.update(stages=run.stages | {stage.name: entry})
        self._fingerprints[stage.name] = stage.result_hash(run) if stage.is_final else inputs.fingerprint


def in_order(stages: Iterable[Stage]) -> dict[str, Stage]:
    """By name, in the order given, but each after those that it needs."""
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
                require_choice(f"What the stage {name} needs", need, known)
                visit(need, [*waiting, name])
            ordered[name] = known[name]

    for name in known:
        visit(name, [])
    return ordered


def _changed_files(run: Run, recorded: Values | None, stage: Stage) -> list[str]:
    if not recorded:
        return []
    hashes = stage.file_hashes(run)
    return [label for label, found in hashes.items() if found and recorded.get(label) not in (None, found)]


def refuse_changed_files(run: Run, recorded: Values | None, stage: Stage) -> None:
    for key in _changed_files(run, recorded, stage):
        raise UserError(
            f"A resume cannot change what the run began with, and {key}={flatten(run.values)[key]} "
            "now has other content. Restore it, or start a new run."
        )


def require_results(run: Run, stages: Iterable[Stage]) -> None:
    """For replying outside a job, where no stage can run."""
    for stage in stages:
        if not _has_result(run, stage):
            raise UserError(
                f"{run.folder.path} lacks the {stage.name} stage. Continue it with resume=true "
                f"run_dir={run.folder.path}, or give these settings to `retort eval`."
            )
        changed = [
            f"another {key}"
            for key, value in read_settings(run.values, stage.settings or ()).items()
            if value != run.setting_in(stage.name, key) and not stage.tolerates(key, run)
        ]
        files = _changed_files(run, run.stages[stage.name].get("files"), stage)
        if changed := changed or [f"other content in {stage.files[label]}" for label in files]:
            raise UserError(
                f"The {stage.name} stage ran with {' and '.join(changed)}. Run `retort eval` with the same "
                "settings, and use the run that it makes."
            )


def _has_result(run: Run, stage: Stage) -> bool:
    if stage.name not in run.stages:
        return False
    return (
        any(run.folder.path.glob(stage.writes[0])) if stage.writes else run.folder.result(stage.name).exists()
    )


def _entry(stage: Stage, inputs: Inputs) -> Values:
    return {"fingerprint": inputs.fingerprint, "reads": reads_of(stage), **asdict(inputs)}


def link_result(stage: Stage, source: Run, target: Path) -> None:
    root = source.folder.path
    paths = [
        *source.folder.output(stage.name).rglob("*"),
        *(path for one in stage.writes for path in root.glob(one)),
    ]
    for path in filter(Path.is_file, paths):
        link(path, target / path.relative_to(root))


def link(source: Path, copy: Path) -> None:
    """Files are replaced and never written over, so two runs may share one."""
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        try:
            os.link(source, copy)
        except OSError:
            shutil.copyfile(source, copy)
    except OSError as error:
        raise UserError(f"Cannot copy {source} to {copy}: {error.strerror}.") from error
