"""Running jobs, each in a worker process of its own, so that DDP and W&B start afresh for each."""

import logging
import os
import shlex
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from retort.config.values import Values
from retort.launch.locking import claimed, undo_claim
from retort.launch.planning import Job
from retort.messages import HIDES_TEST_SCORES, sharing_notices
from retort.pipeline.cluster import external_launcher
from retort.reports.ranking import print_ranking
from retort.run.folder import RunFolder
from retort_core.errors import INTERRUPTED, USER_ERROR, UserError
from retort_core.terminal import notices

log = logging.getLogger(__name__)


@dataclass
class _Worker:
    job: Job
    folder: RunFolder
    process: subprocess.Popen[bytes]
    claim: ExitStack  # holds the folder's lock until it is closed


def run_jobs(jobs: list[Job], at_once: int = 1) -> int:
    """Run every job, even if some fail, and return the first non-zero exit code, or 0.

    After a sweep, this prints a ranking of the finished runs.
    """
    if external_launcher():
        if len(jobs) > 1:
            raise UserError(f"Under {external_launcher()}, start each job of a sweep by itself.")
        from retort.launch import worker

        return worker.run(jobs[0])
    environments = slot_environments([job.values for job in jobs], min(at_once, len(jobs)))
    share_terminal = len(jobs) > 1 and len(environments) == 1  # parallel jobs print to their console.log
    with ExitStack() as stack:
        variables = stack.enter_context(sharing_notices()) if share_terminal else {}
        if any(job.swept for job in jobs):
            variables[HIDES_TEST_SCORES] = "1"
        environments = [environment | variables for environment in environments]
        queue = Queue([[job] for job in jobs], environments, keeps_failed=len(jobs) > 1)
        codes = queue.run()
    if len(jobs) > 1:
        log.info("%d of %d jobs finished.", codes.count(0), len(jobs))
        if queue.finished and not queue.stopping:
            print_ranking(queue.finished, Console())
    return next((code for code in codes if code), INTERRUPTED if len(codes) < len(jobs) else 0)


class Queue:
    """A queue that runs chains of jobs in parallel, in a fixed number of slots.

    A chain is an iterable of jobs that run in order, all in one slot. The queue takes a chain's next job only
    when its previous job has ended.
    """

    def __init__(
        self,
        chains: Iterable[Iterable[Job]],
        environments: Sequence[dict[str, str]],
        keeps_failed: bool = True,
        watch: Callable[[], None] | None = None,
    ) -> None:
        """Create the queue.

        Args:
            chains: The chains of jobs.
            environments: The environment variables of each slot. The queue has this many slots.
            keeps_failed: Whether to keep the folder of a new run that fails with a UserError.
            watch: A function that is polled to show progress. If it is given, the jobs' output is hidden.
        """
        self.waiting, self.environments = deque(map(iter, chains)), environments
        self.keeps_failed, self.watch = keeps_failed, watch
        self.hides_output = watch is not None or len(environments) > 1
        self.active_chains: dict[int, Iterator[Job]] = {}  # by slot
        self.running: dict[int, _Worker] = {}
        self.codes: list[int] = []
        self.finished: dict[str, list[Path]] = {}  # run folders by swept settings, such as `optim.lr=0.01`
        self.stopping = False

    def run(self) -> list[int]:
        """Run the jobs, and return the exit code of each one that was started."""
        handlers = {number: signal.signal(number, self._stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            while self.running or ((self.waiting or self.active_chains) and not self.stopping):
                for slot in range(len(self.environments)):
                    if slot in self.running and self.running[slot].process.poll() is not None:
                        self._finish(self.running.pop(slot))
                    if slot not in self.running and not self.stopping:
                        self._start_next_job(slot)
                if self.watch:
                    self.watch()
                time.sleep(0.05)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return self.codes

    def halt(self, seconds: float) -> None:
        """Tell the running jobs to save their state, and wait up to `seconds` for them to end."""
        self._stop()
        deadline = time.monotonic() + seconds
        for worker in self.running.values():
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(deadline - time.monotonic())

    def _start_next_job(self, slot: int) -> None:
        if slot not in self.active_chains and self.waiting:
            self.active_chains[slot] = self.waiting.popleft()
        if slot in self.active_chains:
            if (job := next(self.active_chains[slot], None)) is None:
                del self.active_chains[slot]
            elif not self.stopping:
                self._start(slot, job)

    def _stop(self, *_: Any) -> None:
        self.stopping = True
        # On Windows, terminate() would kill the worker at once. It gets the console's Ctrl-C anyway.
        for worker in self.running.values() if sys.platform != "win32" else ():
            worker.process.terminate()

    def _start(self, slot: int, job: Job) -> None:
        claim = ExitStack()
        try:
            folder = claim.enter_context(claimed(job))
        except UserError as error:
            log.error("%s", error)
            self.codes.append(USER_ERROR)
            return
        if not (job.values["trainer"]["fast_dev_run"] or self.watch):
            log.info("Run folder: %s", folder.path)
        command = [sys.executable, "-m", "retort.launch.worker", *map(str, [folder.path, *job.reuse_from])]
        if self.hides_output:
            folder.logs.mkdir(exist_ok=True)
        with (folder.logs / "console.log").open("ab") if self.hides_output else nullcontext() as output:
            process = subprocess.Popen(command, env=self.environments[slot], stdout=output, stderr=output)
        self.running[slot] = _Worker(job, folder, process, claim)
        if self.stopping:  # the signal came while this job was starting
            self._stop()

    def _finish(self, worker: _Worker) -> None:
        code, folder = worker.process.returncode, worker.folder
        if code and folder.failure.exists():
            # Another rank had a UserError. Lightning then kills rank 0, whose exit code hides the cause.
            code = USER_ERROR
        if code and self.hides_output and not self.stopping:
            last_lines = (folder.logs / "console.log").read_text("utf-8", "replace").splitlines()[-5:]
            log.error("%s failed:\n%s", folder.path, "\n".join(last_lines))
        # Clean up after a UserError, except that a sweep keeps a new run's folder for its logs.
        if code == USER_ERROR and (worker.job.earlier_config or not self.keeps_failed):
            undo_claim(worker.job, folder)
        elif (code < 0 or code == INTERRUPTED) and not self.watch:
            notices.show_cursor()
            log.info(
                "Stopped. To continue: retort train resume=true run_dir=%s", shlex.quote(str(folder.path))
            )
        worker.claim.close()
        if code == 0 and not worker.job.values["trainer"]["fast_dev_run"]:
            self.finished.setdefault(worker.job.swept, []).append(folder.path)
        self.codes.append(128 - code if code < 0 else code)  # as in a shell, signal N gives 128 + N


def slot_environments(configs: Sequence[Values], slots: int) -> list[dict[str, str]]:
    """Return each slot's environment variables. Parallel jobs each get a GPU and a share of the cores."""
    # The worker must import this copy of Retort, not a package of the same name in the current folder.
    path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    shared = os.environ | {"PYTHONPATH": os.pathsep.join(path), "PYTHONSAFEPATH": "1"}
    if slots == 1:
        return [shared]
    if any(values["trainer"]["devices"] != "1" for values in configs):
        raise UserError("--jobs gives each job one device, so leave trainer.devices at 1.")
    # A cluster's job may use only some of its node's cores.
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    shared.setdefault("OMP_NUM_THREADS", str(max(1, cores // slots)))
    gpus = [] if all(values["trainer"]["accelerator"] == "cpu" for values in configs) else _visible_gpus()
    if 0 < len(gpus) < slots:
        log.warning("%d jobs at once will share %d GPUs.", slots, len(gpus))
    return [
        shared | ({"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {}) for slot in range(slots)
    ]


def _visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in listed.split(",") if gpu]
    import torch

    return [str(number) for number in range(torch.cuda.device_count())]
