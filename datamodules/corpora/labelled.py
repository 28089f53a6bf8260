"""Files of dialogues with DailyDialog's topic, act and emotion numbers, inline or in side files."""

import re
from dataclasses import dataclass

from datamodules.corpora.eou import EOU, has_eou, split_lines
from datamodules.corpora.faults import check_same_length, warn_about_lines
from datamodules.corpora.sources import Source
from datamodules.dialogue import ACTS, EMOTIONS, TOPICS, Dialogue
from retort_core.errors import UserError

# The files count topics and acts from 1, and emotions from 0.
_TOPIC_CODES = {str(index + 1): index for index in range(len(TOPICS))}
_ACT_CODES = {str(index + 1): index for index in range(len(ACTS))}
_EMOTION_CODES = {str(index): index for index in range(len(EMOTIONS))}
_LABEL_FIELDS = 3
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"')
_LABELS_WITHOUT_TABS = re.compile(r'(\d[,; "]+){4}\d"?$')
_KEPT = "The text is kept, and these labels count as unknown."


@dataclass(frozen=True)
class LabelFiles:
    topics: Source | None = None
    acts: Source | None = None
    emotions: Source | None = None


def read_with_inline_labels(source: Source, language: str) -> dict[int, Dialogue]:
    """Dialogues by line number, from lines of `text<TAB>topic<TAB>acts<TAB>emotions`."""
    _check_is_dialogue_text(source)
    rows = {number: _split_fields(line) for number, line in source.filled_lines()}
    for number, (text, topic, *_) in rows.items():
        if not topic and _LABELS_WITHOUT_TABS.search(text[-200:]):
            raise UserError(f"{source}, line {number}: the labels must be separated from the text by tabs.")
    texts = ((number, fields[0]) for number, fields in rows.items())
    dialogues = {
        number: _labelled(language, utterances, *rows[number][1:])
        for number, utterances in split_lines(texts, source)
    }
    warn_about_lines(source, _faulty(dialogues), f"the labels do not fit the utterances. {_KEPT}")
    return dialogues


def read_with_side_labels(source: Source, language: str, labels: LabelFiles) -> dict[int, Dialogue]:
    """Dialogues by line number, with the labels on the same line of whichever side files there are."""
    _check_is_dialogue_text(source)
    texts = list(split_lines(source.filled_lines(), source))
    files = (labels.topics, labels.acts, labels.emotions)
    columns: list[list[str | None]] = []
    for file in files:
        columns.append([line for _, line in file.filled_lines()] if file else [None] * len(texts))
        check_same_length(source, len(texts), file, len(columns[-1]))
    dialogues = {
        number: _labelled(language, utterances, *fields)
        for (number, utterances), *fields in zip(texts, *columns, strict=True)
    }
    names = ", ".join(file.name for file in files if file)
    warn_about_lines(source, _faulty(dialogues), f"the labels in {names} do not fit the utterances. {_KEPT}")
    return dialogues


def _check_is_dialogue_text(source: Source) -> None:
    if not has_eou(source):
        raise UserError(f"{source} holds no dialogues: its lines have no __eou__.")


def _split_fields(line: str) -> list[str]:
    """Text and the three label fields. An utterance may hold a tab, so labels are taken from the right."""
    fields = line.rstrip().split("\t")
    labels: list[str] = []
    while len(fields) > 1 and len(labels) < _LABEL_FIELDS and not EOU.search(fields[-1]):
        labels.insert(0, fields.pop().strip(' "'))
    text = "\t".join(fields)
    if quoted := _QUOTED_CELL.fullmatch(text):  # a spreadsheet saved the file
        text = quoted[1].replace('""', '"')
    return [text, *labels, *[""] * (_LABEL_FIELDS - len(labels))]


def _labelled(language: str, utterances: tuple[str, ...], *fields: str | None) -> Dialogue:
    """`fields` are the topic, acts and emotions as written, each None if the corpus has no such label."""
    topic_field, acts_field, emotions_field = fields
    topic = _TOPIC_CODES.get((topic_field or "").strip())
    acts = _one_per_turn(acts_field, _ACT_CODES, len(utterances))
    emotions = _one_per_turn(emotions_field, _EMOTION_CODES, len(utterances))
    bad_topic = topic_field is not None and topic is None
    if (acts_field is not None and acts is None) or (emotions_field is not None and emotions is None):
        # When one list does not fit, the other may be misaligned too.
        return Dialogue({language: utterances}, topic, bad_labels=True)
    return Dialogue({language: utterances}, topic, acts, emotions, bad_labels=bad_topic)


def _one_per_turn(field: str | None, codes: dict[str, int], turns: int) -> tuple[int, ...] | None:
    words = (field or "").split()
    if len(words) != turns or not all(word in codes for word in words):
        return None
    return tuple(codes[word] for word in words)


def _faulty(dialogues: dict[int, Dialogue]) -> list[int]:
    return [number for number, dialogue in dialogues.items() if dialogue.bad_labels]
