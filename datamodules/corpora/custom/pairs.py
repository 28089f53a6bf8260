"""Records with a context and one response: plain pairs, labelled pairs and preferences."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from datamodules.corpora.custom.layouts import Layout
from datamodules.corpora.custom.message_fields import MessageReader
from datamodules.corpora.custom.messages import Conversation, Message
from datamodules.corpora.custom.values import BadRecord, list_in, number_of, shown, structure_in, text_of


class PairReader:
    def __init__(self, reader: MessageReader) -> None:
        self.reader = reader
        self.wrong = 0  # pairs left out for their label
        self._other_label: str | None = None

    def conversation(self, line: int, record: dict[str, Any], layout: Layout) -> Conversation | None:
        """None if the pair is labelled as a wrong one."""
        needs_responses = self.reader.needs_responses
        if needs_responses and self._is_wrong(record, layout):
            return None
        past = self._past(line, record, layout)
        if layout.chosen:
            past, answer = _preferred(past, self._answer(line, record[layout.chosen], may_be_turns=True))
        else:
            answer = (
                self._answer(line, record[layout.response]) if layout.response and needs_responses else []
            )
        for message in past:
            message.learnt = False
        if {"user", "assistant"} & {message.role for message in past}:
            answer = [said if said.speaker else replace(said, role="assistant") for said in answer]
        return Conversation(line, past + answer * needs_responses, is_pair=True)

    def _is_wrong(self, record: dict[str, Any], layout: Layout) -> bool:
        if layout.weight and number_of(record[layout.weight]) == 0:
            return True
        is_named = self.reader.options.names_column("label_column")
        if not layout.label:
            if is_named:
                raise BadRecord(f"this pair has no {self.reader.options.label_column} (data.label_column)")
            return False
        label = number_of(record[layout.label])
        self.wrong += label == 0
        if label not in (0, 1) and not is_named:
            self._other_label = self._other_label or shown(record[layout.label])
        if self.wrong and self._other_label:
            raise BadRecord(
                f"{layout.label} holds both 0 and {self._other_label}, so it may name classes and not wrong "
                "responses. Set data.label_column=none to learn every pair, or name the column there to "
                "leave out those labelled 0"
            )
        return label == 0

    def _past(self, line: int, record: dict[str, Any], layout: Layout) -> list[Message]:
        if layout.chosen and layout.messages and (items := self.reader.turns_in(record[layout.messages])):
            return self.reader.messages(line, items)
        history = list_in(record[layout.history]) if layout.history else None
        items = [text for turns in history or [] for text in (turns if isinstance(turns, list) else [turns])]
        items += filter(None, (record[name] for name in layout.older_contexts))
        context = record[layout.context] if layout.context else None
        if layout.rest_of_context:
            context = f"{text_of(context).strip()}\n\n{text_of(record[layout.rest_of_context]).strip()}"
        if (turns := self.reader.turns_in(context)) is None:
            turns = [self.reader.one_turn(context)] if layout.context else []
        return self.reader.messages(line, [*items, *turns])

    def _answer(self, line: int, value: Any, may_be_turns: bool = False) -> list[Message]:
        """A response that is printed like a list is still text, unless that list holds messages."""
        items = structure_in(value)
        first = items[0] if isinstance(items, list) and items else items
        is_message = isinstance(first, dict) and (found := self.reader.layout(first)).text and found.role
        is_transcript = may_be_turns and isinstance(value, str) and "\n\nAssistant:" in value
        turns = (
            self.reader.turns_in(value) if is_message or is_transcript or isinstance(value, list) else None
        )
        return self.reader.messages(line, [self.reader.one_turn(value)] if turns is None else turns)


def _preferred(past: list[Message], chosen: list[Message]) -> tuple[list[Message], list[Message]]:
    """The context and the last turn of `chosen`, which may repeat the context or follow it."""
    if not chosen:
        return past, []
    voice = chosen[-1].speaker
    length = len(list(takewhile(lambda said: said.speaker == voice, reversed(chosen)))) if voice else 1
    before, opening = chosen[:-length], [said.text.strip() for said in past if said.role != "system"][:1]
    repeats = any([said.text.strip()] == opening for said in before)
    if repeats:
        past = [] if before[0].role == "system" else list(takewhile(lambda said: said.role == "system", past))
    return past + before, chosen[-length:]
