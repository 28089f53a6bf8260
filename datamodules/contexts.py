"""A file of contexts to reply to, in any form that `data=custom` reads."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from datamodules.corpora.custom.conversations import Conversation, Message, turns_of
from datamodules.corpora.custom.files import UserFile
from datamodules.corpora.custom.options import CustomOptions
from datamodules.corpora.eou import split_turns
from datamodules.corpora.sources import Source
from retort_core.errors import UserError
from retort_core.lines import filled_length


class Context(NamedTuple):
    turns: list[str]
    persona: str | None = None


def read_contexts(path: Path, options: CustomOptions | None = None) -> list[Context]:
    """In the file's order. A pair gives its context, and a dialogue all of its turns."""
    file = UserFile(Source(path), options or CustomOptions(), needs_responses=False)
    with file.hinting():
        file_format = file.format()
        conversations = _of_lines(file) if file_format == "text" else file.conversations(file_format)
        contexts = [_context(conversation, file.source) for conversation in conversations]
    if not contexts:
        raise UserError(f"{path} holds no context.")
    return contexts


def _of_lines(file: UserFile) -> Iterator[Conversation]:
    lines = list(file.source.lines())
    for number, line in enumerate(lines[: filled_length(lines)], 1):
        turns = split_turns(line, file.options.between_turns)
        yield Conversation(number, [Message(number, turn) for turn in turns])


def _context(conversation: Conversation, source: Source) -> Context:
    turns, has_persona = turns_of(conversation, responder=None)
    texts = [turn.text for turn in turns]
    if len(texts) == has_persona:
        raise UserError(
            f"{source.at(conversation.line)} is blank. Remove it, so that each reply has its context."
        )
    return Context(texts[1:], texts[0]) if has_persona else Context(texts)
