"""Fitting a `Transform` of the kNN keys, so that near neighbours more often have the same next token."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from retort_core import devices
from retrieval.datastore import Transform

# The learned map is scaled to suit kNN-Chat's softmax temperature, so that the paper's untuned settings also
# work with the map.
_TEMPERATURE = 10.0
_QUERIES, _CANDIDATES = 1024, 16_384  # the numbers of queries and of candidate neighbours in one step
_MAX_STEPS, _EPOCHS = 200, 1.33
_LEARNING_RATE = 1e-3
_LEAST_PROBABILITY = 1e-4  # keeps the loss finite for a token that no candidate has
_ROWS_PER_BLOCK = 16_384

# Maps the indices of queries and candidates to a mask (queries, candidates) of the pairs to ignore.
Related = Callable[[Tensor, Tensor], Tensor]


def _moments(states: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the covariance of the states."""
    parts = states.split(_ROWS_PER_BLOCK)
    mean = torch.stack([part.float().sum(dim=0) for part in parts]).sum(dim=0) / len(states)
    covariance = mean.new_zeros(len(mean), len(mean))
    for part in parts:
        centred = part.float() - mean
        covariance.addmm_(centred.T, centred)
    return mean, covariance / len(states)


def _floored(variances: Tensor) -> Tensor:
    """Clamp tiny variances, so that a nearly constant direction is not amplified."""
    return variances.clamp(min=max(1e-6 * float(variances.mean()), 1e-12))


def standardising(states: Tensor) -> Transform:
    """Return the transform that gives each dimension mean 0 and variance 1."""
    mean, covariance = _moments(states)
    return Transform(mean, _floored(covariance.diagonal()).rsqrt().diag())


def learned(states: Tensor, tokens: Tensor, related: Related, width: int, seed: int) -> Transform:
    """Fit neighbourhood components analysis (Goldberger et al., 2004).

    Fitting starts from the principal components. It maximises the probability that a state's neighbours
    assign to its true next token. Pairs that `related` masks never count as neighbours. `width` is the
    maximum width of a key.
    """
    with torch.inference_mode(False), devices.in_float32(states.device):
        mean, covariance = _moments(states)
        variances, directions = (part.flip(-1)[..., :width] for part in torch.linalg.eigh(covariance.cpu()))
        start = (directions * _floored(variances) ** -0.25).T.to(states.device)
        # Learn on standardised states, because Adam takes steps of the same size in every dimension.
        std = _floored(covariance.diagonal()).sqrt()
        weight = start * std * _distance_scale(Transform(mean, start), states, seed) ** -0.5
        weight = weight.clone().requires_grad_()
        steps = min(_MAX_STEPS, int(_EPOCHS * len(states) / _QUERIES) + 1)
        optimiser = torch.optim.Adam([weight], lr=_LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, steps)
        for queries, candidates in draws(len(states), steps, seed):
            excluded = related(queries, candidates).to(states.device)
            sides = [(states[rows].float() - mean) / std for rows in (queries, candidates)]
            same_token = tokens[queries, None] == tokens[candidates]
            weight.grad = _gradient(weight.detach(), sides[0], sides[1], same_token, excluded)
            optimiser.step()
            schedule.step()
        return Transform(mean, weight.detach() / std * _TEMPERATURE**0.5)


def draws(count: int, steps: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the indices of each step's queries and candidates, drawn from `count` states."""
    random = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        queries, candidates = (torch.randperm(count, generator=random) for _ in range(2))
        yield queries[:_QUERIES], candidates[:_CANDIDATES]


def _distance_scale(transform: Transform, states: Tensor, seed: int) -> float:
    """Return half the median gap in squared distance between a query's 2nd and 17th nearest candidates."""
    queries, candidates = (transform(states[rows]) for rows in next(draws(len(states), 1, seed)))
    nearest = torch.cdist(queries, candidates).square().topk(min(17, len(candidates)), largest=False).values
    return float((nearest[:, -1] - nearest[:, min(1, len(candidates) - 1)]).median() / 2) or 1.0


def _gradient(
    weight: Tensor, queries: Tensor, candidates: Tensor, same_token: Tensor, excluded: Tensor
) -> Tensor:
    """Return the gradient of the mean -log p_knn(true token) at temperature 1.

    The gradient is written out by hand, because that is faster than autograd.
    """
    query_keys, candidate_keys = devices.linear(queries, weight), devices.linear(candidates, weight)
    scores = devices.linear(2 * query_keys, candidate_keys, -candidate_keys.square().sum(dim=1)).masked_fill_(
        excluded, -torch.inf
    )
    probabilities = scores.softmax(dim=1).nan_to_num_(0.0)
    correct = torch.mul(probabilities, same_token, out=scores)
    p_true = correct.sum(dim=1, keepdim=True)
    # The loss's derivative with respect to each score. Each row sums to 0, so the query's norm drops out.
    score_grad = probabilities.mul_(p_true).sub_(correct).div_((p_true + _LEAST_PROBABILITY) * len(queries))
    query_grad = 2 * devices.linear(score_grad, candidate_keys.T)
    candidate_grad = 2 * (
        devices.linear(query_keys.T, score_grad.T) - score_grad.sum(dim=0) * candidate_keys.T
    )
    return query_grad.T @ queries + devices.linear(candidate_grad, candidates.T)
