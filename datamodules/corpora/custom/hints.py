"""Settings to offer for a file that was refused, guessed from its first lines or records."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from datamodules.corpora.custom.parlai import NUMBERED
from datamodules.corpora.custom.values import has_words, list_in
from datamodules.corpora.sources import split_in_name

Settings = dict[str, str]

_SEPARATORS = {
    "tab": "\t",
    **{own: own for own in ("__eot__", "|||", "</s>", "<eos>", "[SEP]", "<|endoftext|>")},
}
_DIALOGUE_WORDS = re.compile("dialog|conv|chat|turn|utter|messag|log", re.IGNORECASE)
_SPEAKER_WORDS = re.compile("speaker|author|sender|who|agent|character", re.IGNORECASE)


def for_lines(lines: Sequence[str]) -> Iterator[Settings]:
    filled = [line for line in lines if line.strip()]
    if all(map(NUMBERED.fullmatch, filled)):
        yield {"format": "convai2"}
    if all(re.search(r"(^|\t)(text|labels):", line) for line in filled):
        yield {"format": "parlai"}
    for name, separator in _SEPARATORS.items():
        if 2 * sum(separator in line for line in filled) > len(filled):
            yield {"separator": name}


def for_records(records: Sequence[Any]) -> Iterator[Settings]:
    rows = [record for record in records if isinstance(record, dict)]
    if not rows:
        return
    columns = {name: [row.get(name) for row in rows] for name in rows[0]}
    lists = {name: items for name, values in columns.items() if has_words(items := list_in(values[0]))}
    for name in sorted(lists, key=lambda own: (not _DIALOGUE_WORDS.search(own), -len(str(lists[own])))):
        yield from _for_list(name, lists[name] or [])
    yield from _for_columns({name: values for name, values in columns.items() if name not in lists})


def _for_list(name: str, items: list[Any]) -> Iterator[Settings]:
    path = name if name.isidentifier() and name.isascii() else f'"{name}"'
    if isinstance(items[0], list):
        yield {"select": path if split_in_name(name.lower()) else f"{path}[]"}
        return
    yield {"messages_key": name}
    if isinstance(items[0], dict):
        fields = {key: [item.get(key) for item in items if isinstance(item, dict)] for key in items[0]}
        for text in _by_wordiness(fields)[:1]:
            yield {"messages_key": name, "text_column": text, **_speaker(fields)}
        yield {"select": path}


def _for_columns(columns: dict[str, list[Any]]) -> Iterator[Settings]:
    texts = _by_wordiness(columns)
    runs = {name: [value for value, _ in groupby(map(str, values))] for name, values in columns.items()}
    ids = [
        name
        for name, own in runs.items()
        if name not in texts[:1] and 1 < len(set(own)) == len(own) <= len(columns[name]) / 2
    ]
    for name in sorted(ids, key=lambda own: (-len(runs[own]), not _DIALOGUE_WORDS.search(own)))[:1]:
        for text in texts[:1]:
            yield {"dialogue_column": name, "text_column": text, **_speaker(columns)}
    if len(texts) > 1:
        context, response = (name for name in columns if name in texts[:2])
        yield {"context_column": context, "response_column": response}
    for text in texts[:1]:
        yield from ({"text_column": text, **own} for own in for_lines(list(map(str, columns[text]))))


def _by_wordiness(columns: dict[str, list[Any]]) -> list[str]:
    """The columns of text. What a column repeats counts once, since utterances differ and labels do not."""
    sizes = {
        name: sum(map(len, {value for value in values if isinstance(value, str) and has_words(value)}))
        for name, values in columns.items()
    }
    return sorted(filter(sizes.__getitem__, sizes), key=lambda name: -sizes[name])


def _speaker(columns: dict[str, list[Any]]) -> Settings:
    name = next(filter(_SPEAKER_WORDS.search, columns), None)
    return {"speaker_column": name} if name else {}
