"""What a judge learns from: batches with each true reply among wrong ones, and the loss on them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from evaluation.judge.edits import casual, garbled, shortened
from evaluation.judge.wording import evened

UNUSED, TRUE = 0, 1
# The kinds of wrong reply. `unrelated` ones are other dialogues' responses, so stock replies are among them.
WRONG = {"unrelated": 2, "other_turn": 3, "repeated": 4, "garbled": 5}
# Together the wrong replies weigh as much as the true one, so a logit of 0 is an even chance.
_LOSS_WEIGHTS = {"unrelated": 0.55, "other_turn": 0.15, "repeated": 0.15, "garbled": 0.15}
MOST_TURNS = 40  # of a context, and of a dialogue's responses in one batch
_GARBLED_SHARE = 0.25
# So that neither one corpus's lengths nor its punctuation mark a good reply.
_SHORTENED_SHARE = 0.25
_CASUAL_SHARE = 0.25


class Talk(NamedTuple):
    """A dialogue under one task."""

    contexts: Sequence[str]  # its utterances in the contexts' language
    responses: Sequence[str]  # the same in the responses' language
    turns: Sequence[int]  # which of them are responses


@dataclass
class Contrast:
    texts: list[str]  # each of them once, and `evened`
    contexts: list[list[int]]  # positions in `texts`, the oldest first
    kinds: np.ndarray  # (contexts, texts): what each text is as a reply to each context


class Contrasts:
    """An epoch of batches, each of one task and about `size` examples. A batch follows from its step."""

    def __init__(self, tasks: Iterable[Iterable[Talk]], size: int, seed: int) -> None:
        self.size, self.seed = size, seed
        self.tasks = [
            [
                talk._replace(turns=talk.turns[start : start + MOST_TURNS])
                for talk in talks
                for start in range(0, len(talk.turns), MOST_TURNS)
            ]
            for talks in tasks
        ]

    def _batches_of(self, talks: list[Talk]) -> int:
        return max(1, min(len(talks) // 2, round(sum(len(talk.turns) for talk in talks) / self.size)))

    def __len__(self) -> int:
        return sum(map(self._batches_of, self.tasks))

    def __iter__(self) -> Iterator[Contrast]:
        return self.from_step(0)

    def from_step(self, step: int) -> Iterator[Contrast]:
        """The rest of that step's epoch."""
        epoch, first = divmod(step, len(self))
        chance, batches = Random(f"{self.seed} {epoch}"), []
        for talks in self.tasks:
            shuffled, count = chance.sample(talks, len(talks)), self._batches_of(talks)
            batches += [shuffled[start::count] for start in range(count)]
        chance.shuffle(batches)
        for number in range(first, len(batches)):
            yield _contrast(batches[number], Random(f"{self.seed} {epoch} {number}"))


def _contrast(talks: list[Talk], chance: Random) -> Contrast:
    places: dict[str, int] = {}

    @cache
    def styled(text: str) -> str:
        return evened(casual(text)) if chance.random() < _CASUAL_SHARE else text

    def place(text: str) -> int:
        return places.setdefault(styled(evened(text)), len(places))

    others = [talk.responses[turn] for talk in talks for turn in talk.turns]
    contexts, marks, responses = [], [], []
    for talk in talks:
        first = max(0, talk.turns[0] - MOST_TURNS)
        pasts = [place(text) for text in talk.contexts[first : talk.turns[-1]]]
        texts = [talk.responses[turn] for turn in talk.turns]
        texts = [shortened(text) if chance.random() < _SHORTENED_SHARE else text for text in texts]
        replies = list(map(place, texts))
        responses += replies
        for turn, text, true in zip(talk.turns, texts, replies, strict=True):
            contexts.append(pasts[: turn - first])
            spoilt = chance.random() < _GARBLED_SHARE and garbled(text, chance.choice(others), chance)
            # A text that is of several kinds takes the last.
            marks.append(
                {
                    WRONG["other_turn"]: replies,
                    WRONG["repeated"]: contexts[-1],
                    WRONG["garbled"]: [place(spoilt)] if spoilt else [],
                    TRUE: [true],
                }
            )
    kinds = np.full((len(contexts), len(places)), UNUSED, np.int8)
    kinds[:, responses] = WRONG["unrelated"]
    for row, row_marks in enumerate(marks):
        for kind, columns in row_marks.items():
            kinds[row, columns] = kind
    return Contrast(list(places), contexts, kinds)


def contrast_loss(logits: Tensor, kinds: Tensor) -> Tensor:
    """Return the loss for `logits` and `kinds` of the shape (contexts, texts)."""
    true = logits[kinds == TRUE]
    ranking = (logits.masked_fill(kinds == UNUSED, -torch.inf).logsumexp(dim=1) - true).mean()
    # Ranking leaves each context's scale free, and scores are compared across contexts.
    level = softplus(-true).mean()
    for name, weight in _LOSS_WEIGHTS.items():
        wrong = logits[kinds == WRONG[name]]
        level = level + weight * softplus(wrong).sum() / max(1, len(wrong))
    return ranking + level


def below_the_true(logits: Tensor, kinds: Tensor) -> dict[str, Tensor]:
    """Return, by kind, whether each wrong reply scores below its context's true reply."""
    below = logits < logits[kinds == TRUE][:, None]
    return {name: below[kinds == kind] for name, kind in WRONG.items()}
