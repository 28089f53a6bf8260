"""Batches for a judge: the examples of a few dialogues, each with its true reply among wrong ones."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.dialogue import Dialogue
from datamodules.examples import response_turns
from datamodules.settings import Task
from retort_core.text import word_tokens

UNUSED, TRUE = 0, 1
# The kinds of wrong reply. `unrelated` ones are other dialogues' responses, so stock replies are among them.
WRONG = {"unrelated": 2, "other_turn": 3, "repeated": 4, "garbled": 5}
_GARBLED_SHARE = 0.25
_FEWEST_WORDS_TO_GARBLE = 4
_MOST_TURNS = 40  # of a dialogue at once


@dataclass
class Contrast:
    texts: list[str]  # each of them once
    contexts: list[list[int]]  # positions in `texts`, the oldest first
    kinds: np.ndarray  # (contexts, texts): what each text is as a reply to each context


def garbled(text: str, chance: random.Random) -> str | None:
    """As a weak model writes: words out of order, a phrase that repeats, or words left out."""
    words = word_tokens(text)
    if len(words) < _FEWEST_WORDS_TO_GARBLE:
        return None
    start = chance.randrange(len(words) - 2)
    end = min(len(words) - 1, start + chance.randint(2, 5))
    body, fault = words[:-1], chance.randrange(3)
    if fault == 0:
        body = chance.sample(body, len(body))
    elif fault == 1:
        body[start:end] *= chance.randint(2, 3)
    else:
        body = [body[place] for place in sorted(chance.sample(range(len(body)), 1 + len(body) // 2))]
    return " ".join([*body, words[-1]])


class Contrasts:
    """An epoch of batches, each of one task and about `size` examples. `spell` gives a text's form."""

    def __init__(
        self,
        dialogues: Sequence[Dialogue],
        tasks: Sequence[Task],
        size: int,
        seed: int,
        spell: Callable[[str], str],
        reshuffles: bool = True,
    ) -> None:
        self.size, self.seed, self.spell, self.reshuffles, self.epoch = size, seed, spell, reshuffles, 0
        self.parts = {
            task: [
                (dialogue, turns[start : start + _MOST_TURNS])
                for dialogue in dialogues
                for turns in [response_turns(dialogue, task, "all")]
                for start in range(0, len(turns), _MOST_TURNS)
            ]
            for task in tasks
        }

    def _batches_of(self, task: Task) -> int:
        parts = self.parts[task]
        return max(1, min(len(parts) // 2, round(sum(len(turns) for _, turns in parts) / self.size)))

    def __len__(self) -> int:
        return sum(map(self._batches_of, self.parts))

    def __iter__(self) -> Iterator[Contrast]:
        chance = random.Random(f"{self.seed} {self.epoch}")
        self.epoch += self.reshuffles
        batches = []
        for task, parts in self.parts.items():
            shuffled, count = chance.sample(parts, len(parts)), self._batches_of(task)
            batches += [(task, shuffled[start::count]) for start in range(count)]
        for task, batch in chance.sample(batches, len(batches)):
            yield self._contrast(task, batch, chance)

    def _contrast(
        self, task: Task, parts: list[tuple[Dialogue, list[int]]], chance: random.Random
    ) -> Contrast:
        places: dict[str, int] = {}

        def place(text: str) -> int:
            return places.setdefault(self.spell(text), len(places))

        contexts, marks, responses = [], [], []
        for dialogue, turns in parts:
            first = max(0, turns[0] - _MOST_TURNS)
            pasts = [place(text) for text in dialogue.texts(task.context)[first : turns[-1]]]
            replies = [place(dialogue.texts(task.response)[turn]) for turn in turns]
            responses += replies
            for turn, true in zip(turns, replies, strict=True):
                contexts.append(pasts[: turn - first])
                broken = garbled(dialogue.texts(task.response)[turn], chance)
                is_used = broken is not None and chance.random() < _GARBLED_SHARE
                # A text that is of several kinds takes the last.
                marks.append(
                    {
                        WRONG["other_turn"]: replies,
                        WRONG["repeated"]: contexts[-1],
                        WRONG["garbled"]: [place(broken)] if broken and is_used else [],
                        TRUE: [true],
                    }
                )
        kinds = np.full((len(contexts), len(places)), UNUSED, np.int8)
        kinds[:, responses] = WRONG["unrelated"]
        for row, row_marks in enumerate(marks):
            for kind, columns in row_marks.items():
                kinds[row, columns] = kind
        return Contrast(list(places), contexts, kinds)
