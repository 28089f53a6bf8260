"""Creating and locking a job's folder, and cleaning it up after a UserError."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import date
from importlib import metadata
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml
from filelock import FileLock, Timeout

from conf.schema import FREE_ON_RESUME
from retort import __version__
from retort.config.values import Values, changed_keys, is_under
from retort.launch.inheritance import inherit
from retort.launch.planning import Job
from retort.run.folder import RUN_FORMAT, RunFolder
from retort.run.migrations import read_config, upgrade
from retort.run.opening import open_run
from retort.run.servers import remember_servers
from retort_core.errors import UserError
from retort_core.files import remove, remove_partial_files, write_json, write_text
from retort_core.names import file_name

_LIBRARIES = ("torch", "lightning", "transformers", "tokenizers", "faiss-cpu", "faiss-gpu", "sacrebleu")


@contextmanager
def claimed(job: Job) -> Iterator[RunFolder]:
    """Yield the job's folder, ready for a worker and locked against other jobs until the block ends.

    Claiming a folder means creating it, locking it, and writing its config.yaml and run.json.
    """
    with ExitStack() as claim:
        try:
            is_temporary = job.values["trainer"]["fast_dev_run"]
            path = (
                Path(claim.enter_context(TemporaryDirectory())) if is_temporary else make_folder(job.values)
            )
            folder = RunFolder(path)
        except OSError as error:
            raise UserError(f"Cannot make the run folder {error.filename}: {error.strerror}.") from error
        with locked(folder):
            _prepare(folder, job)
            yield folder
        # If `undo_claim` emptied the folder, remove it only now: NFS cannot delete a lock that is held.
        if not folder.record.exists():
            remove(folder.lock)
            with suppress(OSError):
                folder.path.rmdir()


def locked(folder: RunFolder) -> AbstractContextManager[object]:
    return acquire_lock(folder.lock, holder="job")


def acquire_lock(lock: Path, holder: str) -> AbstractContextManager[object]:
    """Lock a folder by its file `lock`. `holder` is the error message's word for another process."""
    try:
        return FileLock(lock, timeout=0).acquire()
    except Timeout as error:
        # On a file system without flock, the lock is the file itself, and it outlives a killed process.
        raise UserError(
            f"Another {holder} is running in {lock.parent}. If that {holder} was killed, delete {lock}."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot write in {lock.parent}: {error.strerror}.") from error


def make_folder(values: Values) -> Path:
    """Create and return `run_dir` or, if that is null, a new folder named `runs/DATE-NAME`."""
    if values["run_dir"] is not None:
        path = Path(values["run_dir"]).expanduser()
        path.mkdir(parents=True, exist_ok=True)
        return path
    for attempt in count(1):
        prefix, suffix = f"{date.today()}-", f"-{attempt}" if attempt > 1 else ""
        path = Path("runs", prefix + file_name(values["name"], spare_bytes=len(prefix + suffix)) + suffix)
        if not os.path.lexists(path):
            with suppress(FileExistsError):
                path.mkdir(parents=True)
                break
    return path


def _prepare(folder: RunFolder, job: Job) -> None:
    """Write the job's config.yaml and, unless the job resumes, its run.json. Never overwrite another run."""
    values = job.values | {"run_dir": str(folder.path)}
    resumes = folder.record.exists()
    retries_eval = resumes and job.parent is not None and _is_unfinished_eval_of(folder, job.parent.folder)
    if retries_eval and (_changes_results(read_config(folder.config), values) or job.corpus is not None):
        _empty(folder)
        resumes = False
    if resumes and not retries_eval and (job.parent or not job.values["resume"]):
        raise UserError(
            f"{folder.path} already holds a run. Choose another run_dir, or train with resume=true."
        )
    if not resumes and (existing := [path for path in folder.contents if path.exists()]):
        raise UserError(f"{existing[0]} exists, and the run would write there. Choose another run_dir.")
    remove_partial_files(folder.path, recursive=False)  # the folder may also hold files of the user's
    for part in folder.contents:
        remove_partial_files(part)
    remove(folder.failure)
    if resumes:
        upgrade(open_run(folder.path))
        job.earlier_config = folder.config.read_text("utf-8")
        job.earlier_stages = folder.read_record()["stages"]
    remember_servers(folder.path, values)
    write_text(folder.config, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))
    if not resumes:
        record: Values = {
            "format": RUN_FORMAT,
            "versions": _versions(),
            "git_commit": _commit(),
            "stages": {},
        }
        if job.parent:
            try:
                record |= inherit(job, folder)
            except UserError:
                _empty(folder)
                raise
        write_json(folder.record, record)


def _is_unfinished_eval_of(folder: RunFolder, parent: RunFolder) -> bool:
    """Return whether the folder holds an unfinished `retort eval` or `retort add` of the parent's model."""
    record = folder.read_record()
    return record.get("evaluates") == str(parent.path) and "report" not in record["stages"]


def _changes_results(before: Values, after: Values) -> bool:
    """Return whether the configs differ in more than settings such as the devices or a server's timeout."""
    return not all(is_under(key, FREE_ON_RESUME) for key in changed_keys(before, after))


def _empty(folder: RunFolder) -> None:
    for path in folder.contents:
        remove(path)


def undo_claim(job: Job, folder: RunFolder) -> None:
    """After a UserError, restore a resumed run's config, or empty a new run that has no work to keep."""
    if job.earlier_config is not None:
        if folder.read_record()["stages"] == job.earlier_stages:  # no stage has used the new config
            write_text(folder.config, job.earlier_config)
    elif job.parent is None and not (folder.all_curves or folder.conversations("model").exists()):
        _empty(folder)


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
