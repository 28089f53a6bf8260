"""Capitals for the replies of a model that writes none, since their lack would give it away to a rater."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

_WORD = re.compile(r"[^\W\d_]+")
_SENTENCE_START = re.compile(r"(?:^|[.!?]\s)\W*(?=\w)")


def usual_capitals(texts: Iterable[str]) -> dict[str, str]:
    """By their lower case, the words that mostly have a capital inside a sentence, such as names."""
    forms: Counter[str] = Counter()
    for text in texts:
        starts = {found.end() for found in _SENTENCE_START.finditer(text)}
        forms.update(word[0] for word in _WORD.finditer(text) if word.start() not in starts)
    return {
        form.lower(): form
        for form in sorted(forms, key=lambda one: (forms[one], one))
        if forms[form] > forms[form.lower()]
    }


def with_capitals(text: str, usual: Mapping[str, str]) -> str:
    """A text that has a capital stays as it is."""
    if text != text.lower():
        return text
    starts = {found.end() for found in _SENTENCE_START.finditer(text)}
    return _WORD.sub(
        lambda word: usual.get(word[0], word[0].capitalize() if word.start() in starts else word[0]), text
    )
