"""Random numbers that depend on the work at hand, not on what ran before or on which device gets it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_torch(*entropy: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


@contextmanager
def seeded(device: torch.device, *entropy: int) -> Iterator[None]:
    """The caller's own stream of random numbers goes on afterwards."""
    forked = (
        torch.random.fork_rng([])
        if device.type == "cpu"
        else torch.random.fork_rng([device], device_type=device.type)
    )
    with forked:
        seed_torch(*entropy)
        yield
