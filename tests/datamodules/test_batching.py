import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.batching import PassCosts, StepSampler, hidden_labels, share_out, sorted_batches


@st.composite
def lengths(draw):
    shape = (draw(st.integers(1, 300)), draw(st.sampled_from([2, 4])))
    return np.random.default_rng(draw(st.integers(0, 1000))).integers(1, draw(st.integers(2, 200)), shape)


def within(budget, rows, table):
    return len(rows) == 1 or len(rows) * table[rows].max() <= budget


@given(lengths(), st.integers(1, 2000), st.integers(0, 5))
def test_an_epoch_holds_each_example_once_within_the_token_budget(table, tokens, epoch):
    sampler = StepSampler(table[:, 0], None, tokens, seed=0)
    steps = sampler.epoch(epoch)
    assert len(steps) == len(sampler)
    assert sorted(np.concatenate(steps)) == list(range(len(table)))
    assert all(within(tokens, step, table[:, 0]) for step in steps)


@given(lengths(), st.integers(1, 50))
def test_every_step_but_one_has_the_batch_size(table, size):
    sizes = sorted(map(len, StepSampler(table[:, 0], size, None, seed=0).epoch(0)))
    assert sum(sizes) == len(table) and set(sizes[1:]) <= {size} and 0 < sizes[0] <= size


@given(lengths(), st.integers(1, 8), st.integers(1, 5000), st.sampled_from([0, 200, 10**6]))
def test_devices_share_a_step_without_overlap_within_their_memory(table, ranks, tokens, batch_cost):
    step = np.arange(len(table))
    shares = [share_out(step, table, rank, ranks, tokens, PassCosts(batch_cost)) for rank in range(ranks)]
    batches = [batch for share in shares for batch in share]
    assert sorted(np.concatenate(batches)) == list(step)
    assert all(within(tokens, batch, table) for batch in batches)
    assert np.ptp([sum(map(len, share)) for share in shares]) <= 1


@given(lengths(), st.integers(1, 2000), st.integers(1, 20))
def test_a_pass_holds_each_chosen_example_once(table, tokens, most_rows):
    rows = np.arange(0, len(table), 2)
    batches = sorted_batches(rows, table, tokens, most_rows)
    assert sorted(np.concatenate(batches)) == list(rows)
    assert all(within(tokens, batch, table) and len(batch) <= most_rows for batch in batches)


def test_steps_pad_little_favour_no_reply_length_and_change_with_epoch_and_seed():
    table = np.random.default_rng(0).lognormal([4, 2.5], 0.6, (20_000, 2)).astype(int) + 1
    sampler = StepSampler(table[:, 0], 32, None, seed=0)
    batches = [
        batch
        for step in sampler.epoch(0)
        for batch in share_out(step, table, 0, 1, 10**6, PassCosts(200 // table.shape[1]))
    ]
    assert sum(len(batch) * table[batch].max(axis=0).sum() for batch in batches) < 1.25 * table.sum()

    # Each step's tokens share one unit of weight, so this is the reply length that the loss aims at.
    aimed_at = 1 / np.mean([len(step) / table[step, 1].sum() for step in sampler.epoch(0)])
    assert aimed_at == pytest.approx(table[:, 1].mean(), rel=0.03)

    def members(steps):
        return {frozenset(step) for step in steps}

    assert members(sampler.epoch(0)) == members(sampler.epoch(0))
    for other in (sampler.epoch(1), StepSampler(table[:, 0], 32, None, seed=1).epoch(0)):
        assert len(members(sampler.epoch(0)) & members(other)) < 0.1 * len(sampler)


def test_each_label_is_hidden_at_the_rate_and_often_all_at_once():
    hidden = hidden_labels(200_000, 3, 0.1, seed=0, epoch=0)
    assert hidden.mean(axis=0) == pytest.approx([0.1] * 3, abs=0.003)
    assert hidden.all(axis=1).mean() == pytest.approx(0.05, abs=0.003)
    assert not hidden_labels(1000, 3, 0.0, 0, 0).any() and hidden_labels(1000, 3, 1.0, 0, 0).all()
