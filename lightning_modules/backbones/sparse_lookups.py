"""Embedding lookups whose backward pass does not fill a table of the vocabulary's size."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

_made_dense = WeakTensorKeyDictionary()


def _make_dense(table: Tensor) -> None:
    """For a loss that never reaches the output layer."""
    if table.grad is not None and table.grad.is_sparse:
        table.grad = table.grad.to_dense()


@contextmanager
def sparse_lookups(stack: nn.Module, table: Tensor) -> Iterator[None]:
    """The rows' gradients are added to the output layer's, which shares `table`. For mBART that spares 2 GB.

    The table's own gradient stays dense, as DDP and the optimiser expect.
    """
    lookups = [own for own in stack.children() if isinstance(own, nn.Embedding) and own.weight is table]
    if table.requires_grad and table not in _made_dense:
        _made_dense[table] = table.register_post_accumulate_grad_hook(_make_dense)
    try:
        for lookup in lookups:
            lookup.sparse = table.requires_grad
        yield
    finally:
        for lookup in lookups:
            lookup.sparse = False
