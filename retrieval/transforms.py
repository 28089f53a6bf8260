"""Fitting a `Transform` under which the nearest keys more often share their next token."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from retort_core import devices
from retrieval.datastore import Transform

# The learned map is scaled for the paper's temperature, so that fixed settings suit it too.
_TEMPERATURE = 10.0
_QUERIES, _CANDIDATES, _MOST_STEPS, _PASSES = 1024, 16_384, 200, 1.33
_LEARNING_RATE = 1e-3
_LEAST_PROBABILITY = 1e-4  # or a token that no candidate has would have an infinite loss
_ROWS_PER_PASS = 16_384

# From the numbers of some queries and candidates to (queries, candidates): true where a pair is kept apart.
Related = Callable[[Tensor, Tensor], Tensor]


def _moments(states: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the covariance."""
    parts = states.split(_ROWS_PER_PASS)
    mean = torch.stack([part.float().sum(dim=0) for part in parts]).sum(dim=0) / len(states)
    covariance = mean.new_zeros(len(mean), len(mean))
    for part in parts:
        centred = part.float() - mean
        covariance.addmm_(centred.T, centred)
    return mean, covariance / len(states)


def _floored(variances: Tensor) -> Tensor:
    """A direction in which the states do not vary must not be blown up."""
    return variances.clamp(min=max(1e-6 * float(variances.mean()), 1e-12))


def standardising(states: Tensor) -> Transform:
    """Gives each dimension mean 0 and variance 1."""
    mean, covariance = _moments(states)
    return Transform(mean, _floored(covariance.diagonal()).rsqrt().diag())


def learned(states: Tensor, tokens: Tensor, related: Related, width: int, seed: int) -> Transform:
    """Neighbourhood components analysis (Goldberger et al. 2004), from the main components.

    It raises the probability that a state's neighbours give its own token.
    """
    with torch.inference_mode(False), devices.in_float32(states.device):
        mean, covariance = _moments(states)
        variances, directions = (part.flip(-1)[..., :width] for part in torch.linalg.eigh(covariance.cpu()))
        start = (directions * _floored(variances) ** -0.25).T.to(states.device)
        # Adam's steps have one size, so the weights are learnt for dimensions of one size.
        spread = _floored(covariance.diagonal()).sqrt()
        weight = start * spread * _unit_gap(Transform(mean, start), states, seed) ** -0.5
        weight = weight.clone().requires_grad_()
        steps = min(_MOST_STEPS, int(_PASSES * len(states) / _QUERIES) + 1)
        optimiser = torch.optim.Adam([weight], lr=_LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, steps)
        for queries, candidates in draws(len(states), steps, seed):
            apart = related(queries, candidates).to(states.device)
            sides = [(states[rows].float() - mean) / spread for rows in (queries, candidates)]
            agree = tokens[queries, None] == tokens[candidates]
            weight.grad = _gradient(weight.detach(), sides[0], sides[1], agree, apart)
            optimiser.step()
            schedule.step()
        return Transform(mean, weight.detach() / spread * _TEMPERATURE**0.5)


def draws(count: int, steps: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    random = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        queries, candidates = (torch.randperm(count, generator=random) for _ in range(2))
        yield queries[:_QUERIES], candidates[:_CANDIDATES]


def _unit_gap(transform: Transform, states: Tensor, seed: int) -> float:
    """The usual gap between the squared distances of a near and a farther neighbour."""
    queries, candidates = (transform(states[rows]) for rows in next(draws(len(states), 1, seed)))
    nearest = torch.cdist(queries, candidates).square().topk(min(17, len(candidates)), largest=False).values
    return float((nearest[:, -1] - nearest[:, min(1, len(candidates) - 1)]).median() / 2) or 1.0


def _gradient(weight: Tensor, queries: Tensor, candidates: Tensor, agree: Tensor, apart: Tensor) -> Tensor:
    """Return the gradient of the mean -log p_knn(true token) at temperature 1. Autograd is slower."""
    near, far = devices.linear(queries, weight), devices.linear(candidates, weight)
    scores = devices.linear(2 * near, far, -far.square().sum(dim=1)).masked_fill_(apart, -torch.inf)
    shares = scores.softmax(dim=1).nan_to_num_(0.0)
    right = torch.mul(shares, agree, out=scores)
    found = right.sum(dim=1, keepdim=True)
    # The loss's slope in each score. Each row sums to 0, so a query's own norm drops out.
    slopes = shares.mul_(found).sub_(right).div_((found + _LEAST_PROBABILITY) * len(queries))
    at_near = 2 * devices.linear(slopes, far.T)
    at_far = 2 * (devices.linear(near.T, slopes.T) - slopes.sum(dim=0) * far.T)
    return at_near.T @ queries + devices.linear(at_far, candidates.T)
