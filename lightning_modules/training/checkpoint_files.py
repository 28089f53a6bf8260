"""Reading and writing checkpoint files. Every checkpoint loads with `weights_only=True`."""

import pickle
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_modules.training.checkpoint_migrations import migrated_checkpoint
from retort_core.errors import UserError
from retort_core.files import atomic_path

BEST_CHECKPOINT = Path("checkpoints", "best.ckpt")  # relative to a run folder


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    with atomic_path(path) as temporary, temporary.open("wb") as stream:
        try:
            torch.save(content, stream)
        except RuntimeError as error:
            # If a write fails, as on a full disk, torch hides the OSError behind a RuntimeError of its own.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def read_checkpoint(path: Path, *, lazily: bool = False) -> dict[str, Any]:
    """Load a checkpoint on the CPU. `lazily` leaves the tensors on disk until they are used."""
    try:
        return migrated_checkpoint(torch.load(path, map_location="cpu", weights_only=True, mmap=lazily))
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing.") from error
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged or truncated, and cannot be loaded.") from error


class AtomicCheckpointIO(TorchCheckpointIO):
    """Makes Lightning write checkpoints atomically, and load them with `read_checkpoint`."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(Path(path), checkpoint)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: Any = None
    ) -> dict[str, Any]:
        return read_checkpoint(Path(path))
