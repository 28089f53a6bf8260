"""Dialogues as lists of token ids, so that ProphetChat can append sampled turns and batch them again.

A "talk" is one such dialogue, a `TokenizedDialogue`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device

from datamodules.batch import Direction, Padded
from datamodules.tokens.tokenizer import TokenLayout


class TokenizedDialogue(NamedTuple):
    """One dialogue as token ids."""

    head: list[int]  # before the utterances: the start token, and the response's labels, such as its emotion
    utterances: list[list[int]]  # each ends with EOS
    tail: list[int]  # after the utterances: the language tag
    prefix: list[int]  # the decoder's forced first ids

    def followed_by(self, utterance: list[int], layout: TokenLayout) -> "TokenizedDialogue":
        """Append `utterance` as the response. The next response's labels are set to unknown."""
        unknown = {label: ids[0] for ids in layout.labels.values() for label in ids}
        utterances = [*self.utterances, utterance]
        return self._replace(head=[unknown.get(token, token) for token in self.head], utterances=utterances)

    def alone(self, utterance: list[int], layout: TokenLayout) -> "TokenizedDialogue":
        """Return a talk in the same language that has only `utterance`, and no labels."""
        return self._replace(head=layout.source_start, utterances=[utterance])


def tokenized_dialogues(source: Padded, prefix: torch.Tensor) -> list[TokenizedDialogue]:
    """Split a batch of padded contexts into a talk per row."""
    assert source.turns is not None
    talks = []
    stacked = torch.stack([source.ids, source.turns, source.mask.long()], dim=1).cpu().numpy()
    for row, prefix_ids in zip(stacked, prefix.tolist(), strict=True):
        ids, turns = row[:2, row[2] > 0]
        utterances = [ids[turns == turn].tolist() for turn in range(turns.max() + 1)]
        head_length = int((turns == 0).argmax())
        talks.append(
            TokenizedDialogue(
                ids[:head_length].tolist(),
                utterances,
                ids[head_length + sum(map(len, utterances)) :].tolist(),
                prefix_ids,
            )
        )
    return talks


def as_direction(talks: Sequence[TokenizedDialogue], layout: TokenLayout, device: torch.device) -> Direction:
    """Batch the talks as encoder inputs. The targets are placeholders that hold only EOS."""
    rows = [[talk.head, *talk.utterances, talk.tail] for talk in talks]
    source = Padded.of([np.array([token for part in row for token in part]) for row in rows], layout.pad)
    is_last_turn = [np.repeat(np.arange(len(row)) == len(row) - 2, list(map(len, row))) for row in rows]
    target = Padded.of([np.array([layout.eos])] * len(talks), layout.pad)
    prefix = torch.tensor([talk.prefix for talk in talks])
    return move_data_to_device(
        Direction(source, Padded.of(is_last_turn, 0).ids.bool(), prefix, target, 0), device
    )
