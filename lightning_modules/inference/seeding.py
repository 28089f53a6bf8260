"""Seeding that makes random draws independent of what ran earlier and of which device does the work."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_torch(*entropy: int) -> None:
    """Seed torch with a hash of these integers, such as the run's seed and the step."""
    torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


def child_seeds(numbers: Iterable[int], *entropy: int) -> np.ndarray:
    """Derive an independent seed from `entropy` and each of `numbers` (example indices or other seeds)."""
    sequences = (np.random.SeedSequence(int(number), spawn_key=entropy) for number in numbers)
    return np.array([sequence.generate_state(1, np.uint64)[0] for sequence in sequences])


def given_or_drawn(seeds: np.ndarray | None, rows: int) -> np.ndarray:
    """Return `seeds`, or draw one seed per row from torch's random state if `seeds` is None."""
    return torch.randint(2**62, (rows,)).numpy() if seeds is None else seeds


@contextmanager
def seeded(device: torch.device, *entropy: int) -> Iterator[None]:
    """Seed torch inside the block, and restore the caller's random state afterwards."""
    forked = (
        torch.random.fork_rng([])
        if device.type == "cpu"
        else torch.random.fork_rng([device], device_type=device.type)
    )
    with forked:
        seed_torch(*entropy)
        yield
