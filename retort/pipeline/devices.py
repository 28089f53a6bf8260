"""A run's device and precision, and the error messages for device failures."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from datamodules.batching import PassCosts
from retort.run.run import Run
from retort_core.errors import UserError


def place_on(run: Run, device: torch.device) -> None:
    """Set this process's device for the run, and choose the precision for that device."""
    run.device = device
    run.precision = precision_for(run.config.trainer.precision, run.record.get("precision"), device)


def precision_for(asked: str, recorded: str | None, device: torch.device | str) -> str:
    """Return the precision to use, resolving `auto` for this device.

    `auto` keeps the precision that the run has `recorded`, so that kNN queries match the stored keys.
    """
    if asked != "auto":
        return asked
    has_bf16 = torch.device(device).type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return recorded or ("bf16-mixed" if has_bf16 else "32-true")


@contextmanager
def advising_on_memory(run: Run, work: str, costs: PassCosts) -> Iterator[None]:
    """Turn an out-of-memory error into a UserError that suggests smaller batch sizes.

    `work` names the activity in the message, such as "Training". `costs` gives the default token budget of
    a forward pass.
    """
    try:
        yield
    except torch.OutOfMemoryError as error:
        tokens, batch_size = costs.tokens(run.config.data.device_tokens), run.config.decode.batch_size
        checkpointing = ", or with model.gradient_checkpointing=true" if work.startswith("Training") else ""
        raise UserError(
            f"{work} ran out of the device's memory. Repeat the command with data.device_tokens="
            f"{max(1, tokens // 2)}{checkpointing}. If it was decoding, add decode.batch_size="
            f"{max(1, batch_size // 2)}. To keep any training progress, add resume=true "
            f"run_dir={run.folder.path}."
        ) from error


def require_working(device: torch.device) -> None:
    """Raise a UserError unless torch can compute on the device."""
    try:
        torch.ones(1, device=device).add(1).item()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError) as error:
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        raise UserError(
            f"torch cannot compute on {device}: {str(error).strip().splitlines()[0]} This torch is built "
            f"{build}. CUDA 13 needs driver 580 or later, and does not support the V100. "
            "See pytorch.org for other builds."
        ) from error
