import itertools
from dataclasses import replace

import pytest
import torch

from retrieval.interpolation import Interpolation, InterpolationOptions
from retrieval.meta_k import MetaK, MetaKNetwork, MetaKOptions, distinct_counts
from retrieval.mixing import interpolate
from retrieval.neighbours import Neighbours
from retrieval.tuning import ValidationTokens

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
    mixed = Interpolation(InterpolationOptions(8, weight, temperature)).mix(logits.clone(), neighbours)
    torch.testing.assert_close(mixed.softmax(dim=1), expected.float(), atol=1e-4, rtol=1e-4)
    assert torch.equal(mixed[0], logits[0])
    assert torch.equal(mixed, logits) == (weight == 0)


def test_a_mixer_can_learn_its_weight_through_the_mixture():
    logits, neighbours = random_case()
    model, weight = logits.double().softmax(dim=1), torch.tensor(0.3, requires_grad=True)
    expected = weight * dense_knn(neighbours, 8, 10.0, model) + (1 - weight) * model
    ours, theirs = (
        torch.autograd.grad(mixture.gather(1, neighbours.tokens[:, 1:2]).sum(), weight)
        for mixture in (interpolate(logits, neighbours, weight, 10.0).log_softmax(dim=1), expected.log())
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)


@torch.no_grad()
def test_meta_k_equals_its_dense_formula_and_survives_json():
    logits, neighbours = random_case()
    network, model = MetaKNetwork(8, temperature=10.0), logits.double().softmax(dim=1)
    network.mean, network.spread = torch.tensor([430.0] * 8 + [3.0] * 8), torch.tensor([20.0] * 8 + [2.0] * 8)
    counts = [[len(set(row[: i + 1])) for i in range(8)] for row in neighbours.tokens.tolist()]
    assert distinct_counts(neighbours)[2:].tolist() == counts[2:]
    features = torch.cat([neighbours.distances, torch.tensor(counts)], dim=1)
    first, _, second = network.network
    pi = second(first((features - network.mean) / network.spread).tanh()).softmax(dim=1)
    parts = [model, *(dense_knn(neighbours, k, 10.0, model) for k in (1, 2, 4, 8))]
    expected = sum(pi[:, number, None] * part for number, part in enumerate(parts))
    (mixer := MetaK(MetaKOptions())).load({"meta_k": network.to_json()})
    mixed = mixer.mix(logits.clone(), neighbours).softmax(dim=1)
    torch.testing.assert_close(mixed[2:], expected[2:].float())
    torch.testing.assert_close(mixed[0], model[0].float())
    assert mixed[1].isfinite().all()


def validation_of(logits, neighbours, gold):
    scores = logits.log_softmax(dim=1).gather(1, gold[:, None])[:, 0]
    return ValidationTokens(neighbours, gold, scores, lambda rows: logits[rows].clone())


def tuned(validation, **fixed):
    return Interpolation(InterpolationOptions(**fixed)).tune(validation)


def test_the_tuning_surface_is_the_decoders_own_perplexity_and_its_best_is_chosen():
    logits, neighbours = random_case(rows=200)
    gold = torch.where(torch.rand(200) < 0.5, neighbours.tokens[:, 1], logits.argmax(dim=1))
    tuning = tuned(validation_of(logits, neighbours, gold))
    grid, by_decoder = tuning["surface"], {}
    for point in itertools.product(grid["k"], grid["weight"], grid["temperature"]):
        mixed = interpolate(logits.clone(), neighbours.nearest(point[0]), *point[1:])
        by_decoder[point] = float(torch.nn.functional.cross_entropy(mixed, gold).exp())
    shape = (len(grid["k"]), len(grid["weight"]), -1)
    expected = torch.tensor(list(by_decoder.values())).view(shape).transpose(1, 2)
    torch.testing.assert_close(torch.tensor(grid["perplexity"]), expected, atol=0, rtol=1e-4)
    assert (
        tuple(tuning["chosen"].values()) == min(by_decoder, key=by_decoder.get) and tuning["chosen"]["k"] > 1
    )


def test_useless_neighbours_get_weight_zero_and_fixed_values_stay():
    logits, neighbours = random_case(rows=200)
    validation = validation_of(logits, neighbours, logits.argmax(dim=1))
    assert tuned(validation)["chosen"]["weight"] == 0
    chosen = tuned(validation, k=3, weight=0.7)["chosen"]
    assert (chosen["k"], chosen["weight"]) == (3, 0.7)


@pytest.mark.parametrize(("temperature", "k"), [(1000, 128), (0.13, 64)])
def test_a_large_k_is_chosen_only_where_it_pays(temperature, k):
    # Every second near neighbour is right, and all the far ones are. At a low temperature they barely count.
    places = torch.arange(128).expand(10, 128)
    neighbours = Neighbours((places >= 64).float(), (places < 64) * (places % 2 == 0).long(), places)
    tuning = tuned(
        validation_of(torch.zeros(10, 5), neighbours, torch.zeros(10).long()), temperature=temperature
    )
    by_k = torch.tensor(tuning["surface"]["perplexity"]).amin(dim=(1, 2))
    assert by_k[-1] < by_k[:-1].min() and (tuning["chosen"]["k"] == 128) == (k == 128)


def where_only_near_neighbours_are_right(farther):
    logits, neighbours = random_case(rows=3000)
    near = torch.rand(3000) < 0.5
    neighbours = replace(neighbours, distances=neighbours.distances + farther * ~near[:, None])
    gold = torch.where(near, neighbours.tokens[:, 0], logits.argmax(dim=1))
    return (
        validation_of(logits[rows], neighbours[rows], gold[rows]) for rows in (slice(2000), slice(2000, None))
    )


def test_a_falling_weight_follows_its_equation_unless_the_weight_is_set():
    logits, neighbours = random_case()
    neighbours.distances[2:5, 0] = torch.tensor([0.0, -1e-3, 250.0])  # a coarse index may go below 0
    tuning = {"chosen": {"k": 8, "temperature": 10.0, "weight": 0.2, "falloff": 2.0, "distance": 500.0}}
    odds = 0.2 / 0.8 * (500 / neighbours.distances[:, :1].double()) ** 2
    model = logits.double().softmax(dim=1)
    for fixed, weight in ((None, (1 - 1 / (1 + odds)).clamp(max=0.95)), (0.4, torch.full_like(odds, 0.4))):
        (mixer := Interpolation(InterpolationOptions(weight=fixed, by_distance=True))).load(tuning)
        expected = weight * dense_knn(neighbours, 8, 10.0, model) + (1 - weight) * model
        torch.testing.assert_close(mixer.mix(logits.clone(), neighbours).softmax(dim=1), expected.float())
        torch.testing.assert_close(mixer.shares(neighbours).sum(dim=1)[1:], weight[1:, 0].float())


def test_the_weight_is_tuned_to_fall_where_far_neighbours_are_wrong():
    seen, unseen = where_only_near_neighbours_are_right(2000)
    constant, falling = (Interpolation(InterpolationOptions(k=8, by_distance=own)) for own in (False, True))
    for mixer in (constant, falling):
        mixer.load(tuning := mixer.tune(seen))
    assert unseen.perplexity(falling.mix) < 0.7 * unseen.perplexity(constant.mix)
    best = float(torch.tensor(tuning["surface"]["perplexity"]).min())
    assert seen.perplexity(falling.mix) == pytest.approx(best, rel=1e-4)


def test_meta_k_learns_to_trust_only_near_neighbours():
    seen, unseen = where_only_near_neighbours_are_right(200)
    fixed, adaptive = Interpolation(InterpolationOptions()), MetaK(MetaKOptions(8))
    for mixer in (fixed, adaptive):
        mixer.load(mixer.tune(seen))
    assert unseen.perplexity(adaptive.mix) < 0.7 * unseen.perplexity(
        lambda own, near: fixed.mix(own, near.nearest(fixed.k))
    )
