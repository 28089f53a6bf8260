"""The audit's two rules, for copies and for paraphrases, applied to other dialogues than the splits."""

from collections.abc import Sequence

import numpy as np

from datamodules.audit.copy_search import telling_grams
from datamodules.audit.grams import PhraseTable
from datamodules.audit.overlap import find_overlaps
from datamodules.audit.paraphrases import PARAPHRASE_COSINE, find_paraphrases, word_vectors
from datamodules.audit.terms import audit_language, read_in
from datamodules.dialogue import Dialogue

_ROWS_PER_PASS = 512


def copies_of(
    others: Sequence[Dialogue], train: Sequence[Dialogue], held_out: Sequence[Dialogue], threshold: float
) -> tuple[set[int], set[int]]:
    """The held-out dialogues that nearly copy one of `others`, and those that reword one.

    `train` only helps to tell which phrases are stock and which words are rare.
    """
    leaked, reworded = set[int](), set[int]()
    for language, sources in _by_language(others, held_out).items():
        numbers = [number for number, one in enumerate(held_out) if language in one.utterances]
        queries, known = read_in(language, held_out), read_in(language, train)
        first, pooled = len(known), [*known, *read_in(language, sources)]
        before, after = (find_overlaps(pool, queries, threshold) for pool in (known, pooled))
        alike = find_paraphrases(pooled, queries, first)
        for number, old, new, likeness in zip(numbers, before, after, alike, strict=True):
            if new.leaked and (not old.leaked or new.closest in range(first, len(pooled))):
                leaked.add(number)
            if likeness.cosine >= PARAPHRASE_COSINE:
                reworded.add(number)
    return leaked, reworded


def _by_language(others: Sequence[Dialogue], held_out: Sequence[Dialogue]) -> dict[str, list[Dialogue]]:
    """A parallel corpus is judged in one language. An addition's translation is the user's, so in each."""
    languages = {language for one in held_out for language in one.utterances}
    grouped: dict[str, list[Dialogue]] = {}
    for one in others:
        shared = sorted(languages.intersection(one.utterances))
        for language in shared if one.added or not shared else [audit_language(shared)]:
            grouped.setdefault(language, []).append(one)
    return grouped


class NearCopies:
    """Finds the training dialogues that nearly copy or paraphrase each other."""

    def __init__(self, dialogues: Sequence[Dialogue], threshold: float) -> None:
        table, every = PhraseTable.build(dialogues, []), np.arange(len(dialogues))
        self._phrases = table.has_phrase
        self._grams = telling_grams(table, every, table.has_phrase.sum(axis=0), len(dialogues))
        self._needed = threshold * self._grams.sum(axis=1).clip(min=1)
        self._words = word_vectors(dialogues)

    def between(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """(rows, columns): whether two dialogues are one, or either would keep the other from being novel."""
        phrases, grams, words = (
            part[columns].T.tocsr() for part in (self._phrases, self._grams, self._words)
        )
        found = []
        for part in np.split(rows, range(_ROWS_PER_PASS, len(rows), _ROWS_PER_PASS)):
            found.append(
                (part[:, None] == columns)
                | ((self._grams[part] @ phrases).toarray() >= self._needed[part, None])
                | ((self._phrases[part] @ grams).toarray() >= self._needed[columns])
                | ((self._words[part] @ words).toarray() >= PARAPHRASE_COSINE)
            )
        return np.concatenate(found)
