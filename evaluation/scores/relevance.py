"""`f1_gain`: the word overlap between a reply and its reference, above what chance would give."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_matrix

from evaluation.counts import reply_words
from evaluation.metric import Metric, Replies
from retort_core.text import word_tokens

OTHER_REFERENCES = 32  # how many other examples' references estimate a reply's chance overlap


class F1Gain(Metric):
    """A reply's word F1 against its reference, minus its mean F1 against other dialogues' references.

    Common words overlap with every reference, so a reply that ignores its context scores 0 on average.
    """

    title, value_range = "F1-gain", (-100, 100)

    def applies(self, replies: Replies) -> bool:
        return len(replies.dialogues) > 1

    def counts(self, replies: Replies) -> np.ndarray:
        """Return two columns: each reply's gain, and whether that reply counts towards the mean."""
        scorer = _WordF1(replies)
        dialogues = np.unique([row.dialogue for row in replies], return_inverse=True)[1]
        partners = _chance_partners(len(replies))
        is_other = dialogues[partners] != dialogues
        others = is_other.sum(axis=0)
        chance = (np.array([scorer.against(row) for row in partners]) * is_other).sum(axis=0)
        gains = scorer.against(np.arange(len(replies))) - chance / np.maximum(others, 1)
        # If one dialogue holds nearly all of the examples, a reply may get no partner from another dialogue.
        return np.column_stack([gains * (others > 0), others > 0])


def _chance_partners(count: int) -> np.ndarray:
    """Choose each reply's partners: the other examples whose references estimate its chance overlap.

    Column i holds the indices of reply i's partners, and each row is a permutation. If all replies had the
    same partners, the sampling error would shift every score in the same direction.
    """
    order = np.random.default_rng(0).permutation(count)
    shifts = np.arange(1, min(count, OTHER_REFERENCES + 1))
    return order[(np.argsort(order) + shifts[:, None]) % count]


class _WordF1:
    """A vectorised scorer of word F1, which can pair each reply with the references of any example."""

    def __init__(self, replies: Replies) -> None:
        references = [[word_tokens(text) for text in row.references] for row in replies]
        max_references = max(map(len, references))
        # Repeating an example's last reference leaves its best F1 unchanged.
        padded = [
            texts[min(index, len(texts) - 1)] for index in range(max_references) for texts in references
        ]
        self.count = len(replies)
        self.words = _word_matrix([*(reply_words(row.prediction) for row in replies), *padded])
        self.replies, self.lengths = self.words[: self.count], np.diff(self.words.indptr)

    def against(self, examples: np.ndarray) -> np.ndarray:
        """Return the F1 of each reply i against the best reference of example `examples[i]`."""
        best = np.zeros(self.count)
        for start in range(self.count, len(self.lengths), self.count):
            shared = np.diff(self.replies.multiply(self.words[start + examples]).indptr)
            total = self.lengths[: self.count] + self.lengths[start + examples]
            best = np.maximum(best, 200 * shared / np.maximum(total, 1))
        return best


def _word_matrix(texts: Sequence[Sequence[str]]) -> csr_matrix:
    """Return a binary row for each text, with a column for a word's first use, second use and so on.

    The product of two rows then counts a shared word only as often as it occurs in both texts.
    """
    columns: dict[tuple[str, int], int] = {}
    indices = [
        columns.setdefault((word, repeat), len(columns))
        for words in texts
        for word, count in Counter(words).items()
        for repeat in range(count)
    ]
    starts = np.cumsum([0, *map(len, texts)])
    matrix = csr_matrix(
        (np.ones(len(indices), dtype=np.int8), indices, starts), (len(texts), len(columns) + 1)
    )
    return matrix.sorted_indices()
