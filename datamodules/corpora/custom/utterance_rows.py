"""Grouping of records that each have one utterance into conversations."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

from datamodules.corpora.custom.layouts import Layout
from datamodules.corpora.custom.message_fields import MessageReader
from datamodules.corpora.custom.messages import Conversation, Message
from datamodules.corpora.custom.options import NO_COLUMN
from datamodules.corpora.custom.values import BadRecord, Fields, id_of, list_in, number_of, shown
from datamodules.corpora.sources import Source


class UtteranceRows:
    """A collector that makes one conversation per dialogue id, even if its rows are not adjacent.

    Messages are sorted by turn number if there is one, and otherwise keep the order of the rows.
    """

    def __init__(self, source: Source, reader: MessageReader) -> None:
        self.source, self.reader, self.options = source, reader, reader.options
        self._messages_by_dialogue: dict[str, list[Message]] = defaultdict(list)
        self._groundings: dict[str, str] = {}  # each dialogue's persona or document
        self._previous = ("", 0)  # the last row's dialogue id and section
        # The line numbers of each block of rows whose id appeared earlier.
        self._returns: list[list[int]] = []
        self._is_returning = self.has_parents = self.has_begun = False

    def add(self, line: int, row: Fields, layout: Layout, section: int, grounding: str, group: str) -> None:
        """Store one row.

        `section` is the number of repeated headers above the row. `grounding` is text that the model reads
        first, such as a persona. Dialogues with the same `group` stay in one split.
        """
        parts = [id_of(row[name]) for name in layout.dialogue_id]
        if "" in parts:
            raise BadRecord(f"the {layout.dialogue_id[parts.index('')]} cell is empty")
        dialogue_id = "\t".join(parts)
        self.has_begun = True
        self.has_parents |= bool(layout.parent)
        if self._previous != (dialogue_id, section):
            self._previous = (dialogue_id, section)
            is_ordered = layout.turn or layout.time or layout.parent or self.options.turn_column == NO_COLUMN
            self._is_returning = dialogue_id in self._messages_by_dialogue and not is_ordered
            if self._is_returning:
                self._returns.append([])
        if self._is_returning:
            self._returns[-1].append(line)
        if isinstance(text := row.get(layout.text), str) and text[:1] == "[" and _are_spans(list_in(text)):
            row = row | {layout.text: list_in(text)}
        if (turn := number_of(row[layout.turn]) if layout.turn and parts else 0.0) is None:
            raise BadRecord(
                f"the {layout.turn} cell must be a number that orders the dialogue, not "
                f"{shown(row[layout.turn])}. Correct it, or set data.turn_column=none to keep the rows' order"
            )
        for message in self.reader.of_object(line, row, layout):
            message.turn, message.group = turn, group
            self._messages_by_dialogue[dialogue_id].append(message)
            if grounding and parts:
                self._groundings.setdefault(dialogue_id, grounding)
            elif grounding:  # these rows have many dialogues, so the grounding is stored per message
                message.place = message.place._replace(grounding=grounding)

    def conversations(self) -> Iterator[Conversation]:
        # In interleaved chats, an id reappears one row at a time. If ids restart, it reappears in blocks.
        blocks = [lines for lines in self._returns if len(lines) > 1]
        if 2 * len(blocks) > len(self._returns):
            raise self.source.error(
                blocks[0][0],
                "an earlier dialogue's id appears again here. If the ids restart, add a second column, as "
                "in data.dialogue_column=episode,scene. If these rows continue that dialogue, set "
                "data.turn_column=none.",
            )
        for name in list(self._messages_by_dialogue):
            messages = self._messages_by_dialogue.pop(name)
            line, group, seen = messages[0].line, messages[0].group, set()
            # Adjacent rows may share a turn number. If they are not adjacent, two dialogues may share an id.
            for previous, current in () if self.has_parents else pairwise(messages):
                seen.add(previous.turn)
                if current.turn != previous.turn and current.turn in seen:
                    raise self.source.error(
                        current.line, f"dialogue {name} already has a turn {current.turn:g}."
                    )
            messages.sort(key=lambda message: message.turn)
            if len(messages) == 1 and not messages[0].speaker:  # the row may be a whole dialogue
                items = self.reader.turns_in(messages[0].text) or []
                if len(items) > 1 and all(isinstance(item, str | tuple) for item in items):
                    messages = [replace(turn, group=group) for turn in self.reader.messages(line, items)]
            if name:
                yield Conversation(line, messages, self._groundings.get(name, ""), has_id=True)
            elif not self.options.pause:
                yield Conversation(line, messages, is_tree=True, is_whole_file=True)
            else:  # chat exports have one folder per channel, and channels overlap in time
                for _, (*chat,) in groupby(
                    messages, lambda message: self.source.locate(message.line)[0].folder
                ):
                    yield Conversation(chat[0].line, chat, is_whole_file=True)


def _are_spans(items: list[Any] | None) -> bool:
    """Return whether the items are the rich-text spans of a message, and not JSON that the message quotes."""
    kinds = [str(item.get("type")) if isinstance(item, dict) else None for item in items or ()]
    has_span = any(isinstance(item, dict) and {"type", "text"} <= item.keys() for item in items or ())
    return has_span and not {None, "text", "plain"}.isdisjoint(kinds)
