"""Meta-k (Zheng et al., 2021): a small network that chooses how many neighbours to use for each token."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from retrieval.interpolation import Interpolation, InterpolationOptions
from retrieval.mixing import Mixer, neighbour_probabilities, with_masses
from retrieval.neighbours import Neighbours
from retrieval.tuning import LEAST_PROBABILITY, ValidationTokens

_HIDDEN_UNITS = 32
_STEPS = 600
_TOKENS_PER_STEP = 512


def distinct_counts(neighbours: Neighbours) -> Tensor:
    """Return (rows, k): for each i, the number of distinct tokens among the nearest i neighbours."""
    tokens, order = neighbours.tokens.sort(dim=1, stable=True)
    is_new = tokens.diff(dim=1, prepend=tokens[:, :1] - 1) != 0
    return (is_new.scatter(1, order, is_new) & neighbours.distances.isfinite()).cumsum(dim=1)


@dataclass
class MetaKOptions:
    k: int = 64
    temperature: float | None = None  # if null, it is tuned on validation data with plain `Interpolation`


class MetaK(Mixer):
    """A mixer that uses a `MetaKNetwork`, or plain `Interpolation` if no validation tokens can train one."""

    def __init__(self, options: MetaKOptions) -> None:
        self.k = options.k
        self.network: MetaKNetwork | None = None
        self.plain = Interpolation(InterpolationOptions(options.k, None, options.temperature))

    def mix(self, logits: Tensor, neighbours: Neighbours) -> Tensor:
        if self.network is None:
            return self.plain.mix(logits, neighbours)
        return with_masses(logits, neighbours.tokens, *self.network(neighbours))

    def shares(self, neighbours: Neighbours) -> Tensor:
        return self.plain.shares(neighbours) if self.network is None else self.network(neighbours)[0]

    def tune(self, validation: ValidationTokens) -> dict[str, Any]:
        tuned = self.plain.tune(validation)
        if not len(validation):
            return tuned
        return {"meta_k": _trained(validation, tuned["chosen"]["temperature"]).to_json()}

    def load(self, tuned: dict[str, Any]) -> None:
        if "meta_k" in tuned:
            self.network = MetaKNetwork.from_json(tuned["meta_k"])
            self.k = self.network.k
        else:
            self.plain.load(tuned)


class MetaKNetwork(nn.Module):
    """Predicts each neighbour's probability (rows, k) and the model's weight in the mixture (rows, 1)."""

    # `mean` and `spread` (the standard deviation) standardise the input features.
    mean: Tensor
    spread: Tensor
    covers: Tensor  # a mask (len(k_choices), k), whose row i selects the nearest k_choices[i] neighbours

    def __init__(self, k: int, temperature: float) -> None:
        super().__init__()
        self.k, self.temperature = k, temperature
        k_choices = sorted({2**power for power in range(k.bit_length())} | {k})
        self.network = nn.Sequential(
            nn.Linear(2 * k, _HIDDEN_UNITS), nn.Tanh(), nn.Linear(_HIDDEN_UNITS, 1 + len(k_choices))
        )
        self.register_buffer("mean", torch.zeros(2 * k))
        self.register_buffer("spread", torch.ones(2 * k))
        self.register_buffer("covers", torch.arange(k) < torch.tensor(k_choices)[:, None], persistent=False)

    @staticmethod
    def features(neighbours: Neighbours) -> Tensor:
        """Return the distances and the distinct counts (rows, 2k). A missing neighbour's distance is NaN."""
        distances = neighbours.distances.masked_fill(neighbours.distances.isinf(), torch.nan)
        return torch.cat([distances, distinct_counts(neighbours)], dim=1)

    def forward(self, neighbours: Neighbours) -> tuple[Tensor, Tensor]:
        standardised = ((self.features(neighbours) - self.mean) / self.spread).nan_to_num(0.0)
        # Column 0 is the model's weight. The other columns are the weights of the `k_choices`.
        weights = self.network(standardised).float().softmax(dim=1)
        distances = torch.where(self.covers, neighbours.distances[:, None], torch.inf)
        masses = (weights[:, 1:, None] * neighbour_probabilities(distances, self.temperature)).sum(dim=1)
        return masses, torch.where(neighbours.distances[:, :1].isfinite(), weights[:, :1], 1.0)

    def to_json(self) -> dict[str, Any]:
        weights = {name: values.tolist() for name, values in self.state_dict().items()}
        return {"k": self.k, "temperature": self.temperature, "weights": weights}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "MetaKNetwork":
        network = cls(stored["k"], stored["temperature"])
        network.load_state_dict({name: torch.tensor(values) for name, values in stored["weights"].items()})
        return network.requires_grad_(False)


def _trained(validation: ValidationTokens, temperature: float) -> MetaKNetwork:
    """Train the network to maximise the validation tokens' likelihood. The dialogue model is not run."""
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = MetaKNetwork(validation.neighbours.tokens.shape[1], temperature)
        features = network.features(validation.neighbours[torch.randperm(len(validation))[:20_000]])
        network.mean = features.nanmean(dim=0).nan_to_num(0.0)
        network.spread = (
            (features - network.mean).square().nanmean(dim=0).sqrt().nan_to_num(1).clamp(min=1e-6)
        )
        optimiser = torch.optim.AdamW(network.parameters(), lr=1e-2, weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, _STEPS)
        for _ in range(_STEPS):
            rows = torch.randint(len(validation), (_TOKENS_PER_STEP,))
            masses, model_share = network(neighbours := validation.neighbours[rows])
            likelihood = (masses * (neighbours.tokens == validation.targets[rows, None])).sum(dim=1)
            likelihood = likelihood + model_share[:, 0] * validation.log_probabilities[rows].exp()
            optimiser.zero_grad()
            (-likelihood.clamp(min=LEAST_PROBABILITY).log().mean()).backward()
            optimiser.step()
            schedule.step()
    return network.requires_grad_(False)
