"""kNN-Chat's mixer: linear interpolation with a fixed weight, or a weight that falls with distance.

A mixer combines the model's next-token distribution with the retrieved neighbours.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from retort_core.errors import require
from retrieval.mixing import Mixer, interpolate, neighbour_probabilities
from retrieval.neighbours import Neighbours
from retrieval.tuning import LEAST_PROBABILITY, ValidationTokens

_PUBLISHED: dict[str, Any] = {"k": 16, "weight": 0.2, "temperature": 10.0}  # the paper's values
_WEIGHTS = [0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95]
# A falloff is the exponent with which the kNN weight falls with distance. See `_query_weights`.
_FALLOFFS = [0.0, 0.5, 1.0, 2.0, 3.0]
# Above k = _CHEAP_K, search takes a noticeable part of decoding time. So tuning accepts each further doubling
# of k only if it lowers perplexity by the fraction _MIN_GAIN.
_CHEAP_K, _MIN_GAIN = 64, 0.002
_TOKENS_PER_PASS = 1024


@dataclass
class InterpolationOptions:
    # k, weight and temperature are each tuned on validation data if they are null.
    k: int | None = None
    weight: float | None = None
    temperature: float | None = None
    max_k: int = 1024  # the largest k that tuning tries
    by_distance: bool = False  # lower the weight for distant neighbours; ignored if `weight` is set

    def __post_init__(self) -> None:
        require(self.max_k > 0, "knn.max_k", self.max_k, "at least 1")


class Interpolation(Mixer):
    def __init__(self, options: InterpolationOptions) -> None:
        self.fixed = {name: value for name in _PUBLISHED if (value := getattr(options, name)) is not None}
        self.by_distance = options.by_distance and options.weight is None
        self.load({"chosen": _PUBLISHED | {"k": options.max_k}})

    @property
    def needs_tuning(self) -> bool:
        return self.fixed.keys() != _PUBLISHED.keys()

    @property
    def is_idle(self) -> bool:
        return self.weight == 0

    def mix(self, logits: Tensor, neighbours: Neighbours) -> Tensor:
        return interpolate(logits, neighbours, self._weights(neighbours), self.temperature)

    def shares(self, neighbours: Neighbours) -> Tensor:
        return self._weights(neighbours) * neighbour_probabilities(neighbours.distances, self.temperature)

    def _weights(self, neighbours: Neighbours) -> float | Tensor:
        return _query_weights(self.weight, neighbours, self.distance, self.falloff)

    def describe(self) -> str:
        weight = f"weight {self.weight:g}"
        if self.falloff:
            weight += " at a typical distance (a nearer neighbour gets more weight)"
        return f"k {self.k}, temperature {self.temperature:g}, {weight}"

    def load(self, tuned: dict[str, Any]) -> None:
        chosen = tuned["chosen"] | self.fixed
        self.k, self.weight, self.temperature = (chosen[name] for name in _PUBLISHED)
        self.falloff = chosen.get("falloff", 0.0) if self.by_distance else 0.0
        self.distance = chosen.get("distance", 1.0)

    def tune(self, validation: ValidationTokens) -> dict[str, Any]:
        """Search a grid of values.

        Return the best values, and the grid's perplexities at the best falloff.
        """
        if not len(validation):
            return {"chosen": _PUBLISHED | self.fixed}
        distances = validation.neighbours.distances
        grid: dict[str, list[Any]] = {
            "k": [2**power for power in range(distances.shape[1].bit_length())],
            "temperature": _temperatures(distances[:, :_CHEAP_K]),
            "weight": _WEIGHTS,
        } | {name: [value] for name, value in self.fixed.items()}
        falloffs = _FALLOFFS if self.by_distance else [0.0]
        typical = float(f"{_typical_distance(distances[:, 0]):.2g}")
        perplexities = _perplexities(validation, typical, falloffs, *grid.values())
        doublings = (torch.tensor(grid["k"]) / _CHEAP_K).log2().clamp(min=0)
        penalised = perplexities * (1 + _MIN_GAIN * doublings.double())[:, None, None]
        best_falloff, *best = map(int, torch.unravel_index(penalised.argmin(), perplexities.shape))
        chosen = {name: grid[name][index] for name, index in zip(grid, best, strict=True)}
        if falloffs[best_falloff]:
            chosen |= {"falloff": falloffs[best_falloff], "distance": typical}
        return {
            "chosen": _PUBLISHED | chosen,
            "surface": {**grid, "perplexity": perplexities[best_falloff].tolist()},
        }


def _query_weights(
    weight: float | Tensor, neighbours: Neighbours, typical: float, falloff: float
) -> float | Tensor:
    """Return each query's kNN weight, which falls as the nearest neighbour's distance grows.

    The odds weight / (1 - weight) are multiplied by (typical / nearest distance) ** falloff.
    `typical` is the median distance to the nearest neighbour on validation data.
    """
    if not falloff:
        return weight
    scaled_weight = weight * (typical / neighbours.distances[:, :1].clamp(min=typical / 1000)) ** falloff
    return (scaled_weight / (scaled_weight + 1 - weight)).clamp(max=_WEIGHTS[-1])


def _typical_distance(distances: Tensor) -> float:
    distances = distances[distances.isfinite() & (distances > 0)]
    return float(distances.median()) if len(distances) else 1.0


def _temperatures(distances: Tensor) -> list[float]:
    """Return a grid of temperatures around the typical gap between near and far neighbours.

    A fixed grid would not work, because that gap differs between models by a factor of a thousand.
    """
    scale = _typical_distance(distances - distances[:, :1])
    return [float(f"{scale * 2.0**power:.2g}") for power in range(-7, 5)]


def _perplexities(
    validation: ValidationTokens,
    typical: float,
    falloffs: list[float],
    ks: list[int],
    temperatures: list[float],
    weights: list[float],
) -> Tensor:
    """Return the perplexities (falloffs, ks, temperatures, weights). Cumulative sums give every k at once."""
    totals = torch.zeros(len(falloffs), len(ks), len(temperatures), len(weights), dtype=torch.float64)
    ends = torch.tensor(ks).clamp(max=validation.neighbours.tokens.shape[1]) - 1
    base_weights = torch.tensor([weights])
    for start in range(0, len(validation), _TOKENS_PER_PASS):
        rows = slice(start, start + _TOKENS_PER_PASS)
        neighbours, model = validation.neighbours[rows], validation.log_probabilities[rows, None].exp()
        is_target = neighbours.tokens == validation.targets[rows, None]
        gaps = neighbours.distances[:, :1] - neighbours.distances
        query_weights = [
            torch.as_tensor(_query_weights(base_weights, neighbours, typical, falloff))[:, None]
            for falloff in falloffs
        ]
        for column, temperature in enumerate(temperatures):
            masses = (gaps / temperature).exp()
            knn = (masses * is_target).cumsum(dim=1)[:, ends] / masses.cumsum(dim=1)[:, ends]
            knn = torch.where(neighbours.distances[:, :1].isfinite(), knn, model)
            for falloff_totals, weight in zip(totals, query_weights, strict=True):
                likelihood = weight * knn[..., None] + (1 - weight) * model[..., None]
                falloff_totals[:, column] += likelihood.clamp(min=LEAST_PROBABILITY).log().double().sum(dim=0)
    return (-totals / len(validation)).exp()
