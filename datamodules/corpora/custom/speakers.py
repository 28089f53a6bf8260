"""Detection of speakers' names at the start of turns, and of the turns that are responses."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from datamodules.corpora.custom.messages import Conversation, Message, fold_speaker, make_message, role_of
from datamodules.corpora.custom.options import ANY_SPEAKER, CustomOptions

# Up to three words and a colon, but not the colon of 10:30 or https://.
_WORD = r"[^\s:：,;!?，。！？\"{]{1,20}+"
NAME = re.compile(rf"\s*+({_WORD}(?: {_WORD}){{0,2}}) ?(?:：|:(?![\d/]))")
_CONVERSATIONS_SAMPLED = 200


def with_names(conversations: Iterable[Conversation], options: CustomOptions) -> Iterator[Conversation]:
    """Take the speakers from the text if every turn starts with one of a few names and a colon."""
    rest = iter(conversations)
    sample = list(islice(rest, _CONVERSATIONS_SAMPLED))
    # Names may not recur within a short dialogue, so the sample is also judged as a whole. Dialogues of one
    # message are skipped, because a prefix such as `Translate:` would look like a name.
    name_lists = [_names(conversation.messages) for conversation in sample if len(conversation.messages) > 1]
    has_names = _look_like_speakers(list(chain(*name_lists)), always_allowed=2) or any(
        map(_look_like_speakers, name_lists)
    )
    file_uses_names = has_names and 2 * sum(map(bool, name_lists)) > len(name_lists)
    turns_wrap = options.separator_pattern.search("\n") is not None
    for conversation in chain(sample, rest):
        if file_uses_names or _look_like_speakers(_names(conversation.messages)):
            conversation = conversation._replace(
                messages=list(_named(conversation.messages, turns_wrap)),
                rejected=list(_named(conversation.rejected, turns_wrap)),
            )
        yield conversation


def _names(messages: Sequence[Message]) -> list[str]:
    """Return the name that starts each message, or [] if any lacks one or already has `speaker` set."""
    names = []
    for message in messages:
        if message.role == "system" or not message.text.strip():
            continue
        if message.speaker or not (name := NAME.match(message.text)):
            return []
        names.append(fold_speaker(name[1]))
    return names


def _look_like_speakers(names: Sequence[str], always_allowed: int = 0) -> bool:
    """Return whether the names are all chat roles, or are two or more names that recur.

    Up to `always_allowed` different names are accepted even if they do not recur.
    """
    distinct = set(names)
    return bool(names) and (
        2 <= len(distinct) <= max(always_allowed, len(names) / 2) or all(map(role_of, distinct))
    )


def _named(messages: Sequence[Message], turns_wrap: bool) -> Iterator[Message]:
    """Move each name from the text to `speaker`. If `turns_wrap`, a nameless line continues the turn."""
    speaker = ""
    for message in messages:
        name = None if message.speaker else NAME.match(message.text)
        if name:
            speaker = name[1]
        elif not turns_wrap:
            speaker = ""
        if message.speaker or not speaker:
            yield message
        else:
            text = message.text[name.end() :] if name else message.text
            named = make_message(
                message.line, text, speaker, can_be_response=message.can_be_response, place=message.place
            )
            named.group = message.group
            yield named


def mark_responses(messages: Sequence[Message], respond_as: str | None) -> None:
    """Set `can_be_response` to false for every message that is only context, and not a response to train on.

    `respond_as` is the speaker whose turns are responses, normalised by `fold_speaker`.
    """
    roles = {message.role for message in messages}
    assistants: set[str | None] = set()
    if "system" in roles and _system_answers(messages, roles, respond_as):
        assistants = {"system"}
    elif "assistant" in roles and None in roles:
        # A speaker with one assistant message, such as a tool call, is the assistant in all their messages.
        assistants = {message.speaker for message in messages if message.role == "assistant"} - {None}
    is_anyone = respond_as == ANY_SPEAKER or not (respond_as or assistants or "assistant" in roles)
    wanted = role_of(respond_as) if respond_as else "assistant"
    for message in messages:
        if message.role in (None, "system") and message.speaker in assistants:
            message.role = "assistant"
        if message.role in ("tool", "system") or not (
            is_anyone or (wanted and message.role == wanted) or (respond_as and message.speaker == respond_as)
        ):
            message.can_be_response = False


def _system_answers(messages: Sequence[Message], roles: set[str | None], respond_as: str | None) -> bool:
    """Return whether `system` is the responder, as in task-oriented corpora, and not a system prompt."""
    if respond_as == "system":
        return True
    other_turns = [index for index, message in enumerate(messages) if message.role not in ("system", "tool")]
    return (
        "assistant" not in roles
        and len(speakers := {messages[index].speaker for index in other_turns}) == 1
        and None not in speakers
        and any(message.speaker == "system" for message in messages[other_turns[0] :])
    )
