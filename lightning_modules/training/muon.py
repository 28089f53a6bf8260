"""Muon for the matrices of hidden layers, and AdamW for all other weights, in one optimiser.

Muon updates a matrix with its orthogonalised momentum, which it computes by the Newton-Schulz iteration. See
https://kellerjordan.github.io/posts/muon/.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

# The layers whose 2D weights multiply hidden states. `Conv1D` is GPT-2's linear layer.
_MATRIX_LAYERS = (nn.Linear, Conv1D, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)


def hidden_matrices(model: nn.Module, vocabulary_size: int | None) -> set[nn.Parameter]:
    """Return the weights for Muon to train: all weight matrices except embeddings and output layers.

    An output layer is recognised by its `vocabulary_size` rows. Pass None if the model has no such layer.
    """
    return {
        weight
        for layer in model.modules()
        if isinstance(layer, _MATRIX_LAYERS)
        for weight in layer.parameters(recurse=False)
        if weight.ndim == 2 and len(weight) != vocabulary_size
    }


class _Float32OnCpu(TorchFunctionMode):
    """Replaces casts to bfloat16 on a CPU by copies in float32.

    `torch.optim.Muon` always orthogonalises in bfloat16, and has no option for another type. On a CPU without
    bfloat16 instructions, that takes longer than the forward and backward passes together.
    """

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.bfloat16 and args[0].is_cpu:
            return args[0].to(torch.float32, copy=True)  # a copy, because Muon changes the result in place
        return function(*args, **kwargs or {})


class MuonWithAdamW(Optimizer):
    """Presents torch's Muon and AdamW as one optimiser, which Lightning's automatic optimisation requires.

    This optimiser holds the parameter groups and the state of both, with AdamW's groups first. So schedulers,
    gradient scaling and checkpoints treat it as they treat any other optimiser.
    """

    def __init__(self, muon: Optimizer, adamw: Optimizer) -> None:
        super().__init__([*adamw.param_groups, *muon.param_groups], defaults={})
        self.muon, self.adamw = muon, adamw

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # `load_state_dict` replaces the groups and the state, so give them to both optimisers at every step.
        adamw_groups = len(self.adamw.param_groups)
        self.adamw.param_groups = self.param_groups[:adamw_groups]
        self.muon.param_groups = self.param_groups[adamw_groups:]
        self.adamw.state = self.muon.state = self.state
        self.adamw.step()
        with _Float32OnCpu():
            self.muon.step()
        return loss
