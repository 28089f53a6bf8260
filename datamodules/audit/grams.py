"""A sparse matrix of the word 4-grams that dialogues share, which scales to millions of dialogues."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from datamodules.audit.terms import terms
from datamodules.dialogue import Dialogue

GRAM_LENGTH = 4

Hashes = NDArray[np.uint64]
Integers = NDArray[np.integer]

# A 4-gram's hash and its dialogue's index in the chunk share one 64-bit integer, so one sort orders both.
_ROW_BITS = 10
_CHUNK = 1 << _ROW_BITS


@dataclass(frozen=True)
class PhraseTable:
    """A table of which dialogues contain which 4-grams.

    The rows are the queries (the dialogues to look up), followed by the other dialogues. Only 4-grams that
    occur in a query are included. The 4-grams that occur in exactly the same dialogues form one phrase. Each
    column is a phrase, so a copied sentence takes only one column.
    """

    has_phrase: sparse.csr_array  # (dialogues, phrases), 0 or 1
    gram_counts: Integers  # (phrases,): the number of 4-grams in each phrase

    @classmethod
    def build(cls, queries: Sequence[Dialogue], others: Sequence[Dialogue]) -> "PhraseTable":
        token_ids: dict[str, int] = defaultdict(itertools.count(1).__next__)
        query_chunks = list(_gram_chunks(queries, token_ids))
        vocabulary = _sorted_distinct(np.concatenate([grams for grams, _, _ in query_chunks]))

        blocks = []
        fingerprints = np.zeros(len(vocabulary), np.uint64)  # a hash of the rows that contain each 4-gram
        first_row = 0
        for grams, rows, size in itertools.chain(query_chunks, _gram_chunks(others, token_ids)):
            columns = np.searchsorted(vocabulary, grams).clip(max=len(vocabulary) - 1).astype(np.int32)
            known = vocabulary[columns] == grams
            columns, rows = columns[known], rows[known]
            np.add.at(fingerprints, columns, _scramble(rows.astype(np.uint64) + np.uint64(first_row + 1)))
            blocks.append((columns, rows, size))
            first_row += size
        del query_chunks, vocabulary

        # 4-grams with equal fingerprints form one phrase. The first of them, the leader, represents it.
        _, leaders, gram_counts = np.unique(fingerprints, return_index=True, return_counts=True)
        phrase_led_by = np.full(len(fingerprints), -1, np.int32)
        phrase_led_by[leaders] = np.arange(len(leaders))
        matrices = []
        while blocks:
            columns, rows, size = blocks.pop()
            phrases = phrase_led_by[columns]
            is_leader = phrases >= 0
            entries = (
                np.ones(is_leader.sum(), np.int8),
                (rows[is_leader].astype(np.int32), phrases[is_leader]),
            )
            matrices.append(sparse.csr_array(entries, shape=(size, len(leaders))))
        return cls(sparse.vstack(matrices[::-1], format="csr"), gram_counts.astype(np.int32))


def _gram_chunks(
    dialogues: Sequence[Dialogue], token_ids: dict[str, int]
) -> Iterator[tuple[Hashes, Integers, int]]:
    """Yield (hashes, rows, number of dialogues) for each chunk of dialogues.

    `hashes` has each dialogue's distinct 4-grams. `rows[i]` is the index in the chunk of hash i's dialogue.
    """
    for start in range(0, len(dialogues), _CHUNK):
        chunk = dialogues[start : start + _CHUNK]
        ids: list[int] = []
        lengths = []
        for dialogue in chunk:
            tokens = terms(dialogue)
            ids.extend(map(token_ids.__getitem__, tokens))
            ids.extend([0] * (GRAM_LENGTH - len(tokens)))  # pad a shorter dialogue to one 4-gram
            lengths.append(max(len(tokens), GRAM_LENGTH))

        words = np.array(ids, np.uint64)
        rows = np.repeat(np.arange(len(chunk), dtype=np.uint64), lengths)
        count = len(words) - GRAM_LENGTH + 1
        hashes = np.zeros(count, np.uint64)
        for offset in range(GRAM_LENGTH):
            hashes = _scramble(hashes + words[offset : offset + count] + np.uint64(1))
        within_one_dialogue = rows[:count] == rows[-count:]
        keys = _sorted_distinct((hashes << _ROW_BITS | rows[:count])[within_one_dialogue])
        yield keys >> np.uint64(_ROW_BITS), (keys & (_CHUNK - 1)).astype(np.int16), len(chunk)


def _sorted_distinct(values: Hashes) -> Hashes:
    """Return `np.unique(values)` by sorting in place. NumPy uses a hash table, which is far slower here."""
    values.sort()
    return values[np.concatenate([[True], values[1:] != values[:-1]])]


def _scramble(values: Hashes) -> Hashes:
    """Apply SplitMix64's finaliser. Unlike `hash`, it gives the same result in every process."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
