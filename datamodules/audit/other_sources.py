"""Leaks from dialogues that a system has seen besides its training split."""

from collections.abc import Sequence

from datamodules.audit.overlap import find_overlaps
from datamodules.audit.paraphrases import PARAPHRASE_COSINE, find_paraphrases
from datamodules.audit.terms import audit_language, read_in
from datamodules.dialogue import Dialogue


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
