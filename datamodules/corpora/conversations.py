"""Turns the messages of a user's file into dialogues: who speaks when, and which turns are responses."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from datamodules.corpora.custom_options import CustomOptions
from datamodules.corpora.faults import check_turn_count, warn_about_lines
from datamodules.corpora.sources import Source
from datamodules.dialogue import Dialogue
from retort_core.errors import UserError, suggestion

_SPEAKERS_NAMED = 10
_PERSONA_SPEAKERS = ("system", "developer")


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
        opening = [Message(self.line, text, "system")] if text.strip() else []
        return replace(self, messages=[*opening, *self.messages])


def pair(line: int, context: Iterable[str], response: str) -> Conversation:
    """A context, which may be several utterances, and the one response to learn for it."""
    past = [Message(line, text, context_only=True) for text in context]
    return Conversation(line, [*past, Message(line, response)], is_pair=True)


def to_dialogues(
    conversations: Iterable[Conversation], source: Source, options: CustomOptions
) -> Iterator[Dialogue]:
    responder = _fold(options.respond_as)
    speakers: set[str] = set()
    empty: list[int] = []
    half_pairs: list[int] = []
    unanswered: list[int] = []
    for conversation in conversations:
        messages = []
        for line, text, speaker, context_only in conversation.messages:
            speaker = _fold(speaker)
            if not text.strip():
                empty.append(line)
            elif responder and not speaker:
                raise UserError(
                    f"{source}, line {line}: data.respond_as is set, but this message names no speaker."
                )
            else:
                messages.append(Message(line, text.strip(), speaker, context_only or speaker == "system"))
        turns = _merge(messages)
        check_turn_count(len(turns), source, conversation.line)
        speakers.update(turn.speaker for turn in turns if turn.speaker and not turn.context_only)
        has_persona = bool(turns) and turns[0].speaker in _PERSONA_SPEAKERS and turns[0].context_only
        # Whoever opens the talk is not answering the persona, unless it is known to be the responder.
        first = 2 if has_persona and len(turns) > 2 and turns[1].speaker != (responder or "assistant") else 1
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
    warn_about_lines(source, half_pairs, "pairs with no context or no response were left out.")
    warn_about_lines(source, set(empty) - set(half_pairs), "messages with no text were left out.")
    warn_about_lines(source, unanswered, "no turn of these dialogues can be a response.")


def _fold(speaker: str | None) -> str | None:
    return " ".join((speaker or "").split()).casefold() or None


def _merge(messages: Sequence[Message]) -> list[Message]:
    """Joins one speaker's consecutive messages into a turn."""
    turns: list[Message] = []
    for speaker, group in groupby(messages, key=lambda message: message.speaker):
        run = list(group)
        if speaker is None or len(run) == 1:
            turns += run
        else:
            turns.append(run[0]._replace(text=" ".join(message.text for message in run)))
    return turns
