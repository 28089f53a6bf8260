import itertools

import pytest
import torch

from retrieval.meta_k import MetaK, distinct_counts, train_meta_k
from retrieval.mixing import Interpolation, mix
from retrieval.search import Neighbours
from retrieval.settings import KnnSettings
from retrieval.tuning import Evidence, tune

VOCABULARY = 12


def random_case(rows=40, k=8):
    """Logits and neighbours with repeated tokens; row 0 finds no neighbour and row 1 only three."""
    torch.manual_seed(0)
    distances = (400 + 60 * torch.rand(rows, k)).sort(dim=1).values
    tokens, entries = torch.randint(VOCABULARY, (rows, k)), torch.ones(rows, k, dtype=torch.long)
    entries[0], entries[1, 3:] = -1, -1
    missing = entries < 0
    neighbours = Neighbours(
        distances.masked_fill(missing, torch.inf), tokens.masked_fill(missing, 0), entries
    )
    return 5 * torch.randn(rows, VOCABULARY), neighbours


def dense_knn(neighbours, k, temperature, fallback):
    p = torch.zeros(len(fallback), VOCABULARY, dtype=torch.float64)
    for row, column in itertools.product(range(len(p)), range(k)):
        if neighbours.entries[row, column] >= 0:
            gap = neighbours.distances[row, column].double() - neighbours.distances[row, 0]
            p[row, neighbours.tokens[row, column]] += torch.exp(-gap / temperature)
    return torch.where(p.sum(1, keepdim=True) > 0, p / p.sum(1, keepdim=True), fallback)


@pytest.mark.parametrize("temperature", [0.01, 10.0, 1000.0])
@pytest.mark.parametrize("weight", [0.0, 0.2, 0.999, 1.0])
def test_the_mixture_equals_the_dense_formula(weight, temperature):
    logits, neighbours = random_case()
    model = logits.double().softmax(dim=1)
    expected = weight * dense_knn(neighbours, 8, temperature, model) + (1 - weight) * model
    mixed = mix(logits.clone(), neighbours, Interpolation(8, weight, temperature))
    torch.testing.assert_close(mixed.softmax(dim=1), expected.float(), atol=1e-4, rtol=1e-4)
    assert torch.equal(mixed[0], logits[0])
    assert torch.equal(mixed, logits) == (weight == 0)


@torch.no_grad()
def test_meta_k_equals_its_dense_formula_and_survives_json():
    logits, neighbours = random_case()
    network, model = MetaK(8, temperature=10.0), logits.double().softmax(dim=1)
    network.mean, network.spread = torch.tensor([430.0] * 8 + [3.0] * 8), torch.tensor([20.0] * 8 + [2.0] * 8)
    counts = [[len(set(row[: i + 1])) for i in range(8)] for row in neighbours.tokens.tolist()]
    assert distinct_counts(neighbours)[2:].tolist() == counts[2:]
    features = torch.cat([neighbours.distances, torch.tensor(counts)], dim=1)
    first, _, second = network.network
    pi = second(first((features - network.mean) / network.spread).tanh()).softmax(dim=1)
    parts = [model, *(dense_knn(neighbours, k, 10.0, model) for k in (1, 2, 4, 8))]
    expected = sum(pi[:, number, None] * part for number, part in enumerate(parts))
    mixed = mix(logits.clone(), neighbours, MetaK.from_json(network.to_json())).softmax(dim=1)
    torch.testing.assert_close(mixed[2:], expected[2:].float())
    torch.testing.assert_close(mixed[0], model[0].float())
    assert mixed[1].isfinite().all()


def evidence_of(logits, neighbours, gold):
    return Evidence(neighbours, gold, logits.log_softmax(dim=1).gather(1, gold[:, None])[:, 0])


def test_the_tuning_surface_is_the_decoders_own_perplexity_and_its_best_is_chosen():
    logits, neighbours = random_case(rows=200)
    gold = torch.where(torch.rand(200) < 0.5, neighbours.tokens[:, 1], logits.argmax(dim=1))
    chosen, details = tune(evidence_of(logits, neighbours, gold), KnnSettings())
    grid, by_decoder = details["surface"], {}
    for point in itertools.product(grid["k"], grid["weight"], grid["temperature"]):
        mixed = mix(logits.clone(), neighbours.nearest(point[0]), Interpolation(*point))
        by_decoder[Interpolation(*point)] = float(torch.nn.functional.cross_entropy(mixed, gold).exp())
    shape = (len(grid["k"]), len(grid["weight"]), -1)
    expected = torch.tensor(list(by_decoder.values())).view(shape).transpose(1, 2)
    torch.testing.assert_close(torch.tensor(grid["perplexity"]), expected, atol=0, rtol=1e-4)
    assert chosen == min(by_decoder, key=by_decoder.get) and chosen.k > 1


def test_useless_neighbours_get_weight_zero_and_fixed_values_stay():
    logits, neighbours = random_case(rows=200)
    evidence = evidence_of(logits, neighbours, logits.argmax(dim=1))
    assert tune(evidence, KnnSettings())[0].weight == 0
    chosen, _ = tune(evidence, KnnSettings(k=3, weight=0.7))
    assert (chosen.k, chosen.weight) == (3, 0.7)


def test_meta_k_learns_to_trust_only_near_neighbours():
    logits, neighbours = random_case(rows=3000)
    near = torch.rand(3000) < 0.5
    neighbours = neighbours._replace(distances=neighbours.distances + 200 * ~near[:, None])
    evidence = evidence_of(
        logits, neighbours, torch.where(near, neighbours.tokens[:, 0], logits.argmax(dim=1))
    )
    seen, unseen = evidence.take(torch.arange(2000)), evidence.take(torch.arange(2000, 3000))
    fixed, _ = tune(seen, KnnSettings())
    assert unseen.perplexity(train_meta_k(seen, 8, fixed.temperature)) < 0.7 * unseen.perplexity(fixed)
