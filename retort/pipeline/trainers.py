"""Lightning Trainers from the `trainer.*` settings."""

import json
import signal
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.environments import (
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler
from lightning.pytorch.strategies import DDPStrategy

from conf.schema import TrainerSettings, device_count
from lightning_modules.training.checkpoint_files import AtomicCheckpointIO
from lightning_modules.training.progress import StageProgress
from retort.pipeline.cluster import external_launcher
from retort.pipeline.devices import precision_for, require_working
from retort.run.folder import RunFolder
from retort_core.errors import UserError


class _ExitOnSigterm(Callback):
    """Makes SIGTERM kill the process during testing. Lightning's handler would leave other ranks waiting."""

    def on_test_start(self, trainer: Trainer, _: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if trainer.received_sigterm:  # Lightning's handler caught it while the Trainer was starting
            signal.raise_signal(signal.SIGTERM)


def _profiler(settings: TrainerSettings, title: str, folder: RunFolder | None) -> Profiler | None:
    if settings.profiler is None or folder is None:
        return None
    kinds = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}
    return kinds[settings.profiler](folder.logs / "profiles", title.lower().replace(" ", "_"))


def make_trainer(
    settings: TrainerSettings,
    title: str,
    callbacks: list[Callback],
    folder: RunFolder | None = None,
    **arguments: Any,
) -> Trainer:
    """Build a Trainer. `title` labels its progress bar, and `arguments` go to its constructor."""
    on_cuda = settings.accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available()
    precision: Any = precision_for(settings.precision, None, torch.device("cuda" if on_cuda else "cpu"))
    launcher = external_launcher()
    environments = {"torchrun": TorchElasticEnvironment, "srun": lambda: SLURMEnvironment(auto_requeue=False)}
    count = device_count(settings.devices)
    distributed = settings.strategy == "ddp" or count != 1 or settings.num_nodes > 1
    if launcher and not distributed:
        raise UserError(f"{launcher} starts several processes. Add trainer=ddp, or trainer=ddp_cpu.")
    if settings.num_nodes > 1 and not launcher:
        raise UserError("trainer.num_nodes above 1 needs torchrun or srun to start the processes.")
    # Buffers never change, so they are not synchronised. Synchronising them in each forward pass would make
    # validation hang when the processes have different numbers of batches.
    ddp = DDPStrategy(
        timeout=timedelta(seconds=settings.timeout_seconds),
        forward_sync_buffers=False,
        gradient_as_bucket_view=True,
    )
    progress = [StageProgress(title)] if settings.enable_progress_bar else []
    return Trainer(
        accelerator=settings.accelerator,
        devices="auto" if count is None else json.loads(settings.devices),
        num_nodes=settings.num_nodes,
        strategy=ddp if distributed else "auto",
        precision=precision,
        plugins=[environments.get(launcher or "", LightningEnvironment)(), AtomicCheckpointIO()],
        callbacks=[*callbacks, *progress, _ExitOnSigterm()],
        deterministic=settings.deterministic,
        detect_anomaly=settings.detect_anomaly,
        profiler=_profiler(settings, title, folder),
        default_root_dir=folder.logs if folder else None,
        enable_progress_bar=settings.enable_progress_bar,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_model_summary=False,
        use_distributed_sampler=False,
        logger=arguments.pop("logger", False),
        **arguments,
    )


def connect(settings: TrainerSettings) -> torch.device:
    """Launch the other DDP processes, if any, and set up their group. Return this process's device."""
    try:
        strategy = make_trainer(replace(settings, precision="32-true"), "", []).strategy
        if strategy.launcher is not None:
            strategy.launcher.launch(lambda: None)
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        asked = (
            f"accelerator={settings.accelerator}, devices={settings.devices}, num_nodes={settings.num_nodes}"
        )
        raise UserError(f"The trainer's settings ({asked}) do not fit this machine: {error}") from error
    require_working(strategy.root_device)
    strategy.setup_environment()
    return strategy.root_device
