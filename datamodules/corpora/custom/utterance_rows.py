"""Assembly of conversations from a file that has one utterance per row."""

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
        # A block is a run of adjacent rows with one dialogue id. These are the line numbers of each block
        # whose id appeared earlier, if no column orders the rows.
        self._repeated_blocks: list[list[int]] = []
        self._in_repeated_block = self.has_parents = self.has_rows = False

    def add(self, line: int, row: Fields, layout: Layout, section: int, grounding: str, group: str) -> None:
        """Store one row.

        `section` is the number of repeated headers above the row. `grounding` is text that the model reads
        first, such as a persona. Dialogues with the same `group` stay in one split.
        """
        id_cells = [id_of(row[name]) for name in layout.dialogue_id]
        if "" in id_cells:
            raise BadRecord(f"the {layout.dialogue_id[id_cells.index('')]} cell is empty")
        dialogue_id = "\t".join(id_cells)
        self.has_rows = True
        self.has_parents |= bool(layout.parent)
        if self._previous != (dialogue_id, section):
            self._previous = (dialogue_id, section)
            is_ordered = layout.turn or layout.time or layout.parent or self.options.turn_column == NO_COLUMN
            self._in_repeated_block = dialogue_id in self._messages_by_dialogue and not is_ordered
            if self._in_repeated_block:
                self._repeated_blocks.append([])
        if self._in_repeated_block:
            self._repeated_blocks[-1].append(line)
        if isinstance(text := row.get(layout.text), str) and text[:1] == "[" and _are_spans(list_in(text)):
            row = row | {layout.text: list_in(text)}
        if (turn := number_of(row[layout.turn]) if layout.turn and id_cells else 0.0) is None:
            raise BadRecord(
                f"the {layout.turn} cell must be a number that orders the dialogue, not "
                f"{shown(row[layout.turn])}. Correct it, or set data.turn_column=none to keep the rows' order"
            )
        for message in self.reader.of_object(line, row, layout):
            message.turn, message.group = turn, group
            self._messages_by_dialogue[dialogue_id].append(message)
            if grounding and id_cells:
                self._groundings.setdefault(dialogue_id, grounding)
            elif grounding:  # rows without an id may span many dialogues, so each message keeps its grounding
                message.place = message.place._replace(grounding=grounding)

    def conversations(self) -> Iterator[Conversation]:
        # An id that reappears for single rows suggests interleaved chats, which are fine. If most repeated
        # blocks are longer, the numbering has probably restarted, so different dialogues share an id.
        long_blocks = [lines for lines in self._repeated_blocks if len(lines) > 1]
        if 2 * len(long_blocks) > len(self._repeated_blocks):
            raise self.source.error(
                long_blocks[0][0],
                "an earlier dialogue's id appears again here. If the ids restart, add a second column, as "
                "in data.dialogue_column=episode,scene. If these rows continue that dialogue, set "
                "data.turn_column=none.",
            )
        for dialogue_id in list(self._messages_by_dialogue):
            messages = self._messages_by_dialogue.pop(dialogue_id)
            line, group, seen = messages[0].line, messages[0].group, set()
            # Consecutive messages may share a turn number. A later repeat suggests two dialogues with one id.
            for previous, current in () if self.has_parents else pairwise(messages):
                seen.add(previous.turn)
                if current.turn != previous.turn and current.turn in seen:
                    raise self.source.error(
                        current.line, f"dialogue {dialogue_id} already has a turn {current.turn:g}."
                    )
            messages.sort(key=lambda message: message.turn)
            if len(messages) == 1 and not messages[0].speaker:  # the row may be a whole dialogue
                items = self.reader.turns_in(messages[0].text) or []
                if len(items) > 1 and all(isinstance(item, str | tuple) for item in items):
                    messages = [replace(turn, group=group) for turn in self.reader.messages(line, items)]
            if dialogue_id:
                yield Conversation(line, messages, self._groundings.get(dialogue_id, ""), has_id=True)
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
