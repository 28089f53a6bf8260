"""Whether something else has already started this run's processes."""

import os


def external_launcher() -> str | None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "torchrun"
    # Set by srun alone: a batch script's own shell is one process, whatever the job reserved.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        from lightning.pytorch.plugins.environments import SLURMEnvironment  # which takes seconds

        return "srun" if SLURMEnvironment.detect() else None  # it tells an interactive shell
    return None
