"""Embedding lookups whose backward pass does not fill a table of the vocabulary's size."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

_made_dense = WeakTensorKeyDictionary()


@contextmanager
def sparse_lookups(stack: nn.Module, table: Tensor) -> Iterator[None]:
    """The rows' gradients are added to the output layer's, which shares `table`. For mBART that spares 2 GB.

    The table's own gradient stays dense, as DDP and the optimiser expect.
    """
    lookups = [own for own in stack.children() if isinstance(own, nn.Embedding) and own.weight is table]
    if table.requires_grad and table not in _made_dense:
        _made_dense[table] = table.register_hook(Tensor.to_dense)
    try:
        for lookup in lookups:
            lookup.sparse = table.requires_grad
        yield
    finally:
        for lookup in lookups:
            lookup.sparse = False
