"""Text with one dialogue per line, whose utterances are ended or separated by `__eou__`."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from datamodules.corpora.faults import check_turn_count, warn_about_lines
from datamodules.corpora.sources import Source
from datamodules.dialogue import Dialogue
from retort_core.errors import UserError

EOU = re.compile("__eou__", re.IGNORECASE)
_LINES_SNIFFED = 50


def has_eou(source: Source) -> bool:
    return any(EOU.search(line) for _, line in islice(source.filled_lines(), _LINES_SNIFFED))


def split_lines(lines: Iterable[tuple[int, str]], source: Source) -> Iterator[tuple[int, tuple[str, ...]]]:
    """The utterances of each numbered line."""
    with_gaps = []
    for number, line in lines:
        parts = [part.strip() for part in EOU.split(line)]
        if not parts[-1]:
            parts.pop()
        utterances = tuple(filter(None, parts))
        if not utterances:
            raise UserError(f"{source}, line {number}: this dialogue has no text.")
        if len(utterances) < len(parts):
            with_gaps.append(number)
        check_turn_count(len(utterances), source, number)
        yield number, utterances
    warn_about_lines(source, with_gaps, "empty utterances were left out.")


def read_eou(source: Source, language: str) -> Iterator[Dialogue]:
    """The dialogues of a file that no other file is aligned with."""
    unmarked = []

    def marked_lines() -> Iterator[tuple[int, str]]:
        for number, line in source.filled_lines():
            if EOU.search(line):
                yield number, line
            else:
                unmarked.append(number)

    for _, utterances in split_lines(marked_lines(), source):
        yield Dialogue({language: utterances})
    warn_about_lines(source, unmarked, "left out, since a line without __eou__ is no dialogue.")


def split_context(text: str) -> list[str]:
    """The utterances of a cell that holds a response's context."""
    return [part for part in EOU.split(text) if part.strip()] or [""]
