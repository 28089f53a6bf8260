"""Dialogue files with DailyDialog's numeric topic, act and emotion labels, inline or in separate files."""

import re
from dataclasses import dataclass
from functools import lru_cache

from datamodules.corpora.eou import EOU, has_eou, split_lines
from datamodules.corpora.faults import check_same_length, warn_about_lines
from datamodules.corpora.sources import Source
from datamodules.dialogue import ACTS, EMOTIONS, TOPICS, Dialogue
from retort_core.errors import UserError
from retort_core.tables import unquoted

_LABEL_FIELDS = 3
_LABELS_WITHOUT_TABS = re.compile(r'(\d[,; "]+){4}\d"?$')
_TEXT_IS_KEPT = "The text is kept, and these labels are treated as unknown."


@dataclass(frozen=True)
class LabelFiles:
    topics: Source | None = None
    acts: Source | None = None
    emotions: Source | None = None


def read_with_inline_labels(source: Source, language: str) -> dict[int, Dialogue]:
    """Read lines of `text<TAB>topic<TAB>acts<TAB>emotions`, and return the dialogues by line number."""
    _check_is_dialogue_text(source)
    rows = {number: _split_fields(line) for number, line in source.nonblank_lines()}
    for number, (text, topic, *_) in rows.items():
        if not topic and _LABELS_WITHOUT_TABS.search(text[-200:]):
            raise source.error(number, "the labels must be separated from the text by tabs.")
    texts = ((number, fields[0]) for number, fields in rows.items())
    dialogues = {
        number: _labelled(language, utterances, *rows[number][1:])
        for number, utterances in split_lines(texts, source)
    }
    # A line with neither `__eou__` nor valid labels is probably a title or a header.
    titles = [number for number in _lines_with_bad_labels(dialogues) if not EOU.search(rows[number][0])]
    for number in titles:
        del dialogues[number]
    warn_about_lines(source, titles, "left out, because a dialogue needs __eou__ or labels.")
    warn_about_lines(
        source, _lines_with_bad_labels(dialogues), f"the labels do not fit the utterances. {_TEXT_IS_KEPT}"
    )
    return dialogues


def read_with_side_labels(source: Source, language: str, labels: LabelFiles) -> dict[int, Dialogue]:
    """Return the dialogues by line number, with the labels from the same line of each label file."""
    _check_is_dialogue_text(source)
    texts = list(split_lines(source.nonblank_lines(), source))
    files = (labels.topics, labels.acts, labels.emotions)
    columns: list[list[str | None]] = []
    for file in files:
        columns.append([line for _, line in file.nonblank_lines()] if file else [None] * len(texts))
        check_same_length(source, len(texts), file, len(columns[-1]))
    dialogues = {
        number: _labelled(language, utterances, *fields)
        for (number, utterances), *fields in zip(texts, *columns, strict=True)
    }
    names = ", ".join(file.name for file in files if file)
    warn_about_lines(
        source,
        _lines_with_bad_labels(dialogues),
        f"the labels in {names} do not fit the utterances. {_TEXT_IS_KEPT}",
    )
    return dialogues


def _check_is_dialogue_text(source: Source) -> None:
    if not has_eou(source):
        raise UserError(f"{source} holds no dialogues: its lines have no __eou__.")


def _split_fields(line: str) -> list[str]:
    """Return the text and the three label fields. Labels are taken from the right, as text may have tabs."""
    fields = line.rstrip().split("\t")
    labels: list[str] = []
    while len(fields) > 1 and len(labels) < _LABEL_FIELDS and not EOU.search(fields[-1]):
        labels.insert(0, fields.pop().strip(' "'))
    text = unquoted("\t".join(fields))  # a spreadsheet may have saved the file
    return [text, *labels, *[""] * (_LABEL_FIELDS - len(labels))]


def _labelled(language: str, utterances: tuple[str, ...], *fields: str | None) -> Dialogue:
    """Build a dialogue. `fields` are the raw topic, acts and emotions, or None where the corpus has none."""
    topic_field, acts_field, emotions_field = fields
    # The files count topics and acts from 1, and emotions from 0.
    topic = _label_index(topic_field or "", 1, len(TOPICS))
    acts = _one_per_turn(acts_field, 1, len(ACTS), len(utterances))
    emotions = _one_per_turn(emotions_field, 0, len(EMOTIONS), len(utterances))
    bad_topic = topic_field is not None and topic is None
    if (acts_field is not None and acts is None) or (emotions_field is not None and emotions is None):
        # When one list does not fit, the other may be misaligned too.
        return Dialogue({language: utterances}, topic, bad_labels=True)
    return Dialogue({language: utterances}, topic, acts, emotions, bad_labels=bad_topic)


def _one_per_turn(field: str | None, first_code: int, classes: int, turns: int) -> tuple[int, ...] | None:
    """Return the label indices in a field, or None unless it has one valid label for each turn."""
    indices = [_label_index(word, first_code, classes) for word in (field or "").split()]
    known = tuple(index for index in indices if index is not None)
    return known if len(known) == len(indices) == turns else None


@lru_cache(maxsize=256)
def _label_index(code: str, first_code: int, classes: int) -> int | None:
    """Return the label's index from 0, or None if `code` is invalid.

    A spreadsheet may have saved 3 as 3.0 or 3.00E+00.
    """
    try:
        return range(first_code, first_code + classes).index(float(code))  # type: ignore[arg-type]
    except ValueError:
        return None


def _lines_with_bad_labels(dialogues: dict[int, Dialogue]) -> list[int]:
    return [number for number, dialogue in dialogues.items() if dialogue.bad_labels]
