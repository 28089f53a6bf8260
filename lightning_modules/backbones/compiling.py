"""Layer-by-layer `torch.compile`. Identical layers share compiled code, and the weights keep their names."""

from typing import Any

import torch
from lightning.pytorch import Callback
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def compile_layers(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, GradientCheckpointingLayer):  # the base class of every transformers layer
            layer.compile(dynamic=True)  # almost every pass has a new shape


class EagerValidation(Callback):
    """Disables compilation in validation and test, where the growing key-value cache forces recompiles."""

    def on_validation_start(self, *_: Any, **__: Any) -> None:
        torch.compiler.set_stance("force_eager")

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        torch.compiler.set_stance("default")

    on_test_start, on_test_end = on_validation_start, on_validation_end
