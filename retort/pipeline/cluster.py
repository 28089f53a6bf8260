"""Detection of an external launcher, such as torchrun or srun, that has started the run's processes."""

import os


def external_launcher() -> str | None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "torchrun"
    # Only srun sets this variable. A batch script's shell is one process, whatever the job reserved.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        from lightning.pytorch.plugins.environments import SLURMEnvironment  # a slow import

        return "srun" if SLURMEnvironment.detect() else None  # detect() excludes interactive shells
    return None
