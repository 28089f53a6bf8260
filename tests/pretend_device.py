"""An accelerator for a machine that has none. Its tensors report another device, and compute on the CPU.

As on a GPU, a host tensor among them is an error. So is a non-blocking copy to the host, which could be read
before it is complete. The device counts each operator, and each time that the host would have to wait for it.
"""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten

_COPIES = (aten._to_copy, aten.copy_)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_TAKE_HOST_LENGTHS = (aten._pack_padded_sequence,)
# The host must see their result, or at least its size.
_WAITS = (
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.equal,
    aten._unique2,
    aten.bincount,
)


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=DEVICE, **layout)
        self.held = held
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Pretence().__torch_dispatch__(func, types, args, kwargs)

    # These two make `Module.to` keep tied weights tied.
    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["held"])

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __format__(self, spec):
        return format(self.item(), spec)


class Pretence(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits, self.operators = Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, operator = kwargs or {}, func.overloadpacket
        tensors = [own for own in tree_leaves((args, kwargs)) if isinstance(own, torch.Tensor)]
        on_device = [isinstance(own, OnDevice) for own in tensors]
        self.operators[operator.__name__] += not func.is_view
        asked = kwargs.get("device")
        ends_on_device = any(on_device) if asked is None else asked == DEVICE
        if not ends_on_device and not any(on_device):
            return func(*args, **kwargs)
        # Where a device's tensors are in inference mode, whole functions arrive here.
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **kwargs)
        if operator in _COPIES:
            ends_on_device = on_device[0] if operator is aten.copy_ else ends_on_device
            is_awaited = not (kwargs.get("non_blocking") or (len(args) > 2 and args[2]))
            if not is_awaited and not ends_on_device:
                raise RuntimeError(f"{func} makes a non-blocking copy to the host.")
            waits = is_awaited and ends_on_device != on_device[-1]
        elif operator in _INDEXING and on_device[0]:
            indices = [own for own in args[1] if own is not None]
            waits = any(own.dtype == torch.bool or not isinstance(own, OnDevice) for own in indices)
        else:
            waits = operator in _WAITS
            strays = [own for own, is_on in zip(tensors, on_device, strict=True) if not is_on and own.ndim]
            if strays and any(on_device) and operator not in _TAKE_HOST_LENGTHS:
                raise RuntimeError(f"{func} got a host tensor of shape {list(strays[0].shape)}.")
        self.waits[operator.__name__] += waits
        held_args, held_kwargs = tree_map_only(OnDevice, lambda own: own.held, (args, kwargs))
        result = func(*held_args, **held_kwargs | ({} if asked is None else {"device": torch.device("cpu")}))
        if not ends_on_device:
            return result
        if operator in _TAKE_HOST_LENGTHS:
            return OnDevice(result[0]), result[1]
        with torch.inference_mode(
            args[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
        ):
            return return_and_correct_aliasing(
                func, args, kwargs, tree_map_only(torch.Tensor, OnDevice, result)
            )


class _Constructors(TorchFunctionMode):
    """These build a tensor from Python's values below the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and torch.device(kwargs.get("device") or "cpu") == DEVICE:
            return func(*args, **kwargs | {"device": None}).to(DEVICE)
        if (
            func is torch.Tensor.__setitem__
            and isinstance(args[0], OnDevice)
            and not torch.is_tensor(args[2])
        ):
            return func(*args[:2], args[0].new_full((), args[2]))
        return func(*args, **kwargs)


@contextmanager
def pretend_device():
    fused = patch("torch.optim.optimizer._get_fused_kernels_supported_devices", lambda: [DEVICE.type])
    with fused, _Constructors(), Pretence() as pretence:
        yield pretence


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def pretend_strategy():
    return SingleDeviceStrategy(DEVICE, _Accelerator())
