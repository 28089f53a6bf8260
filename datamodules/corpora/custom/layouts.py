"""Which of a record's fields hold what. Names match as loosely as a table's do."""

import re
from dataclasses import dataclass
from functools import cached_property

from datamodules.corpora.custom.options import NO_COLUMN, CustomOptions
from retort_core.tables import fold_name

_OTHER_LISTS = ("conversations", "conversation")
# Alpaca's, and OpenAI's older form.
_OTHER_PAIRS = (("instruction", "output"), ("prompt", "completion"))
_PROMPTS = ("prompt", "instruction", "question", "input")
_TIMES = ("timestamp", "timestamp_ms", "created_at", "date")
_PARENTS = ("parent_id", "reply_to")
KNOWN_NAMES = (*_OTHER_LISTS, *(name for pair in _OTHER_PAIRS for name in pair), "chosen", "content")


@dataclass(frozen=True)
class Layout:
    """Each is a field's name as the record spells it, or None."""

    messages: str | None
    dialogue_id: tuple[str, ...]
    text: str | None
    speaker: str | None
    role: str | None
    calls: str | None
    weight: str | None
    turn: str | None
    time: str | None
    clock: str | None  # the time of day, where `time` is only a date
    id: str | None
    parent: str | None
    context: str | None
    older_contexts: tuple[str, ...]  # the oldest first
    rest_of_context: str | None
    history: str | None
    response: str | None
    chosen: str | None
    label: str | None
    persona: str | None
    grounding: str | None
    lacking: str | None  # a setting that names a field of utterances, which this record lacks
    is_utterance: bool
    is_pair: bool

    @property
    def holds_dialogue(self) -> bool:
        return bool(self.messages or self.is_utterance or self.is_pair)

    @cached_property
    def is_bare_message(self) -> bool:
        """Whether it has a text, perhaps a speaker, and nothing else that is read."""
        others = (self.calls, self.weight, self.time, self.id, self.parent, self.lacking)
        return bool(self.text) and self.role in (None, self.speaker) and not any(others)

    @cached_property
    def pair_fields(self) -> tuple[str | None, ...]:
        past = (self.context, *self.older_contexts, self.rest_of_context, self.history)
        return *past, self.response, self.chosen, self.label

    @cached_property
    def message_fields(self) -> tuple[str | None, ...]:
        return self.text, self.speaker, self.role, self.calls, self.weight, self.time, self.id, self.parent


def layout_of(names: tuple[str, ...], options: CustomOptions, needs_response: bool) -> Layout:
    folded = {fold_name(name): name for name in names}

    def find(*wanted: str) -> str | None:
        found = (name if name in names else folded.get(fold_name(name)) for name in wanted)
        return next(filter(None, found), None)

    def column(setting: str, *usual: str) -> str | None:
        named = getattr(options, setting)
        return None if named == NO_COLUMN else find(named) if options.is_set(setting) else find(*usual)

    context, response = find(options.context_column), find(options.response_column)
    names_pair = options.is_set("context_column") or options.is_set("response_column")
    is_preference = find("rejected") or not find(
        options.response_column, options.text_column, "output", "completion"
    )
    chosen = find("chosen") if is_preference and not options.is_set("response_column") else None
    if chosen and not options.is_set("context_column"):
        context = context or find(*_PROMPTS)
    elif not (context and response) and not names_pair:
        others = ((find(first), find(second)) for first, second in _OTHER_PAIRS)
        context, response = next(
            (pair for pair in others if pair[0] and (pair[1] or not (needs_response or context))),
            (context, response),
        )
    is_alpaca = fold_name(context or "") == "instruction"
    # DialoGPT's tutorials keep the turns before `context` in `context/0`, `context/1` and so on.
    older = {
        int(numbered[1]): name
        for name in names
        if (numbered := re.fullmatch(rf"{re.escape(fold_name(context or ''))}/(\d{{1,4}})", fold_name(name)))
    }

    text, role = find(options.text_column, "content", "value"), find("role", "from")
    parts = [options.dialogue_column] if find(options.dialogue_column) else options.dialogue_column.split(",")
    ids = tuple(filter(None, map(find, parts))) if all(map(find, parts)) else ()
    turn, time = column("turn_column", "turn"), column("time_column", *_TIMES)
    if turn and ids and not (options.is_set("time_column") or options.pause):
        time = None  # the turn numbers give the order
    message_id = column("id_column", "message_id", "utterance_id", "comment_id", "id")
    parent = column("parent_column", *_PARENTS) if message_id or turn else None
    # These may be absent, unless the user has named them.
    optional = ("speaker_column", "turn_column", "time_column", "id_column", "parent_column")
    lacking = next((key for key in optional if options.names_column(key) and not column(key)), None)
    is_placed = ids or (not options.is_set("dialogue_column") and (parent or (time and options.pause)))
    label = column("label_column", "label")
    return Layout(
        messages=find(options.messages_key) or (None if names_pair else find(*_OTHER_LISTS)),
        dialogue_id=ids,
        text=text,
        speaker=column("speaker_column", "speaker", "role", "from"),
        role=role,
        calls=find("tool_calls", "function_call"),
        weight=find("weight", "loss_mask"),
        turn=turn,
        time=time,
        clock=find("time") if fold_name(time or "") == "date" else None,
        id=message_id or (turn if parent else None),
        parent=parent,
        context=context,
        older_contexts=tuple(older[number] for number in sorted(older, reverse=True)),
        rest_of_context=find("input") if is_alpaca else None,
        history=find("history") if is_alpaca else None,
        response=response,
        chosen=chosen,
        label=None if label in (context, response) else label,
        persona=find(options.persona_key or "system"),
        grounding=column("grounding_key"),
        lacking=lacking,
        is_utterance=bool(text and is_placed and not lacking and not (names_pair and context and response)),
        is_pair=bool(chosen or (context and (response or not needs_response))),
    )
