"""Reader for a file of contexts to reply to, in any format that `data=custom` accepts."""

from pathlib import Path
from typing import NamedTuple

from datamodules.corpora.custom.conversations import DialogueMaker
from datamodules.corpora.custom.files import UserFiles
from datamodules.corpora.custom.options import CustomOptions
from datamodules.corpora.custom.trees import Branch
from datamodules.corpora.sources import Source
from retort_core.errors import UserError


class Context(NamedTuple):
    turns: list[str]
    persona: str | None = None  # text that the model reads before the turns
    # Each turn's role, where the speaker who is to reply is `assistant`. None if no turn has a role.
    roles: tuple[str, ...] | None = None


def read_contexts(path: Path, options: CustomOptions | None = None) -> list[Context]:
    """Read the contexts in the file's order.

    A context-response pair gives its context, a dialogue gives all of its turns, and a reply tree gives one
    context per branch.
    """
    file = UserFiles([Source(path)], options or CustomOptions(), needs_responses=False)
    maker, contexts = DialogueMaker(file.source, file.options), []
    for conversation in file.conversations():
        branches = [branch for _, branches in maker.branches(conversation) for branch in branches]
        if not all(branch.messages for branch in branches):
            raise UserError(
                f"{file.source.at(conversation.line)} is blank. Remove it, so that each reply lines up with "
                "its context."
            )
        contexts += [_context(branch, maker.respond_as) for branch in branches]
    if not contexts:
        raise UserError(f"{path} holds no context.")
    return contexts


def _context(branch: Branch, respond_as: str | None) -> Context:
    roles = [
        "assistant" if respond_as and turn.speaker == respond_as else turn.role for turn in branch.messages
    ]
    filled_roles = tuple(role or "user" for role in roles) if any(roles) else None
    return Context([turn.text for turn in branch.messages], branch.grounding or None, filled_roles)
