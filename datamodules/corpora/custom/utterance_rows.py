"""Gathers records of one utterance each into conversations."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter
from typing import Any

from datamodules.corpora.custom.layouts import Layout
from datamodules.corpora.custom.message_fields import MessageReader
from datamodules.corpora.custom.messages import Conversation, Message
from datamodules.corpora.custom.options import NO_COLUMN
from datamodules.corpora.custom.values import BadRecord, id_of, list_in, number_of, shown
from datamodules.corpora.file_formats import Record
from datamodules.corpora.sources import Source
from retort_core.errors import UserError


@dataclass(slots=True)
class _Group:
    grounding: str = ""
    messages: list[Message] = field(default_factory=list)
    turns: list[float] = field(default_factory=list)


class UtteranceRows:
    """One conversation per dialogue id, wherever its rows are, in turn order or else in the rows' order."""

    def __init__(self, source: Source, reader: MessageReader) -> None:
        self.source, self.reader, self.options = source, reader, reader.options
        self._groups: dict[str, _Group] = {}
        self._previous = ("", 0)
        self._returns: list[list[int]] = []  # the lines of each run of rows whose id has come before
        self._is_returning = False
        self.has_parents = False

    def add(self, record: Record, row: dict[str, Any], layout: Layout, grounding: str) -> None:
        parts = [id_of(row[name]) for name in layout.dialogue_id]
        if "" in parts:
            raise BadRecord(f"the {layout.dialogue_id[parts.index('')]} cell is empty")
        dialogue_id = "\t".join(parts)
        self.has_parents |= bool(layout.parent)
        if self._previous != (dialogue_id, record.section):
            self._previous = (dialogue_id, record.section)
            is_ordered = layout.turn or layout.time or layout.parent or self.options.turn_column == NO_COLUMN
            self._is_returning = dialogue_id in self._groups and not is_ordered
            if self._is_returning:
                self._returns.append([])
        if self._is_returning:
            self._returns[-1].append(record.line)
        if (group := self._groups.get(dialogue_id)) is None:
            group = self._groups[dialogue_id] = _Group()
        if isinstance(text := row[layout.text or ""], str) and text[:1] == "[" and _are_spans(list_in(text)):
            row = row | {layout.text or "": list_in(text)}
        turn = _turn(row[layout.turn], layout.turn) if layout.turn and parts else 0.0
        for message in self.reader.of_object(record.line, row, layout):
            group.messages.append(message)
            group.turns.append(turn)
            if grounding and not parts:  # these rows hold many dialogues, so each keeps its own
                message.place = message.place._replace(grounding=grounding)
        if grounding and parts:
            group.grounding = group.grounding or grounding

    def conversations(self) -> Iterator[Conversation]:
        # Chats that run side by side return a row at a time. Numbering that starts again returns in blocks.
        blocks = [lines for lines in self._returns if len(lines) > 1]
        if 2 * len(blocks) > len(self._returns):
            raise UserError(
                f"{self.source.at(blocks[0][0])}: an earlier dialogue's id returns here. If the ids start "
                "again, name a second column too, as in data.dialogue_column=episode,scene. If these rows "
                "continue that dialogue, set data.turn_column=none."
            )
        for dialogue_id in list(self._groups):
            group = self._groups.pop(dialogue_id)
            messages, line = group.messages, group.messages[0].line
            if any(group.turns):
                numbered = list(zip(group.turns, messages, strict=True))
                if not self.has_parents:
                    self._refuse_repeated_turns(dialogue_id, numbered)
                messages = [message for _, message in sorted(numbered, key=itemgetter(0))]
            if len(messages) == 1 and not messages[0].speaker:  # the row may be a whole dialogue
                items = self.reader.turns_in(messages[0].text) or []
                if len(items) > 1 and all(isinstance(item, str | Message) for item in items):
                    messages = self.reader.messages(line, items)
            if dialogue_id:
                yield Conversation(line, messages, group.grounding, has_id=True)
            else:
                yield Conversation(line, messages, is_tree=not self.options.pause, is_whole_file=True)

    def _refuse_repeated_turns(self, dialogue_id: str, turns: list[tuple[float, Message]]) -> None:
        # Equal numbers in a row are one exchange; apart, they suggest two dialogues under one id.
        seen = {turns[0][0]}
        for (previous, _), (turn, message) in pairwise(turns):
            if turn != previous and turn in seen:
                raise UserError(
                    f"{self.source.at(message.line)}: dialogue {dialogue_id} already has a turn {turn:g}."
                )
            seen.add(turn)


def _are_spans(items: list[Any] | None) -> bool:
    """As opposed to a message that only quotes some JSON."""
    kinds = [str(item.get("type")) if isinstance(item, dict) else None for item in items or ()]
    has_span = any(isinstance(item, dict) and {"type", "text"} <= item.keys() for item in items or ())
    return has_span and not {None, "text", "plain"}.isdisjoint(kinds)


def _turn(value: Any, column: str) -> float:
    if (turn := number_of(value)) is None:
        raise BadRecord(
            f"the {column} cell must be a number that orders the dialogue, not {shown(value)}. "
            "Mend it, or set data.turn_column=none to keep the rows' order"
        )
    return turn
