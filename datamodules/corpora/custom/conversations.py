"""Turns the messages of a user's file into dialogues: who speaks when, and which turns are responses."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from datamodules.corpora.custom.options import CustomOptions
from datamodules.corpora.faults import StrayMarkers, check_turn_count, warn_about_lines
from datamodules.corpora.sources import Source
from datamodules.dialogue import Dialogue
from retort_core.errors import UserError, suggestion

_SPEAKERS_NAMED = 10
_PERSONA_SPEAKERS = ("system", "developer")
_ANSWERING_SPEAKERS = ("assistant", "gpt")


class Message(NamedTuple):
    line: int
    text: str
    speaker: str | None = None
    context_only: bool = False


@dataclass(frozen=True, slots=True)
class Conversation:
    line: int
    messages: Sequence[Message]
    is_pair: bool = False

    def with_persona(self, text: str) -> "Conversation":
        if not text.strip():
            return self
        return replace(self, messages=[Message(self.line, text, "developer", True), *self.messages])


def to_dialogues(
    conversations: Iterable[Conversation], source: Source, options: CustomOptions
) -> Iterator[Dialogue]:
    responder = _fold(options.respond_as)
    speakers: set[str] = set()
    empty: list[int] = []
    half_pairs: list[int] = []
    unanswered: list[int] = []
    system_within: list[int] = []
    markers = StrayMarkers()
    for conversation in conversations:
        for line, text, speaker, _ in conversation.messages:
            if not text.strip():
                empty.append(line)
            elif responder and not _fold(speaker):
                raise UserError(
                    f"{source.at(line)}: data.respond_as is set, but this message names no speaker."
                )
            markers.look(line, text)
        turns, has_persona = turns_of(conversation, responder)
        check_turn_count(len(turns), source, conversation.line)
        speakers.update(turn.speaker for turn in turns if turn.speaker and not turn.context_only)
        # Whoever opens the talk is not answering the persona, unless it is known to be the responder.
        answering = (responder,) if responder else _ANSWERING_SPEAKERS
        first = 2 if has_persona and len(turns) > 2 and turns[1].speaker not in answering else 1
        if responder is None:
            system_within += [turn.line for turn in turns[1:] if turn.speaker == "system"]
        responses = tuple(
            index
            for index, turn in enumerate(turns)
            if index >= first and not turn.context_only and responder in (None, turn.speaker)
        )
        if conversation.is_pair and not responses:
            half_pairs.append(conversation.line)
            continue
        if not responses:
            unanswered.append(conversation.line)
        if turns:
            yield Dialogue(
                {options.language: tuple(turn.text for turn in turns)},
                response_turns=None if len(responses) == len(turns) - 1 else responses,
                has_persona=has_persona or None,
            )
    if responder and speakers and responder not in speakers:
        raise UserError(
            f"data.respond_as is {options.respond_as}, but the speakers who can respond in {source} are "
            f"{', '.join(sorted(speakers)[:_SPEAKERS_NAMED])}.{suggestion(responder, speakers)}"
        )
    markers.warn(source)
    warn_about_lines(
        source,
        system_within,
        "system speaks in mid-dialogue, and its turns are not learnt. If it is the side that answers, set "
        "data.respond_as=system.",
    )
    warn_about_lines(source, half_pairs, "pairs with no context or no response were left out.")
    warn_about_lines(source, set(empty) - set(half_pairs), "messages with no text were left out.")
    warn_about_lines(source, unanswered, "no turn of these dialogues can be a response.")


def turns_of(conversation: Conversation, responder: str | None) -> tuple[list[Message], bool]:
    """The turns, and whether the first is a persona."""
    messages = []
    for line, text, speaker, context_only in conversation.messages:
        if (speaker := _fold(speaker)) == "system":  # in task-oriented corpora, the side that answers
            context_only = responder != "system"
        if text := text.strip():
            messages.append(Message(line, text, speaker, context_only))
    turns = _merge(messages)
    return turns, bool(turns) and turns[0].speaker in _PERSONA_SPEAKERS and turns[0].context_only


@lru_cache(maxsize=1024)
def _fold(speaker: str | None) -> str | None:
    return " ".join((speaker or "").split()).casefold() or None


def _voice(message: Message) -> tuple[str, bool] | None:
    if message.speaker is None:
        return None
    is_persona = message.context_only and message.speaker in _PERSONA_SPEAKERS
    return "system" if is_persona else message.speaker, message.context_only


def _merge(messages: Sequence[Message]) -> list[Message]:
    """Joins one speaker's consecutive messages into a turn."""
    turns: list[Message] = []
    for speaker, group in groupby(messages, key=_voice):
        run = list(group)
        if speaker is None or len(run) == 1:
            turns += run
        else:
            turns.append(run[0]._replace(text=" ".join(message.text for message in run)))
    return turns
