"""Jobs: a config with a folder to run in. A job starts a run, resumes one, or tests a finished one again."""

import os
import re
import shutil
import subprocess
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from importlib import metadata
from itertools import count
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from conf.schema import CIRCUMSTANCES, is_among
from datamodules.audit.audited import AuditedCorpus
from retort import __version__
from retort.config.composition import changed_keys, compose_config, read_config
from retort.config.overrides import Overrides, unquoted
from retort.config.typed import Values, flatten
from retort.jobs.inheritance import inherit
from retort.run.folder import FORMAT, RunFolder
from retort_core.errors import UserError
from retort_core.files import remove, write_json, write_text

_LIBRARIES = ("torch", "lightning", "transformers", "tokenizers", "faiss-cpu", "faiss-gpu", "sacrebleu")
_FREE_ON_RESUME = (*CIRCUMSTANCES, "trainer.max_time", "decode.batch_size")
# eval reads the run's own copy of the corpus, so it would ignore data.root.
_FREE_ON_EVAL = (
    *set(CIRCUMSTANCES) - {"data.root"},
    *("knn.", "decode.", "trainer.precision", "data.test_examples"),
)


@dataclass
class Job:
    values: Values
    parent: RunFolder | None = None  # the finished run whose model this job tests
    corpus: AuditedCorpus | None = None  # the parent's, if this job adds dialogues to it
    earlier_config: str | None = None  # of the run that this job resumes, once its folder is claimed


def training_job(overrides: Overrides, label: str, config_dir: Path | None, config_file: Path | None) -> Job:
    overrides = dict(overrides)
    if label and "run_dir" in overrides:
        overrides["run_dir"] = str(Path(unquoted(overrides["run_dir"])) / _file_name(label))
    saved = None if config_file is None else _repeated(config_file, overrides)
    run_dir = Path(unquoted(overrides.get("run_dir", ""))).expanduser()
    resumes = overrides.get("resume", "").lower() == "true"
    if resumes and "run_dir" in overrides and RunFolder(run_dir).record.exists():
        saved = read_config(RunFolder.open(run_dir).config)
        values = compose_config(overrides, config_dir, saved)
        stored = "datastore" in RunFolder(run_dir).read_record()["stages"]
        reason = (
            f"A resume cannot change the run in {run_dir} (`retort eval` takes other knn and decode keys)"
        )
        refuse_changes(saved, values, _FREE_ON_RESUME + (() if stored else ("knn.",)), reason)
        return Job(values)
    values = compose_config(overrides, config_dir, saved)
    if values["resume"] and (not resumes or values["run_dir"] is None):
        raise UserError("Resume with both resume=true and run_dir=FOLDER on the command line.")
    if label:
        values["name"] += f"-{label}"
    return Job(values)


def _repeated(config_file: Path, overrides: Overrides) -> Values:
    # These groups' defaults depend on each other, and the file does not say which of its values were typed.
    for group in ("experiment", "data", "model", "optim"):
        if group in overrides:
            raise UserError(
                f"{group}={overrides[group]} would replace settings of {config_file} unseen. "
                "With --config-file, change single keys, or choose knn, decode, trainer or logger."
            )
    return read_config(config_file) | {"run_dir": None, "resume": False}


def evaluation_job(run: Path, overrides: Overrides, label: str, suffix: str = "eval") -> Job:
    parent = RunFolder.open(run)
    parent.require_stage("fit")
    saved: Values = read_config(parent.config) | {"run_dir": None, "resume": False}
    saved["name"] += f"-{suffix}"
    # The devices that trained the run may not be here.
    values = compose_config({"trainer": "default"} | overrides, saved=saved)
    refuse_changes(saved, values, _FREE_ON_EVAL, "eval tests the model and data that the run has")
    if label:
        values["name"] += f"-{label}"
        values["run_dir"] = values["run_dir"] and str(Path(values["run_dir"]) / _file_name(label))
    return Job(values, parent)


def refuse_changes(saved: Values, values: Values, free: tuple[str, ...], reason: str) -> None:
    old, new = flatten(saved), flatten(values)
    if keys := [key for key in changed_keys(saved, values) if not is_among(key, free)]:
        changes = "; ".join(f"{key} was {old.get(key)} and is now {new.get(key)}" for key in keys)
        advice = " For other samples from the same model, set decode.seed." if "seed" in keys else ""
        raise UserError(f"{reason}: {changes}.{advice}")


def _file_name(name: str) -> str:
    """Safe on any file system. Where that loses more than spaces, a hash keeps different names apart."""
    safe = re.sub(r"[^\w.=-]+", "_", name).strip("._")[:100]
    return safe if safe == name.replace(" ", "_") else f"{safe}-{zlib.crc32(name.encode()):08x}"


@contextmanager
def claimed(job: Job) -> Iterator[RunFolder]:
    """The job's folder, ready for a worker, and locked against every other job until the block ends."""
    try:
        folder = RunFolder(_make_folder(job.values))
        lock = FileLock(folder.lock, timeout=0)
        lock.acquire()
    except Timeout as error:
        raise UserError(f"Another job is running in {folder.path}.") from error
    except OSError as error:
        raise UserError(f"Cannot make the run folder {error.filename}: {error.strerror}.") from error
    try:
        _prepare(folder, job)
        yield folder
    finally:
        lock.release()


def _make_folder(values: Values) -> Path:
    if values["run_dir"] is not None:
        path = Path(values["run_dir"]).expanduser()
        path.mkdir(parents=True, exist_ok=True)
        return path
    for attempt in count(1):
        path = Path("runs") / f"{date.today()}-{_file_name(values['name'])}{f'-{attempt}' * (attempt > 1)}"
        if not os.path.lexists(path):
            with suppress(FileExistsError):
                path.mkdir(parents=True)
                break
    return path


def _prepare(folder: RunFolder, job: Job) -> None:
    resumes = folder.record.exists()
    if resumes and (job.parent or not job.values["resume"]):
        raise UserError(
            f"{folder.path} already holds a run. Choose another run_dir, or train with resume=true."
        )
    if not resumes and (taken := [path for path in folder.contents if path.exists()]):
        raise UserError(f"{taken[0]} exists, and the run would write there. Choose another run_dir.")
    for leftover in [path for part in folder.contents for path in part.glob("**/.*.partial")]:
        remove(leftover)
    for leftover in folder.path.glob(".*.partial"):
        remove(leftover)
    remove(folder.failure)
    job.earlier_config = folder.config.read_text("utf-8") if resumes else None
    values = job.values | {"run_dir": str(folder.path)}
    write_text(folder.config, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))
    if not resumes:
        record: Values = {"format": FORMAT, "versions": _versions(), "git_commit": _commit(), "stages": {}}
        if job.parent:
            record |= inherit(job.parent, folder, job.values, record["versions"], job.corpus)
        write_json(folder.record, record)


def undo_claim(job: Job, folder: RunFolder) -> None:
    """After a user's mistake: restore a resumed run's config, or free a new run's name if it took no step."""
    if job.earlier_config is not None:
        write_text(folder.config, job.earlier_config)
    elif job.parent is None and not folder.curves.exists():
        for path in (*folder.contents, folder.lock):
            remove(path)
        with suppress(OSError):
            folder.path.rmdir()


def _versions() -> dict[str, str]:
    versions = {"retort": __version__}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def _commit() -> str | None:
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists() or shutil.which("git") is None:
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
