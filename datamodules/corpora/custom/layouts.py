"""Which of a record's fields hold what. Names match as loosely as a table's do."""

import re
from dataclasses import dataclass

from datamodules.corpora.custom.options import CustomOptions
from retort_core.tables import fold_name

_OTHER_LISTS = ("conversations", "conversation")
# Alpaca's, and OpenAI's older form.
_OTHER_PAIRS = (("instruction", "output"), ("prompt", "completion"))
KNOWN_NAMES = (*_OTHER_LISTS, *(name for pair in _OTHER_PAIRS for name in pair))


@dataclass(frozen=True)
class Layout:
    """Each is a field's name as the record spells it, or None."""

    messages: str | None
    dialogue_id: tuple[str, ...]  # empty unless the record is one utterance
    text: str | None
    speaker: str | None
    role: str | None
    turn: str | None
    calls: str | None
    context: str | None
    older_contexts: tuple[str, ...]  # the oldest first
    rest_of_context: str | None
    history: str | None
    response: str | None
    persona: str | None
    is_pair: bool

    @property
    def holds_dialogue(self) -> bool:
        return bool(self.messages or self.dialogue_id or self.is_pair)

    @property
    def pair_fields(self) -> tuple[str | None, ...]:
        return self.context, *self.older_contexts, self.rest_of_context, self.history, self.response

    @property
    def message_fields(self) -> tuple[str | None, ...]:
        return self.text, self.speaker, self.role, self.calls


def layout_of(names: tuple[str, ...], options: CustomOptions, needs_response: bool) -> Layout:
    folded = {fold_name(name): name for name in names}

    def find(*wanted: str) -> str | None:
        return next(
            (own for name in wanted if (own := name if name in names else folded.get(fold_name(name)))), None
        )

    context, response = find(options.context_column), find(options.response_column)
    names_pair = options.is_set("context_column") or options.is_set("response_column")
    if not (context and response) and not names_pair:
        others = ((find(first), find(second)) for first, second in _OTHER_PAIRS)
        context, response = next(
            (own for own in others if own[0] and (own[1] or not (needs_response or context))),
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
    ids = [find(options.dialogue_column)]
    if ids == [None]:
        ids = [find(part) for part in options.dialogue_column.split(",")]
    # These two may be absent, unless the user has named them.
    counted_on = [getattr(options, own) for own in ("speaker_column", "turn_column") if options.is_set(own)]
    is_utterance = (
        text and all(ids) and all(map(find, counted_on)) and not (names_pair and context and response)
    )
    return Layout(
        messages=find(options.messages_key) or (None if names_pair else find(*_OTHER_LISTS)),
        dialogue_id=tuple(filter(None, ids)) if is_utterance else (),
        text=text,
        speaker=find(options.speaker_column) or (None if options.is_set("speaker_column") else role),
        role=role,
        turn=find(options.turn_column),
        calls=find("tool_calls", "function_call"),
        context=context,
        older_contexts=tuple(older[number] for number in sorted(older, reverse=True)),
        rest_of_context=find("input") if is_alpaca else None,
        history=find("history") if is_alpaca else None,
        response=response,
        persona=find(options.persona_key or "system"),
        is_pair=bool(context and (response or not needs_response)),
    )
