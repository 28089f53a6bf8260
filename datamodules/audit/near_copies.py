"""Which training dialogues nearly copy or reword each other, by the audit's two rules."""

from collections.abc import Sequence

import numpy as np

from datamodules.audit.copy_search import telling_grams
from datamodules.audit.grams import PhraseTable
from datamodules.audit.paraphrases import PARAPHRASE_COSINE, word_vectors
from datamodules.dialogue import Dialogue

_ROWS_PER_PASS = 512


class NearCopies:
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
