"""A pass of preference pairs fits the memory that the planner expects. The tensors are fake."""

import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from datamodules.batch import Batch, Direction, SharedPrefixInput
from datamodules.batching import cut_points
from datamodules.settings import Views
from lightning_modules.backbones.causal import Causal
from lightning_modules.training import memory
from tests.lightning_modules.simulated_passes import GPU, SimulatedTraining, as_on_a_gpu, filled, mbart, qwen


def full_pass(method, source, reply):
    """Return the largest batch of pairs that the planner allows, with the most padding that it can have."""
    costs = memory.training_costs(GPU, method.backbone, method, method._total_memory_factor, chunked=True)
    is_causal = isinstance(method.backbone, Causal)
    lengths = [source + 2 * reply, 2 * reply] if is_causal else [source, reply + 1]
    rows = cut_points(costs.weighed(np.tile(lengths, (100_000, 1))), costs.most_tokens)[0]
    side = Direction(filled(rows, source), None, filled(rows, 1).ids, filled(rows, reply), 1.0)
    side.packed = SharedPrefixInput(filled(rows, source + reply).ids, torch.arange(rows * reply))
    return Batch(np.arange(rows), "en", side, rejected=side, pair_width=source + 2 * reply - 1)


def peak_of_pairs(training, source, reply, longest_joined_pair):
    method = training.method
    method.views, method.backbone.layout = Views(rejected=True), SimpleNamespace(limits=None)
    method.backbone._longest_joined_pair = longest_joined_pair  # the probe needs real values
    batch, training.peak.most = full_pass(method, source, reply), 0
    with as_on_a_gpu():
        loss = sum(method.pair_log_probabilities(batch)).sum()
    loss.backward()
    return training.peak.most


def test_joined_pairs_take_no_more_memory_than_examples_with_one_reply_of_twice_the_length():
    with SimulatedTraining(partial(qwen, 1), 6) as training:
        plain = training.peak_bytes(training.most_rows(256, 32), 256, 32)
        # The plain pass also smooths its labels, which takes a little more.
        assert 0.9 * plain < peak_of_pairs(training, 256, 16, math.inf) <= plain


@pytest.mark.release
@pytest.mark.parametrize(("model", "longest_joined_pair"), [(qwen, math.inf), (qwen, 0), (mbart, 0)])
def test_a_pass_of_pairs_fits_a_gpu_of_24_gb(model, longest_joined_pair):
    with SimulatedTraining(model, 24) as training:
        for source, reply in [(256, 16), (100, 64)]:
            peak = peak_of_pairs(training, source, reply, longest_joined_pair)
            assert 4 * training.weight_bytes < peak <= 20 * 2**30
