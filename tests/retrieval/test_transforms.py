import numpy as np
import pytest
import torch

from retort_core.errors import UserError
from retrieval import transforms
from retrieval.datastore import TRANSFORM_FILE, Datastore, ShardWriter
from tests.retrieval.stores import PROVENANCE, clustered


def test_standardising_gives_each_dimension_mean_0_and_variance_1_and_spares_a_constant_one():
    states = clustered(500, 6) * torch.tensor([1, 50, 0.1, 3, 1, 0]) + 7
    keys = transforms.standardising(states)(states)
    torch.testing.assert_close(keys.mean(dim=0), torch.zeros(6), atol=1e-4, rtol=0)
    torch.testing.assert_close(
        keys.var(dim=0, correction=0), torch.tensor([1.0] * 5 + [0]), atol=1e-3, rtol=0
    )


def test_the_gradient_is_autograds():
    torch.manual_seed(0)
    weight, queries, candidates = (
        torch.randn(3, 5).requires_grad_(),
        torch.randn(7, 5) / 3,
        torch.randn(20, 5) / 3,
    )
    agree, apart = torch.rand(2, 7, 20) < 0.3
    agree[0] = False
    scores = -((queries[:, None] - candidates) @ weight.T).square().sum(dim=2)
    found = (scores.masked_fill(apart, -torch.inf).softmax(dim=1) * agree).sum(dim=1)
    (-(found + transforms._LEAST_PROBABILITY).log().mean()).backward()
    torch.testing.assert_close(
        transforms._gradient(weight.detach(), queries, candidates, agree, apart), weight.grad
    )


def test_a_learned_transform_finds_the_dimensions_that_tell_the_token(monkeypatch):
    monkeypatch.setattr(transforms, "_QUERIES", 32)
    monkeypatch.setattr(transforms, "_LEARNING_RATE", 0.03)
    torch.manual_seed(0)
    tokens, states = torch.randint(4, (2300,)), 3 * torch.randn(2300, 24)
    states[:, :4] = torch.eye(4)[tokens] + 0.2 * torch.randn(2300, 4)

    def accuracy(keys):
        return (tokens[torch.cdist(keys[2000:], keys[:2000]).argmin(dim=1)] == tokens[2000:]).float().mean()

    transform = transforms.learned(
        states[:2000], tokens[:2000], lambda one, other: one[:, None] == other, 8, 0
    )
    assert (
        transform(states).shape == (2300, 8) and accuracy(states) < 0.5 and accuracy(transform(states)) > 0.9
    )


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_few_states_that_are_all_related_give_finite_keys(count):
    states = clustered(count, 8)
    transform = transforms.learned(
        states, torch.zeros(count), lambda one, other: one[:, None] + other >= 0, 4, 0
    )
    assert transform(clustered(3, 8, seed=1)).isfinite().all()


def test_a_store_keeps_its_transform_for_later_keys_and_notices_damage_to_it(tmp_path):
    states, folder = clustered(30, 4), tmp_path / "keys"
    transform = transforms.standardising(states[:20])
    for part, append in ((states[:20], False), (states[20:], True)):
        shard = ShardWriter(tmp_path / "shard", "float32")
        shard.add(0, transform(part), torch.arange(len(part)), np.zeros((len(part), 4)))
        Datastore.merge(folder, [shard], PROVENANCE, "", transform, append=append)
    whole = Datastore(folder)
    torch.testing.assert_close(whole.key_tensor, transform(states))
    torch.testing.assert_close(whole.transformed(states), transform(states))
    (folder / TRANSFORM_FILE).write_bytes((folder / TRANSFORM_FILE).read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(UserError, match=r"transform\.safetensors is damaged"):
        Datastore(folder).transformed(states)
