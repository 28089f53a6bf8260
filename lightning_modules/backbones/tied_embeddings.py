"""Computing the gradient of a tied embedding table without copying it.

The encoder's lookup, the decoder's lookup and the output layer share one table, which takes 1 GB in mBART. By
default, autograd allocates a tensor of that size for each of the three gradients, and more for their sums. On
a CPU, such allocations are slow. Here, only the output layer's gradient is dense. The lookups get sparse
gradients, which are added to it in place.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

# The dense gradient that autograd is holding for each table in a backward pass, by the table's id. If other
# code also uses the table, autograd may replace that gradient with a sum. The weak reference then expires.
_held_gradients = WeakValueDictionary[int, Tensor]()
_tables_with_hooks = WeakTensorKeyDictionary()


class _AddInPlace(torch.autograd.Function):
    """Returns the table unchanged. Its backward adds in place to any gradient in `_held_gradients`."""

    @staticmethod
    def forward(context: Any, table: Tensor) -> Tensor:
        context.table_id = id(table)
        return table.view_as(table)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor | None:
        if (held := _held_gradients.get(context.table_id)) is not None:
            held.add_(gradient)
            return None
        if not gradient.is_sparse:
            _held_gradients[context.table_id] = gradient
        return gradient


def _make_dense(table: Tensor) -> None:
    """Densify a gradient that stayed sparse because the loss never reached the output layer."""
    if table.grad is not None and table.grad.is_sparse:
        table.grad = table.grad.to_dense()


def _add_hooks(table: Tensor) -> None:
    table_id = id(table)

    def forget_held_gradient(_: Tensor) -> None:
        _held_gradients.pop(table_id, None)

    table.register_hook(forget_held_gradient)  # autograd calls this when the gradient is complete
    table.register_post_accumulate_grad_hook(_make_dense)  # DDP and the optimiser need a dense gradient
    _tables_with_hooks[table] = True


@contextmanager
def sharing_one_gradient(table: Tensor, modules: Iterable[nn.Module]) -> Iterator[None]:
    """Inside the block, make the modules whose weight is `table` accumulate into one gradient tensor."""
    if not (table.is_leaf and table.requires_grad and torch.is_grad_enabled()):
        yield
        return
    if table not in _tables_with_hooks:
        _add_hooks(table)
    tied = [module for module in modules if getattr(module, "weight", None) is table]
    lookups = [module for module in tied if isinstance(module, nn.Embedding)]
    try:
        for module in tied:
            vars(module)["weight"] = _AddInPlace.apply(table)  # shadows the `weight` parameter
        for lookup in lookups:
            lookup.sparse = True
        yield
    finally:
        for module in tied:
            del vars(module)["weight"]
        for lookup in lookups:
            lookup.sparse = False
