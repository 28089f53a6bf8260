"""Helpers for torch devices, written to avoid synchronising the host with the device."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch import Tensor

_USUAL_ROWS = 256  # the number of input rows for which oneDNN optimises a weight's layout


def total_memory(device: torch.device) -> int | None:
    """Return a GPU's memory in bytes, or None for any other device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. The copy is non-blocking only if its destination is a GPU.

    A GPU runs later work only after the copy. That does not hold for the CPU or for Apple's MPS, which could
    read an incomplete tensor, so copies to them block.
    """
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


def at_true(values: Tensor, mask: Tensor, count: int) -> Tensor:
    """Return `values[mask]` without a device sync. `mask` is (rows, length), with `count` true values."""
    return values.flatten(0, 1).index_select(0, _true_indices(mask, count))


def put_at_true(values: Tensor, mask: Tensor, new: Tensor) -> Tensor:
    """Return a copy of `values` in which `values[mask]` is `new`."""
    return values.flatten(0, 1).index_copy(0, _true_indices(mask, len(new)), new).view(values.shape)


def _true_indices(mask: Tensor, count: int) -> Tensor:
    return mask.flatten().to(torch.uint8).argsort(stable=True, descending=True)[:count]


def avoid_cudnn_attention() -> None:
    """Turn off cuDNN attention, which torch prefers on Hopper and later GPUs.

    cuDNN makes a new plan for each tensor shape, and the shapes of dialogue batches vary.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


@contextmanager
def in_float32(device: torch.device) -> Iterator[None]:
    """Turn off autocast, for work that needs full precision."""
    with torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext():
        yield


@cache
def onednn_rows() -> float:
    """Return the largest number of input rows for which oneDNN's float32 matrix product beats MKL's.

    oneDNN (`mkldnn` in torch) and MKL are CPU libraries. torch uses MKL by default. On AMD CPUs, MKL does not
    use AVX-512, and is slow for inputs with few rows. A result of 0 means that oneDNN is never used.
    """
    cpu = torch.cpu.get_capabilities()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if not has_both or "AMD" not in cpu.get("cpu_name", ""):
        return 0
    return math.inf if cpu.get("avx512_f") else 128


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear layer with the oneDNN operator that torch's compiler uses."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def onednn_packed(weight: Tensor) -> Tensor:
    """Return a copy of the weight in oneDNN's layout, which oneDNN would otherwise make for every product."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)


def packed(weight: Tensor) -> Tensor:
    """Prepare a weight for repeated use in `linear`."""
    is_faster = weight.is_cpu and torch.backends.mkldnn.enabled and onednn_rows() > 0
    return onednn_packed(weight) if is_faster else weight


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear` for float32 matrices, without gradients, in the faster library."""
    is_faster = inputs.is_cpu and torch.backends.mkldnn.enabled and 0 < len(inputs) <= onednn_rows()
    if is_faster or weight.is_mkldnn:
        return onednn_linear(inputs, weight, bias)
    return torch.nn.functional.linear(inputs, weight, bias)


@contextmanager
def casting_weights_once(device: torch.device) -> Iterator[None]:
    """Let autocast cast each weight once for the whole block, instead of in every forward pass.

    Autocast's weight cache is otherwise off: Lightning disables it, and so does `torch.inference_mode`.
    """
    if (dtype := autocast_dtype(device)) is None:
        yield
        return
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, dtype, cache_enabled=True):
        yield
    torch.clear_autocast_cache()
