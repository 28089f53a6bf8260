"""A file of contexts to reply to: one on each line, so that line N of the replies answers line N."""

import json
from pathlib import Path

from datamodules.corpora.eou import EOU
from datamodules.corpora.sources import Source
from retort_core.errors import UserError
from retort_core.lines import read_lines


def read_contexts(path: Path) -> list[list[str]]:
    suffix = Source(path).suffix
    if suffix in (".csv", ".tsv"):
        raise UserError(f"{path} is a table. Give text with one context on each line, or JSON Lines.")
    lines = read_lines(path)
    while lines and not lines[-1].strip():
        lines.pop()
    if not lines:
        raise UserError(f"{path} holds no context.")
    contexts = []
    for number, line in enumerate(lines, start=1):
        where = f"{path}, line {number}"
        parts = _from_json(line, where) if suffix in (".jsonl", ".json") and line.strip() else EOU.split(line)
        if not (context := [part.strip() for part in parts if part.strip()]):
            raise UserError(f"{where} is blank. Remove it, so that the replies line up with the contexts.")
        contexts.append(context)
    return contexts


def _from_json(line: str, where: str) -> list[str]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not one whole JSON value: {error}.") from error
    value = value.get("context") if isinstance(value, dict) else value
    value = EOU.split(value) if isinstance(value, str) else value
    if not isinstance(value, list) or not all(isinstance(part, str) for part in value):
        raise UserError(f'{where} must be a list of utterances, or an object with one under "context".')
    try:
        "".join(value).encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where} holds half of an escaped character.") from error
    return value
