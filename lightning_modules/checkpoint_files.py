"""Checkpoints on disk. All of them load with `weights_only=True`."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from datamodules.tokens.tokenizer import TokenLayout
from lightning_modules.backbones.backbone import Backbone
from retort_core.errors import UserError
from retort_core.files import atomic_path


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    with atomic_path(path) as temporary, temporary.open("wb") as stream:
        try:
            torch.save(content, stream)
        except RuntimeError as error:
            # After a failed write, torch's attempt to close the archive hides the cause.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing.") from error
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged or cut short, and cannot be loaded.") from error


class AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(Path(path), checkpoint)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: Any = None
    ) -> dict[str, Any]:
        return read_checkpoint(Path(path))


def save_backbone(path: Path, backbone: Backbone, step: int) -> None:
    """The part of any method that generates, with the config that rebuilds it offline."""
    config = backbone.model.config.to_json_string(use_diff=False)
    write_checkpoint(path, {"config": config, "state_dict": backbone.model.state_dict(), "step": step})


def load_backbone(path: Path, layout: TokenLayout) -> Backbone:
    checkpoint = read_checkpoint(path)
    with torch.device("meta"):
        model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(**json.loads(checkpoint["config"])))
    # Weights are tied exactly where the saved ones were. A config always asks for a tied head, even mT5's.
    weights, shared = checkpoint["state_dict"], dict[int, nn.Parameter]()
    for name, _ in model.named_parameters(remove_duplicate=False):
        weights[name] = shared.setdefault(weights[name].data_ptr(), nn.Parameter(weights[name]))
    model.load_state_dict(weights, assign=True)
    return Backbone(model, layout).eval()
