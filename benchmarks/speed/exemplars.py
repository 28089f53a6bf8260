"""The time of the approximate search for exemplars, and its recall against an exact search.

Exemplars are retrieved training examples. With `exemplars.train=true`, the search runs before training.
"""

from collections.abc import Sequence

import numpy as np

from datamodules.dialogue import Dialogue
from datamodules.examples import Examples
from datamodules.settings import Task
from lightning_modules.inference.exemplar_pool import ExemplarPool
from retrieval.exemplars import Similar
from speed.inputs import corpus_root, prepared
from speed.measuring import Figures, timed

_TASK = Task("en", "en")
_EXEMPLARS_PER_EXAMPLE = 2
_CHECKED_EXAMPLES = 1000
_EXCHANGES_PER_DIALOGUE = 4
_REPLACED_SHARE = 0.2


class _ExactSimilar(Similar):
    approximate_search = Similar.search


def time_exemplar_search(dialogue_count: int | None = None) -> Figures:
    """Find every training example's exemplars, in DailyDialog or in a synthetic corpus of a given size."""
    _, data = prepared(["data=dailydialog", *corpus_root("dailydialog")])
    dialogues = data.examples["train"].dialogues
    train = Examples.cut(
        _recombined(dialogues, dialogue_count) if dialogue_count else dialogues, [_TASK], "all"
    )
    rows, settings = np.arange(len(train)), (_EXEMPLARS_PER_EXAMPLE, data.settings.leak_threshold)
    exemplars, seconds = timed(lambda: ExemplarPool(train, Similar, *settings).for_training(_TASK, rows))

    sample = np.random.default_rng(0).choice(rows, _CHECKED_EXAMPLES, replace=False)
    exact = ExemplarPool(train, _ExactSimilar, *settings).for_training(_TASK, sample)
    is_found = [
        exemplar in exemplars[row]
        for row, expected in zip(sample, exact, strict=True)
        for exemplar in expected
    ]
    return {"examples": len(train), "seconds": seconds, "recall": float(np.mean(is_found))}


def _recombined(dialogues: Sequence[Dialogue], count: int) -> list[Dialogue]:
    """Return dialogues that are made of random exchanges, in which some words are replaced at random."""
    random = np.random.default_rng(0)
    texts = [[text.split() for text in dialogue.utterances["en"]] for dialogue in dialogues]
    exchanges = [turns[start : start + 2] for turns in texts for start in range(0, len(turns) - 1, 2)]
    all_words = [word for turns in texts for words in turns for word in words]

    def altered(words: list[str]) -> str:
        replacements = random.integers(len(all_words), size=len(words))
        is_replaced = random.random(len(words)) < _REPLACED_SHARE
        choices = zip(words, replacements, is_replaced, strict=True)
        return " ".join(all_words[other] if replace else word for word, other, replace in choices)

    return [
        Dialogue({"en": tuple(altered(words) for number in chosen for words in exchanges[number])})
        for chosen in random.integers(len(exchanges), size=(count, _EXCHANGES_PER_DIALOGUE))
    ]
