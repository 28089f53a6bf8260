"""Choosing k, temperature and weight by likelihood, from neighbours that were searched once."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from retrieval.mixing import Interpolation, Weighing, neighbour_probabilities
from retrieval.search import Neighbours
from retrieval.settings import KnnSettings

_WEIGHTS = [0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95]


@dataclass
class Evidence:
    """Held-out tokens, each with its neighbours and the model's opinion of it."""

    neighbours: Neighbours
    gold: Tensor  # (tokens,)
    model_log_probability: Tensor  # (tokens,), of the gold token

    @classmethod
    def join(cls, parts: list["Evidence"]) -> "Evidence":
        columns = zip(*(part.neighbours for part in parts), strict=True)
        return cls(
            Neighbours(*map(torch.cat, columns)),
            torch.cat([part.gold for part in parts]),
            torch.cat([part.model_log_probability for part in parts]),
        )

    def take(self, rows: Tensor) -> "Evidence":
        neighbours = Neighbours(*(column[rows] for column in self.neighbours))
        return Evidence(neighbours, self.gold[rows], self.model_log_probability[rows])

    def log_likelihood(self, weighing: Weighing) -> Tensor:
        """Of each gold token under the mixture."""
        neighbours = self.neighbours.nearest(weighing.k)
        masses, model_share = weighing(neighbours)
        from_neighbours = (masses * (neighbours.tokens == self.gold[:, None])).sum(dim=1)
        return _floored_log(from_neighbours + model_share[:, 0] * self.model_log_probability.exp())

    def perplexity(self, weighing: Weighing) -> float:
        return float((-self.log_likelihood(weighing).double().mean()).exp())

    @property
    def model_perplexity(self) -> float:
        return self.perplexity(Interpolation(k=1, weight=0.0, temperature=1.0))


def _floored_log(probabilities: Tensor) -> Tensor:
    """The floor keeps a perplexity finite at weight 1, where most gold tokens have no probability."""
    return probabilities.clamp(min=1e-30).log()


def temperatures(distances: Tensor) -> list[float]:
    """A grid around the usual gap between near and far neighbours, which differs by model a thousandfold."""
    gaps = distances - distances[:, :1]
    gaps = gaps[gaps.isfinite() & (gaps > 0)]
    scale = float(gaps.median()) if len(gaps) else 1.0
    return [float(f"{scale * 2.0**power:.2g}") for power in range(-7, 5)]


def untuned(settings: KnnSettings, entries: int) -> Interpolation:
    """For want of examples to tune on: kNN-Chat's published values, where `settings` leaves one open."""
    weight = 0.2 if settings.weight is None else settings.weight
    return Interpolation(min(settings.k or 16, entries), weight, settings.temperature or 10.0)


def tune(evidence: Evidence, settings: KnnSettings) -> tuple[Interpolation, dict[str, Any]]:
    """The best interpolation, and the whole surface. Values that `settings` fixes are kept."""
    distances = evidence.neighbours.distances
    grid: dict[str, list[Any]] = {
        "k": [settings.k] if settings.k else [2**power for power in range(distances.shape[1].bit_length())],
        "temperature": [settings.temperature] if settings.temperature else temperatures(distances),
        "weight": _WEIGHTS if settings.weight is None else [settings.weight],
    }
    is_gold = evidence.neighbours.tokens == evidence.gold[:, None]
    model = evidence.model_log_probability.exp()
    weights = torch.tensor(grid["weight"])[:, None]
    surface = torch.empty([len(values) for values in grid.values()], dtype=torch.float64)
    for row, k in enumerate(grid["k"]):
        for column, temperature in enumerate(grid["temperature"]):
            knn = (neighbour_probabilities(distances[:, :k], temperature) * is_gold[:, :k]).sum(dim=1)
            knn = torch.where(distances[:, 0].isfinite(), knn, model)
            likelihood = _floored_log(weights * knn + (1 - weights) * model)
            surface[row, column] = (-likelihood.double().mean(dim=1)).exp()
    best = torch.unravel_index(surface.argmin(), surface.shape)
    chosen = Interpolation(**{name: grid[name][int(at)] for name, at in zip(grid, best, strict=True)})
    return chosen, {"chosen": asdict(chosen), "surface": {**grid, "perplexity": surface.tolist()}}
