"""The training split's text, for detecting verbatim replies and replies in the wrong language."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from retort_core.text import letter_tokens, spelling

_LINES_PER_LANGUAGE = 5000
# A reply such as "No." or a name fits several languages. So a reply counts as being in another language only
# if that language's log-likelihood is higher by this margin.
_MARGIN = 10


class TrainingText:
    def __init__(self, by_language: Mapping[str, Collection[str]]) -> None:
        """`by_language` has each language's training responses, or context utterances if it has none."""
        self.by_language = by_language
        self._normalised_texts: dict[str, set[str]] = {}

    def has(self, reply: str, language: str) -> bool:
        """Return whether the reply occurs in this language's training text, ignoring spacing and case."""
        if language not in self._normalised_texts:
            self._normalised_texts[language] = set(map(spelling, self.by_language[language]))
        return spelling(reply) in self._normalised_texts[language]

    def in_another_language(self, replies: Sequence[str], language: str) -> np.ndarray:
        """Return whether each reply is in another of the training text's languages.

        The classifier is naive Bayes over character n-grams.
        """
        likelihoods = self._classifier[-1].predict_joint_log_proba(self._classifier[0].transform(replies))
        expected = likelihoods[:, list(self._classifier.classes_).index(language)]
        return likelihoods.max(axis=1) > expected + _MARGIN

    @cached_property
    def _classifier(self) -> Any:
        from sklearn.feature_extraction.text import CountVectorizer  # imported late: it takes a second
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
    """Return the words without numbers, which would be a false cue if only one language's text had any."""
    return " ".join(token for token in letter_tokens(text) if not token.isdigit())
