"""Every use of Lightning's private state in Retort. Check this module when you upgrade Lightning."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim.lr_scheduler import LRScheduler


def attached_trainer(module: LightningModule) -> Trainer | None:
    """Return the module's Trainer, or None if it has none. `module.trainer` would raise an error instead."""
    return module._trainer


def total_batch_index(trainer: Trainer) -> int:
    """Return the current training batch's index, counted from 0 across epochs and resumes."""
    return trainer.fit_loop.epoch_loop.total_batch_idx


def batches_begun_in_epoch(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_idx + 1


def validates_after(trainer: Trainer, step: int) -> bool:
    """Return whether validation follows this step. The Trainer must have `check_val_every_n_epoch=None`."""
    return step % (trainer.val_check_batch or 1) == 0


def run_first(trainer: Any, callback: Callback) -> None:
    """Move a callback to the front of the Trainer's list, so that it runs first in every hook."""
    # Make a new list, since Lightning may be iterating over the old one.
    trainer.callbacks = sorted(trainer.callbacks, key=lambda other: other is not callback)


def add_step_scheduler(trainer: Trainer, scheduler: LRScheduler) -> None:
    """Add a per-step scheduler, as if `configure_optimizers` had returned it."""
    trainer.lr_scheduler_configs.append(LRSchedulerConfig(scheduler, interval="step"))


def local_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return the checkpoint that `save_checkpoint` would write, without waiting for the other ranks."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def resume_after_step(checkpoint: dict[str, Any], steps_per_epoch: int) -> None:
    """Set a checkpoint's progress counters so that fit resumes at the next step, and repeats no hook.

    The counters are derived from `global_step` alone, so it does not matter in which hook the checkpoint was
    saved.
    """
    step = checkpoint["global_step"]
    epoch, position = divmod(step, steps_per_epoch)

    def counted(begun: int, processed: int, completed: int) -> dict[str, int]:
        return {"ready": begun, "started": begun, "processed": processed, "completed": completed}

    steps = {
        "total": {"ready": step, "completed": step},
        "current": {"ready": position, "completed": position},
    }
    epochs = counted(epoch + 1, epoch, epoch)
    checkpoint["loops"]["fit_loop"] = {
        "state_dict": {},
        "epoch_progress": {"total": epochs, "current": epochs},
        "epoch_loop.state_dict": {"_batches_that_stepped": step - 1},
        "epoch_loop.batch_progress": {
            "total": counted(step, step, step - 1),
            "current": counted(position, position, position - 1),
            "is_last_batch": False,
        },
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {
                "step": steps,
                "zero_grad": {name: counts | {"started": counts["ready"]} for name, counts in steps.items()},
            }
        },
    }
