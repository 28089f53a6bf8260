"""One process of a job, started as `python -m retort.launch.worker RUN [RUN_TO_REUSE]...`.

A job makes one run, with one worker per rank. Only workers create Lightning Trainers.
"""

import logging
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from retort.config.typed import typed_config
from retort.environment import importing_libraries
from retort.launch.locking import claimed, undo_claim
from retort.launch.planning import Job
from retort.messages import quiet_libraries, show_messages
from retort.run.folder import RunFolder
from retort.run.migrations import read_config
from retort_core.errors import INTERRUPTED, USER_ERROR, UserError

log = logging.getLogger("retort.launch.worker")

# After an error, every rank but 0 waits this long, so that an error on all ranks is reported only by rank 0.
_WAIT_FOR_RANK_0_SECONDS = 5
_LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


def run(job: Job, folder: RunFolder | None = None, reuse_from: Sequence[Path] = ()) -> int:
    """Connect to the job's other ranks, run the job's stages, and return an exit code.

    Without `folder`, as under torchrun or srun, rank 0 creates and locks the run's folder.
    """
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with importing_libraries():
        import torch

        from lightning_modules.callbacks.checkpoints import Interrupted
        from lightning_modules.training import ranks
        from retort.launch.execution import execute
        from retort.pipeline.trainers import connect

    quiet_libraries()
    with ExitStack() as claim:
        creates_folder = folder is None
        try:
            device = connect(typed_config(job.values).trainer)
            folder = folder or ranks.on_first(lambda: claim.enter_context(claimed(job)))
            if ranks.rank() == 0:
                show_messages(file=folder.logs / "run.log")
            else:
                show_messages(logging.ERROR)
            execute(folder, device, reuse_from or job.reuse_from)
        except Interrupted:
            time.sleep(_WAIT_FOR_RANK_0_SECONDS if ranks.rank() else 0)
            return INTERRUPTED
        except UserError as error:
            if ranks.rank() > 0:
                if folder is not None:
                    with suppress(OSError):
                        folder.failure.touch()
                time.sleep(_WAIT_FOR_RANK_0_SECONDS)
            log.error("%s", error)
            if creates_folder and folder is not None and ranks.rank() == 0:
                show_messages()  # closes run.log, which NFS could not delete while it is open
                undo_claim(job, folder)
            return USER_ERROR
        except Exception as error:
            time.sleep(_WAIT_FOR_RANK_0_SECONDS if ranks.rank() else 0)
            if folder is not None and folder.failure.exists():
                return USER_ERROR  # another process has already reported the real error
            if isinstance(error, torch.OutOfMemoryError):
                log.error("The device ran out of memory. Free some of it, and continue with resume=true.")
                return USER_ERROR
            if ranks.count() > 1 and isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
                log.error("Another process of this run has died. The machine may have run out of memory.")
                return INTERRUPTED
            raise
    ranks.disconnect()
    return 0


def _end_with_parent() -> None:
    """Exit as soon as the parent process dies, so that a killed command leaves no worker running."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    # Ignore SLURM's time-out signal. The parent process handles it, and tells this worker to stop.
    if sys.platform != "win32":
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    _end_with_parent()
    show_messages()
    run_folder = RunFolder(Path(sys.argv[1]))
    sys.exit(run(Job(read_config(run_folder.config)), run_folder, list(map(Path, sys.argv[2:]))))
