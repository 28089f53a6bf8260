"""Random numbers that depend on the work at hand, not on what ran before or on which device gets it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_torch(*entropy: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


def child_seeds(numbers: Iterable[int], *entropy: int) -> np.ndarray:
    """Derive an unrelated seed for each of `numbers`, which are those of examples or earlier seeds."""
    sequences = (np.random.SeedSequence(int(number), spawn_key=entropy) for number in numbers)
    return np.array([sequence.generate_state(1, np.uint64)[0] for sequence in sequences])


def given_or_drawn(seeds: np.ndarray | None, rows: int) -> np.ndarray:
    """Rows that came without seeds get them from torch's random numbers."""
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
