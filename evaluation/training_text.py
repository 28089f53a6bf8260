"""What metrics may ask about the training split: whether it has a reply, and what language a reply is in."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from retort_core.text import letter_tokens, spelling

_LINES_PER_LANGUAGE = 5000
# A reply such as "No." or a name fits several languages. Another must be this much likelier, as a logarithm.
_MARGIN = 10


class TrainingText:
    def __init__(self, by_language: Mapping[str, Collection[str]]) -> None:
        """The responses of each language, or the contexts of one that has none."""
        self.by_language = by_language
        self._spellings: dict[str, set[str]] = {}

    def has(self, reply: str, language: str) -> bool:
        if language not in self._spellings:
            self._spellings[language] = set(map(spelling, self.by_language[language]))
        return spelling(reply) in self._spellings[language]

    def in_another_language(self, replies: Sequence[str], language: str) -> np.ndarray:
        """By naive Bayes over character n-grams. It knows only the languages of the training text."""
        likelihoods = self._identifier[-1].predict_joint_log_proba(self._identifier[0].transform(replies))
        own = likelihoods[:, list(self._identifier.classes_).index(language)]
        return likelihoods.max(axis=1) > own + _MARGIN

    @cached_property
    def _identifier(self) -> Any:
        from sklearn.feature_extraction.text import CountVectorizer  # a second that most runs need not spend
        from sklearn.naive_bayes import MultinomialNB
        from sklearn.pipeline import make_pipeline

        lines, languages = [], []
        for language, texts in self.by_language.items():
            sample = sorted(texts)[:: 1 + len(texts) // _LINES_PER_LANGUAGE]
            lines += sample
            languages += [language] * len(sample)
        grams = CountVectorizer(analyzer="char_wb", ngram_range=(1, 3), preprocessor=_words)
        return make_pipeline(grams, MultinomialNB(alpha=0.1, fit_prior=False)).fit(lines, languages)


def _words(text: str) -> str:
    """Leave out numbers, which would mark a language if only its training text had digits."""
    return " ".join(token for token in letter_tokens(text) if not token.isdigit())
