"""Copies from a GPU to the host must be complete before they are read."""

import pytest
import torch

from retrieval.transforms import learned, standardising
from tests.pretend_device import DEVICE, pretend_device


def fit_learned(states):
    tokens = (states[:, 0] > 0).long()
    return learned(states, tokens, lambda queries, candidates: queries[:, None] == candidates, 4, seed=0)


@pytest.mark.parametrize("fit", [standardising, fit_learned])
def test_a_transform_fitted_on_a_gpu_is_copied_whole_to_the_host(fit):
    states = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    with pretend_device():
        found = fit(states.to(DEVICE)).to("cpu")
    torch.testing.assert_close(found, fit(states), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "copy",
    [
        lambda tensor: tensor.to("cpu", non_blocking=True),
        lambda tensor: torch.empty(3).copy_(tensor, non_blocking=True),
    ],
    ids=["to", "copy_"],
)
def test_the_pretend_device_refuses_a_non_blocking_copy_to_the_host(copy):
    with pretend_device(), pytest.raises(RuntimeError, match="non-blocking copy to the host"):
        copy(torch.ones(3).to(DEVICE, non_blocking=True))
