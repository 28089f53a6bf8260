"""kNN-Chat's own mixer, with one weight for every token, or one that falls with distance."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from retort_core.errors import require
from retrieval.mixing import Mixer, interpolate, neighbour_probabilities
from retrieval.neighbours import Neighbours
from retrieval.tuning import LEAST_PROBABILITY, ValidationTokens

_PUBLISHED: dict[str, Any] = {"k": 16, "weight": 0.2, "temperature": 10.0}
_WEIGHTS = [0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95]
_FALLOFFS = [0.0, 0.5, 1.0, 2.0, 3.0]
# Beyond this k, search takes a real share of decoding, so each doubling must lower perplexity by this share.
_CHEAP_K, _LEAST_GAIN = 64, 0.002
_TOKENS_PER_PASS = 1024


@dataclass
class InterpolationOptions:
    # Whichever of these three is null is chosen on validation data.
    k: int | None = None
    weight: float | None = None
    temperature: float | None = None
    max_k: int = 1024
    by_distance: bool = False  # a weight that is set holds for every token even so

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
        return _falling(self.weight, neighbours, self.distance, self.falloff)

    def describe(self) -> str:
        names = [*_PUBLISHED, "falloff"] if self.falloff else list(_PUBLISHED)
        return ", ".join(f"{name} {getattr(self, name):g}" for name in names)

    def load(self, tuned: dict[str, Any]) -> None:
        chosen = tuned["chosen"] | self.fixed
        self.k, self.weight, self.temperature = (chosen[name] for name in _PUBLISHED)
        self.falloff = chosen.get("falloff", 0.0) if self.by_distance else 0.0
        self.distance = chosen.get("distance", 1.0)

    def tune(self, validation: ValidationTokens) -> dict[str, Any]:
        """The best values, and the surface that they were chosen from, at the best falloff."""
        if not len(validation):
            return {"chosen": _PUBLISHED | self.fixed}
        distances = validation.neighbours.distances
        grid: dict[str, list[Any]] = {
            "k": [2**power for power in range(distances.shape[1].bit_length())],
            "temperature": _temperatures(distances[:, :_CHEAP_K]),
            "weight": _WEIGHTS,
        } | {name: [value] for name, value in self.fixed.items()}
        falloffs = _FALLOFFS if self.by_distance else [0.0]
        usual = float(f"{_usual(distances[:, 0]):.2g}")
        surfaces = _perplexities(validation, usual, falloffs, *grid.values())
        doublings = (torch.tensor(grid["k"]) / _CHEAP_K).log2().clamp(min=0)
        charged = surfaces * (1 + _LEAST_GAIN * doublings.double())[:, None, None]
        layer, *best = map(int, torch.unravel_index(charged.argmin(), surfaces.shape))
        chosen = {name: grid[name][at] for name, at in zip(grid, best, strict=True)}
        if falloffs[layer]:
            chosen |= {"falloff": falloffs[layer], "distance": usual}
        return {"chosen": _PUBLISHED | chosen, "surface": {**grid, "perplexity": surfaces[layer].tolist()}}


def _falling(weight: float | Tensor, neighbours: Neighbours, usual: float, falloff: float) -> float | Tensor:
    """Each row's weight. Its odds are `weight`'s times (usual / the nearest key's distance) ** falloff."""
    if not falloff:
        return weight
    raised = weight * (usual / neighbours.distances[:, :1].clamp(min=usual / 1000)) ** falloff
    return (raised / (raised + 1 - weight)).clamp(max=_WEIGHTS[-1])


def _usual(distances: Tensor) -> float:
    distances = distances[distances.isfinite() & (distances > 0)]
    return float(distances.median()) if len(distances) else 1.0


def _temperatures(distances: Tensor) -> list[float]:
    """A grid around the usual gap between near and far neighbours, which differs by model a thousandfold."""
    scale = _usual(distances - distances[:, :1])
    return [float(f"{scale * 2.0**power:.2g}") for power in range(-7, 5)]


def _perplexities(
    validation: ValidationTokens,
    usual: float,
    falloffs: list[float],
    ks: list[int],
    temperatures: list[float],
    weights: list[float],
) -> Tensor:
    """(falloffs, ks, temperatures, weights). Running sums over the neighbours give every k at once."""
    totals = torch.zeros(len(falloffs), len(ks), len(temperatures), len(weights), dtype=torch.float64)
    ends = torch.tensor(ks).clamp(max=validation.neighbours.tokens.shape[1]) - 1
    usual_weights = torch.tensor([weights])
    for start in range(0, len(validation), _TOKENS_PER_PASS):
        rows = slice(start, start + _TOKENS_PER_PASS)
        neighbours, model = validation.neighbours[rows], validation.log_probabilities[rows, None].exp()
        is_target = neighbours.tokens == validation.targets[rows, None]
        gaps = neighbours.distances[:, :1] - neighbours.distances
        row_weights = [
            torch.as_tensor(_falling(usual_weights, neighbours, usual, falloff))[:, None]
            for falloff in falloffs
        ]
        for column, temperature in enumerate(temperatures):
            masses = (gaps / temperature).exp()
            knn = (masses * is_target).cumsum(dim=1)[:, ends] / masses.cumsum(dim=1)[:, ends]
            knn = torch.where(neighbours.distances[:, :1].isfinite(), knn, model)
            for layer, weight in zip(totals, row_weights, strict=True):
                likelihood = weight * knn[..., None] + (1 - weight) * model[..., None]
                layer[:, column] += likelihood.clamp(min=LEAST_PROBABILITY).log().double().sum(dim=0)
    return (-totals / len(validation)).exp()
