"""Fitting a datastore's key transform on a sample of the training states.

A kNN datastore holds the model's hidden state for each token of the training responses. The transform
standardises these states, or applies a learned projection, to give the keys that are searched.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.audit.copies import NearCopies
from datamodules.datamodule import DialogueData
from retort_core.text import spelling
from retrieval.datastore import Transform
from retrieval.settings import KnnSettings
from retrieval.transforms import Related, learned, standardising

_MAX_STATES, _MAX_DIALOGUES = 250_000, 8000


class DatastoreEntries(NamedTuple):
    """One batch's untransformed states, next tokens and origins, in CPU memory."""

    batch_number: int
    states: np.ndarray
    tokens: np.ndarray
    origins: np.ndarray  # (tokens, 4): each token's task, dialogue, turn and position


def fitting_sample(dialogues: np.ndarray, token_counts: np.ndarray, seed: int) -> np.ndarray:
    """Choose the examples on which the transform is fitted, and return a mask over all examples.

    The arrays give each example's dialogue and its number of response tokens. The number of states is limited
    so that they fit in memory. The number of dialogues is limited because they are compared pairwise.
    """
    random = np.random.default_rng(seed)
    chosen_dialogues = random.permutation(np.unique(dialogues))[:_MAX_DIALOGUES]
    shuffled = random.permutation(np.flatnonzero(np.isin(dialogues, chosen_dialogues)))
    is_chosen = np.zeros(len(dialogues), bool)
    is_chosen[shuffled] = token_counts[shuffled].cumsum() <= _MAX_STATES
    return is_chosen


def fit_transform(
    sample: Sequence[DatastoreEntries], data: DialogueData, settings: KnnSettings, device: torch.device
) -> Transform:
    """Fit the transform on `device`, and return it on the CPU."""
    with torch.inference_mode(False):
        states = torch.from_numpy(np.concatenate([entries.states for entries in sample])).to(device)
        if settings.transform == "standardise":
            return standardising(states).to("cpu")
        tokens = torch.from_numpy(np.concatenate([entries.tokens for entries in sample])).to(device)
        related = _related(np.concatenate([entries.origins for entries in sample]), data)
        return learned(states, tokens, related, settings.key_width, data.seed).to("cpu")


def _related(origins: np.ndarray, data: DialogueData) -> Related:
    """Return a function that marks the pairs of entries that fitting must ignore.

    Two entries are related if they come from the same dialogue, from dialogues that copy or paraphrase each
    other, or from equal responses. With such pairs, the transform would learn to retrieve duplicates.
    """
    train = data.examples["train"]
    dialogue_ids, dialogue_of_entry = np.unique(origins[:, 1], return_inverse=True)
    indices = np.arange(len(dialogue_ids))
    copies = NearCopies([train.dialogues[number] for number in dialogue_ids], data.settings.leak_threshold)
    are_copies = torch.from_numpy(copies.between(indices, indices))
    dialogues = torch.from_numpy(dialogue_of_entry)

    examples, example_of_entry = np.unique(origins[:, :3], axis=0, return_inverse=True)
    id_of_text: dict[str, int] = {}
    response_ids = [
        id_of_text.setdefault(
            spelling(train.dialogues[dialogue].text(train.tasks[task].response, turn)), len(id_of_text)
        )
        for task, dialogue, turn in examples
    ]
    responses = torch.tensor(response_ids, dtype=torch.int32)[example_of_entry.reshape(-1)]

    def related(queries: Tensor, candidates: Tensor) -> Tensor:
        from_copies = are_copies[dialogues[queries]].T.contiguous().index_select(0, dialogues[candidates]).T
        return (responses[queries, None] == responses[candidates]).logical_or_(from_copies)

    return related
