"""Detection of an external launcher, such as torchrun or srun, that has started the run's processes."""

import os


def external_launcher() -> str | None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "torchrun"
    # Only srun sets SLURM_STEP_NUM_TASKS. SLURM_NTASKS would mislead: sbatch also sets it for a batch script,
    # which runs as one process however many tasks the job reserved.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        from lightning.pytorch.plugins.environments import SLURMEnvironment  # a slow import

        return "srun" if SLURMEnvironment.detect() else None  # detect() excludes interactive shells
    return None
