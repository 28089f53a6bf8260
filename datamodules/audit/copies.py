"""Searches for near copies and paraphrases, by the same rules as the corpus's audit for leaks."""

from collections.abc import Sequence

import numpy as np

from datamodules.audit.copy_search import distinctive_grams
from datamodules.audit.grams import PhraseTable
from datamodules.audit.overlap import find_overlaps
from datamodules.audit.paraphrases import PARAPHRASE_COSINE, find_paraphrases, word_vectors
from datamodules.audit.terms import audit_language, only_in_language
from datamodules.dialogue import Dialogue

_ROWS_PER_PASS = 512


def copies_of(
    others: Sequence[Dialogue], train: Sequence[Dialogue], held_out: Sequence[Dialogue], threshold: float
) -> tuple[set[int], set[int]]:
    """Return two sets of indices into `held_out`: near copies of `others`, and paraphrases of `others`.

    `others` is training data from outside the corpus, such as an earlier run's. `train` is used only for the
    words' IDF weights, and to identify stock phrases, which are too common to be a sign of copying.
    """
    leaked, paraphrased = set[int](), set[int]()
    for language, sources in _by_language(others, held_out).items():
        numbers = [number for number, dialogue in enumerate(held_out) if language in dialogue.utterances]
        queries, train_only = only_in_language(language, held_out), only_in_language(language, train)
        first_other, pooled = len(train_only), [*train_only, *only_in_language(language, sources)]
        before, after = (find_overlaps(pool, queries, threshold) for pool in (train_only, pooled))
        similarities = find_paraphrases(pooled, queries, first_other)
        for number, old, new, similarity in zip(numbers, before, after, similarities, strict=True):
            if new.leaked and (not old.leaked or new.closest in range(first_other, len(pooled))):
                leaked.add(number)
            if similarity.cosine >= PARAPHRASE_COSINE:
                paraphrased.add(number)
    return leaked, paraphrased


def _by_language(others: Sequence[Dialogue], held_out: Sequence[Dialogue]) -> dict[str, list[Dialogue]]:
    """Group `others` by the languages in which they are audited.

    A parallel corpus says the same in every language, so auditing one language is enough. Two kinds of
    dialogue are audited in every language. In those from `retort add`, a user's translations may differ in
    content. A cross-lingual preference pair has one text, which mixes its languages and is filed under both.
    """
    languages = {language for dialogue in held_out for language in dialogue.utterances}
    grouped: dict[str, list[Dialogue]] = {}
    for dialogue in others:
        shared = sorted(languages.intersection(dialogue.utterances))
        is_parallel = not dialogue.added and len(set(map(tuple, dialogue.utterances.values()))) > 1
        for language in [audit_language(shared)] if shared and is_parallel else shared:
            grouped.setdefault(language, []).append(dialogue)
    return grouped


class NearCopies:
    """A search for training dialogues that nearly copy or paraphrase each other."""

    def __init__(self, dialogues: Sequence[Dialogue], threshold: float) -> None:
        table, rows = PhraseTable.build(dialogues, []), np.arange(len(dialogues))
        self._has_phrase = table.has_phrase
        self._gram_counts = distinctive_grams(table, rows, table.has_phrase.sum(axis=0), len(dialogues))
        self._grams_for_copy = threshold * self._gram_counts.sum(axis=1).clip(min=1)
        self._words = word_vectors(dialogues)

    def between(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return a mask (rows, columns) of the pairs that are the same dialogue, copies or paraphrases."""
        phrases, grams, words = (
            part[columns].T.tocsr() for part in (self._has_phrase, self._gram_counts, self._words)
        )
        blocks = []
        for part in np.split(rows, range(_ROWS_PER_PASS, len(rows), _ROWS_PER_PASS)):
            blocks.append(
                (part[:, None] == columns)
                | ((self._gram_counts[part] @ phrases).toarray() >= self._grams_for_copy[part, None])
                | ((self._has_phrase[part] @ grams).toarray() >= self._grams_for_copy[columns])
                | ((self._words[part] @ words).toarray() >= PARAPHRASE_COSINE)
            )
        return np.concatenate(blocks)
