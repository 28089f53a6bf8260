"""Gathers records of one utterance each into conversations."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from datamodules.corpora.custom.conversations import Conversation, Message
from datamodules.corpora.custom.layouts import Layout
from datamodules.corpora.custom.values import BadRecord, list_in, text_of
from datamodules.corpora.faults import warn_about_lines
from datamodules.corpora.file_formats import Record
from datamodules.corpora.sources import Source
from retort_core.errors import UserError


class UtteranceRows:
    """One conversation per dialogue id, wherever its rows are, in turn order or else in the rows' order."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._groups: dict[str, list[tuple[float, Message]]] = {}
        self._personas: dict[str, str] = {}
        self._previous = ("", 0)
        self._returns: list[int] = []

    def add(
        self, record: Record, row: dict[str, Any], layout: Layout, message: Message, persona: str
    ) -> None:
        parts = [text_of(row[name]).strip() for name in layout.dialogue_id]
        if "" in parts:
            raise BadRecord(f"the {layout.dialogue_id[parts.index('')]} cell is empty")
        dialogue_id = "\t".join(parts)
        # Turn numbers show by themselves whether two dialogues share an id.
        if (
            not layout.turn
            and dialogue_id in self._groups
            and self._previous != (dialogue_id, record.section)
        ):
            self._returns.append(record.line)
        self._previous = (dialogue_id, record.section)
        if persona:
            self._personas.setdefault(dialogue_id, persona)
        turn = _turn(row[layout.turn], layout.turn) if layout.turn else 0.0
        self._groups.setdefault(dialogue_id, []).append((turn, message))

    def conversations(self) -> Iterator[Conversation]:
        for dialogue_id in list(self._groups):
            turns = self._groups.pop(dialogue_id)
            self._refuse_repeated_turns(dialogue_id, turns)
            first, ordered = turns[0][1], [message for _, message in sorted(turns, key=lambda own: own[0])]
            items = list_in(first.text) if len(turns) == 1 else None
            if items and all(isinstance(item, str) for item in items):  # the row is a whole dialogue
                ordered = [Message(first.line, item) for item in items]
            yield Conversation(first.line, ordered).with_persona(self._personas.get(dialogue_id, ""))
        warn_about_lines(
            self.source,
            self._returns,
            "an earlier dialogue's id returns here, and the rows join that dialogue. If the ids start again, "
            "name a second column too, as in data.dialogue_column=episode,scene.",
        )

    def _refuse_repeated_turns(self, dialogue_id: str, turns: list[tuple[float, Message]]) -> None:
        # Equal numbers in a row are one exchange; apart, they suggest two dialogues under one id.
        seen = {turns[0][0]}
        for (previous, _), (turn, message) in pairwise(turns):
            if turn != previous and turn in seen:
                raise UserError(
                    f"{self.source.at(message.line)}: dialogue {dialogue_id} already has a turn {turn:g}."
                )
            seen.add(turn)


def _turn(value: Any, column: str) -> float:
    try:
        turn = float(str(value).replace(",", "."))
    except ValueError:
        turn = math.nan
    if not math.isfinite(turn):
        raise BadRecord(
            f"the {column} cell must be a number that orders the dialogue, not {str(value)[:40]!r}. "
            "Mend it, or rename the column to keep the rows' order"
        )
    return turn
