"""Contrastive training of the coherence judge, a model that scores how well a reply follows a context.

A batch offers each context its true reply and many wrong replies. The loss has a ranking term (softmax over
these candidates) and a calibration term (binary cross-entropy).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from evaluation.judge.edits import garbled, informal, shortened
from evaluation.judge.wording import normalised_text

# Each (context, text) pair has a label. UNUSED: the text is not a candidate. TRUE: it is the true reply.
UNUSED, TRUE = 0, 1
# The labels of wrong replies. `unrelated` is a response from another dialogue, and may be a generic reply.
# `other_turn` is another response in the same dialogue, `repeated` is an utterance of the context, and
# `garbled` is a corrupted copy of the true reply.
WRONG = {"unrelated": 2, "other_turn": 3, "repeated": 4, "garbled": 5}
# In the calibration loss, the wrong replies together weigh as much as the true reply. True and wrong are then
# equally likely at a logit of 0.
_LOSS_WEIGHTS = {"unrelated": 0.55, "other_turn": 0.15, "repeated": 0.15, "garbled": 0.15}
MOST_TURNS = 40  # the limit on a context's turns, and on a dialogue's responses in one batch
_GARBLED_SHARE = 0.25
# These augmentations keep the judge from learning that a corpus's lengths or punctuation mark a good reply.
_SHORTENED_SHARE = 0.25
_INFORMAL_SHARE = 0.25


class TaskDialogue(NamedTuple):
    """One dialogue, in the context and response languages of one task, such as `zh-en`."""

    contexts: Sequence[str]  # the utterances, in the context language
    responses: Sequence[str]  # the same utterances, in the response language
    turns: Sequence[int]  # the indices of the utterances that are used as responses


@dataclass
class ContrastiveBatch:
    """One training batch, in which every text is labelled as a candidate reply to every context."""

    texts: list[str]  # distinct texts, after `normalised_text`
    contexts: list[list[int]]  # each context as indices into `texts`, oldest turn first
    kinds: np.ndarray  # (contexts, texts): UNUSED, TRUE or the kind of WRONG reply


class ContrastiveBatches:
    """The batches of an epoch. Each batch has about `size` examples of one task.

    A batch's random choices depend only on the seed and the step number.
    """

    def __init__(self, tasks: Iterable[Iterable[TaskDialogue]], size: int, seed: int) -> None:
        self.size, self.seed = size, seed
        self.tasks = [
            [
                task_dialogue._replace(turns=task_dialogue.turns[start : start + MOST_TURNS])
                for task_dialogue in task_dialogues
                for start in range(0, len(task_dialogue.turns), MOST_TURNS)
            ]
            for task_dialogues in tasks
        ]

    def _batch_count(self, task_dialogues: list[TaskDialogue]) -> int:
        return max(
            1,
            min(
                len(task_dialogues) // 2,
                round(sum(len(task_dialogue.turns) for task_dialogue in task_dialogues) / self.size),
            ),
        )

    def __len__(self) -> int:
        return sum(map(self._batch_count, self.tasks))

    def __iter__(self) -> Iterator[ContrastiveBatch]:
        return self.from_step(0)

    def from_step(self, step: int) -> Iterator[ContrastiveBatch]:
        """Yield the batches from `step` to the end of its epoch."""
        epoch, first = divmod(step, len(self))
        rng, batches = Random(f"{self.seed} {epoch}"), []
        for task_dialogues in self.tasks:
            shuffled, count = (
                rng.sample(task_dialogues, len(task_dialogues)),
                self._batch_count(task_dialogues),
            )
            batches += [shuffled[start::count] for start in range(count)]
        rng.shuffle(batches)
        for number in range(first, len(batches)):
            yield _build_batch(batches[number], Random(f"{self.seed} {epoch} {number}"))


def _build_batch(task_dialogues: list[TaskDialogue], rng: Random) -> ContrastiveBatch:
    indices: dict[str, int] = {}

    @cache
    def maybe_casual(text: str) -> str:
        return normalised_text(informal(text)) if rng.random() < _INFORMAL_SHARE else text

    def index_of(text: str) -> int:
        return indices.setdefault(maybe_casual(normalised_text(text)), len(indices))

    all_responses = [
        task_dialogue.responses[turn] for task_dialogue in task_dialogues for turn in task_dialogue.turns
    ]
    contexts, labels, responses = [], [], []
    for task_dialogue in task_dialogues:
        first = max(0, task_dialogue.turns[0] - MOST_TURNS)
        utterances = [index_of(text) for text in task_dialogue.contexts[first : task_dialogue.turns[-1]]]
        texts = [task_dialogue.responses[turn] for turn in task_dialogue.turns]
        texts = [shortened(text) if rng.random() < _SHORTENED_SHARE else text for text in texts]
        replies = list(map(index_of, texts))
        responses += replies
        for turn, text, true in zip(task_dialogue.turns, texts, replies, strict=True):
            contexts.append(utterances[: turn - first])
            corrupted = rng.random() < _GARBLED_SHARE and garbled(text, rng.choice(all_responses), rng)
            # A text that has several labels keeps the last of them.
            labels.append(
                {
                    WRONG["other_turn"]: replies,
                    WRONG["repeated"]: contexts[-1],
                    WRONG["garbled"]: [index_of(corrupted)] if corrupted else [],
                    TRUE: [true],
                }
            )
    kinds = np.full((len(contexts), len(indices)), UNUSED, np.int8)
    kinds[:, responses] = WRONG["unrelated"]
    for row, row_labels in enumerate(labels):
        for kind, columns in row_labels.items():
            kinds[row, columns] = kind
    return ContrastiveBatch(list(indices), contexts, kinds)


def contrast_loss(logits: Tensor, kinds: Tensor) -> Tensor:
    """Return the contrastive loss. `logits` and `kinds` have the shape (contexts, texts)."""
    true = logits[kinds == TRUE]
    ranking = (logits.masked_fill(kinds == UNUSED, -torch.inf).logsumexp(dim=1) - true).mean()
    # The ranking loss is unchanged if a constant is added to one context's logits. Scores must be comparable
    # across contexts, so a binary cross-entropy anchors their absolute values.
    calibration = softplus(-true).mean()
    for name, weight in _LOSS_WEIGHTS.items():
        wrong = logits[kinds == WRONG[name]]
        calibration = calibration + weight * softplus(wrong).sum() / max(1, len(wrong))
    return ranking + calibration


def scores_below_true_reply(logits: Tensor, kinds: Tensor) -> dict[str, Tensor]:
    """Return whether each wrong reply scores below the true reply to its context, by kind."""
    below = logits < logits[kinds == TRUE][:, None]
    return {name: below[kinds == kind] for name, kind in WRONG.items()}
