"""Fitting a store's transform on a sample of its training states."""

import numpy as np
import torch
from torch import Tensor

from datamodules.audit.near_copies import NearCopies
from datamodules.datamodule import DialogueData
from retort_core.text import spelling
from retrieval.datastore import Datastore
from retrieval.settings import KnnSettings
from retrieval.transforms import Related, Transform, learned, standardising

_MOST_STATES, _MOST_DIALOGUES = 250_000, 8000


def fit_transform(
    states: Datastore, data: DialogueData, settings: KnnSettings, device: torch.device
) -> Transform | None:
    """It ends on the CPU."""
    if settings.transform == "none":
        return None
    rows = _sample(states.origins[:, 1], data.seed)
    with torch.inference_mode(False):
        sample = torch.from_numpy(states.keys[rows]).to(device)
        if settings.transform == "standardise":
            return standardising(sample).to("cpu")
        tokens, related = (
            torch.from_numpy(states.tokens[rows]).to(device),
            _related(states.origins[rows], data),
        )
        return learned(sample, tokens, related, settings.key_width, data.seed).to("cpu")


def _sample(dialogues: np.ndarray, seed: int) -> np.ndarray:
    """Entries of a limited number of dialogues, since those are compared pair by pair."""
    random = np.random.default_rng(seed)
    chosen = random.permutation(np.unique(dialogues))[:_MOST_DIALOGUES]
    return np.sort(random.permutation(np.flatnonzero(np.isin(dialogues, chosen)))[:_MOST_STATES])


def _related(origins: np.ndarray, data: DialogueData) -> Related:
    """Entries of one dialogue, of near copies, or of equal responses. They would teach finding leaks."""
    train = data.examples["train"]
    numbers, of_entry = np.unique(origins[:, 1], return_inverse=True)
    every = np.arange(len(numbers))
    copies = NearCopies([train.dialogues[number] for number in numbers], data.settings.leak_threshold)
    alike, dialogues = torch.from_numpy(copies.between(every, every)), torch.from_numpy(of_entry)

    examples, of_entry = np.unique(origins[:, :3], axis=0, return_inverse=True)
    texts: dict[str, int] = {}
    numbered = [
        texts.setdefault(
            spelling(train.dialogues[dialogue].text(train.tasks[task].response, turn)), len(texts)
        )
        for task, dialogue, turn in examples
    ]
    responses = torch.tensor(numbered, dtype=torch.int32)[of_entry.reshape(-1)]

    def related(queries: Tensor, candidates: Tensor) -> Tensor:
        of_copies = alike[dialogues[queries]].T.contiguous().index_select(0, dialogues[candidates]).T
        return (responses[queries, None] == responses[candidates]).logical_or_(of_copies)

    return related
