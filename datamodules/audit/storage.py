"""Dialogues as lines of JSON. A run stores its corpus in this format, and hashes the same lines."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

from datamodules.dialogue import Dialogue

# This key marks a stored dialogue whose first text is its grounding, such as a persona or a document.
_GROUNDING_FIRST = "has_persona"


def stored_lines(dialogues: Sequence[Dialogue], left_out: Sequence[str] = ()) -> Iterator[bytes]:
    """Yield a line for each dialogue, without the fields that are None or named in `left_out`."""
    names = [attribute.name for attribute in fields(Dialogue) if attribute.name not in left_out]
    for dialogue in dialogues:
        values = {name: value for name in names if (value := getattr(dialogue, name)) is not None}
        if dialogue.grounded:
            values = _with_grounding_first(dialogue, values)
        yield json.dumps(values, ensure_ascii=False, sort_keys=True).encode() + b"\n"


def _with_grounding_first(dialogue: Dialogue, values: dict[str, Any]) -> dict[str, Any]:
    """Return the fields to store, with the grounding as the first text.

    Example ids also count the grounding as text 0. Changing this format would change the corpus hashes.
    """
    line = {name: value for name, value in values.items() if name != "grounding"}
    line[_GROUNDING_FIRST] = True
    line["utterances"] = {language: dialogue.texts(language) for language in dialogue.utterances}
    for name, first in (("acts", 0), ("emotions", 0), ("roles", "system")):
        if name in line:
            line[name] = (first, *line[name])
    if "response_turns" in line:
        line["response_turns"] = [turn + 1 for turn in line["response_turns"]]
    return line


def stored_dialogue(line: bytes) -> Dialogue:
    """Read a line that `stored_lines` wrote."""
    values = json.loads(line)
    utterances = {language: tuple(text) for language, text in values.pop("utterances").items()}
    for name, value in values.items():
        if isinstance(value, list):
            values[name] = tuple(value)
    if not values.pop(_GROUNDING_FIRST, False):
        return Dialogue(utterances, **values)
    groundings = {language: texts[0] for language, texts in utterances.items()}
    distinct = set(groundings.values())
    values["grounding"] = distinct.pop() if len(distinct) == 1 else groundings
    for name in values.keys() & {"acts", "emotions", "roles"}:
        values[name] = values[name][1:]
    if "response_turns" in values:
        values["response_turns"] = tuple(turn - 1 for turn in values["response_turns"] if turn)
    return Dialogue({language: texts[1:] for language, texts in utterances.items()}, **values)
