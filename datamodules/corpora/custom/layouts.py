"""Detection of what each field of a record (a JSON object or a table's row) contains, from the field's name.

Names are matched regardless of case, spaces, hyphens and underscores.
"""

import re

from datamodules.corpora.custom.options import NO_COLUMN, CustomOptions
from retort_core.tables import fold_name

_MESSAGE_LIST_ALIASES = ("conversations", "conversation")
# The names of the context and the response in Alpaca's format, and in OpenAI's older format.
_PAIR_ALIASES = {"instruction": "output", "prompt": "completion"}
# For each setting of a message's optional field, the names to look for if the user does not set it.
_USUAL_NAMES = {
    "speaker_column": ("speaker", "role", "from", "sender", "sender_name"),
    "turn_column": ("turn",),
    "time_column": ("timestamp", "timestamp_ms", "created_at", "date"),
    "id_column": ("message_id", "utterance_id", "comment_id", "id"),
    "parent_column": ("parent_id", "reply_to"),
}
# Multi-Session Chat's `session_id` counts the sessions of each conversation, so that name is left out.
_CONVERSATION_IDS = ("conversation_id", "conv_id", "dialog_id", "chat_id", "thread_id")
KNOWN_NAMES = (
    *_MESSAGE_LIST_ALIASES,
    *_PAIR_ALIASES,
    *_PAIR_ALIASES.values(),
    "chosen",
    "chosen_response",
    "content",
)


class Layout:
    """The meaning of a record's fields. Most attributes hold a field's name, or None if it is missing.

    Attributes:
        persona: The field with a system prompt.
        grounding: The field with other text that the model reads before the utterances, such as a document.
        group: The fields whose values name a set of dialogues that must stay in one split.
        rest_of_context: Alpaca's `input` field, which is appended to the instruction.
        response_labels: A preference pair's field with its topic, act and emotion, from `retort pairs`.
        calls: The field with tool calls.
        weight: The field that says whether to train on a message.
        lacking: The first setting, such as `speaker_column`, whose field the user named but the record lacks.
        is_placed: Whether a dialogue id, a parent message or a timestamp assigns the record to a dialogue.
        is_utterance: Whether the record is one utterance of a dialogue.
        is_pair: Whether the record is a context with its response.
        is_bare: Whether a message has only a text and a speaker, and so can be read faster.
    """

    def __init__(self, names: tuple[str, ...], options: CustomOptions, needs_response: bool) -> None:
        self._names, self._options = names, options
        self._folded = {fold_name(name): name for name in names}
        user_set_pair = options.is_set("context_column") or options.is_set("response_column")
        self.messages = self._find(options.messages_key, *(() if user_set_pair else _MESSAGE_LIST_ALIASES))
        # In the graded conversations of `retort serve --rate`, `system` names the system that was rated.
        self.persona = None if self._find("rater") and self._find("rating") else self._find("system")
        self.grounding = self._column("grounding_key")
        self._find_pair(user_set_pair, needs_response)
        self._find_message()
        is_placed = self.dialogue_id or (
            not options.is_set("dialogue_column") and (self.parent or (self.time and options.pause))
        )
        is_user_pair = user_set_pair and self.context and self.response
        self.is_placed = bool(is_placed and not self.lacking and not is_user_pair)
        self.is_utterance = bool(self.text) and self.is_placed
        self.is_pair = bool(self.chosen or (self.context and (self.response or not needs_response)))
        self.group = self._find_group()

    def _find_pair(self, user_set_pair: bool, needs_response: bool) -> None:
        options, find = self._options, self._find
        context, response = find(options.context_column), find(options.response_column)
        has_other_response = response or find(options.text_column, *_PAIR_ALIASES.values())
        rejected = find("rejected", "rejected_response")
        is_preference = (rejected or not has_other_response) and not options.is_set("response_column")
        self.chosen = find("chosen", "chosen_response") if is_preference else None
        self.rejected, self.response_labels = (rejected, find("labels")) if self.chosen else (None, None)
        if self.chosen and not options.is_set("context_column"):
            context = context or find("prompt", "instruction", "question", "input")
        elif not (context and response) and not user_set_pair:
            for context_name, response_name in _PAIR_ALIASES.items():
                if find(context_name) and (find(response_name) or not (needs_response or context)):
                    context, response = find(context_name), find(response_name)
                    break
        self.context, self.response, stem = context, response, fold_name(context or "")
        self.rest_of_context = find("input") if stem == "instruction" else None
        self.history = find("history") if stem == "instruction" else None
        # DialoGPT's tutorials keep the turns before `context` in `context/0`, `context/1` and so on.
        numbered = [name for name in self._folded if re.fullmatch(rf"{re.escape(stem)}/\d{{1,4}}", name)]
        numbered.sort(key=lambda name: -int(name.rpartition("/")[2]))
        self.older_contexts = [self._folded[name] for name in numbered]
        label = self._column("label_column", "label")
        self.label = None if label in (context, response) else label
        past = (context, *self.older_contexts, self.rest_of_context, self.history)
        self.pair_fields = (*past, response, self.chosen, self.rejected, self.response_labels, self.label)

    def _find_message(self) -> None:
        options, find = self._options, self._find
        columns = {setting: self._column(setting, *usual) for setting, usual in _USUAL_NAMES.items()}
        self.lacking = next(
            (key for key in columns if options.requires_column(key) and not columns[key]), None
        )
        self.speaker, self.turn, time, message_id, parent = columns.values()
        self.text, self.role = find(options.text_column, "content", "value"), find("role", "from")
        self.calls, self.weight = find("tool_calls", "function_call"), find("weight", "loss_mask")
        self.dialogue_id = self._find_all(options.dialogue_column)
        is_numbered = self.turn and self.dialogue_id and not (options.is_set("time_column") or options.pause)
        self.time = None if is_numbered else time
        self.clock = find("time") if fold_name(self.time or "") == "date" else None  # the time-of-day field
        self.parent = parent if message_id or self.turn else None
        self.id = message_id or (self.turn if self.parent else None)
        details = (self.calls, self.weight, self.time, self.id, self.parent)
        self.message_fields = (self.text, self.speaker, self.role, *details)
        self.is_bare = self.role in (None, self.speaker) and not any(details) and not self.lacking

    def _find_group(self) -> list[str]:
        """Return the fields that name a record's group."""
        options = self._options
        if options.group_column is not None:
            return [] if options.group_column == NO_COLUMN else self._find_all(options.group_column)
        conversation_id = self._find(*_CONVERSATION_IDS)
        names = (
            [conversation_id]
            if conversation_id and not options.is_set("dialogue_column")
            else self.dialogue_id
        )
        # Utterances with the same dialogue id form one dialogue, so they need no group unless data.pause
        # divides that dialogue.
        return [] if self.is_utterance and names == self.dialogue_id and not options.pause else names

    def _find_all(self, columns: str) -> list[str]:
        """Return the fields for one name or a comma-separated list of names. Return [] if any is missing."""
        matches = [self._find(name) for name in ([columns] if self._find(columns) else columns.split(","))]
        return list(filter(None, matches)) if all(matches) else []

    def _find(self, *wanted: str) -> str | None:
        matches = (name if name in self._names else self._folded.get(fold_name(name)) for name in wanted)
        return next(filter(None, matches), None)

    def _column(self, setting: str, *usual: str) -> str | None:
        """Return the field that the setting names or, if it is not set, a field with a `usual` name."""
        if (named := getattr(self._options, setting)) == NO_COLUMN:
            return None
        return self._find(named) if self._options.is_set(setting) else self._find(*usual)
