"""Training examples that a model reads as earlier turns, before the real context."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.dialogue import Dialogue
from datamodules.examples import Examples, chat_roles
from datamodules.queries import Query, all_roles
from datamodules.settings import DataSettings
from datamodules.tokens.causal_encoding import encode_split
from datamodules.tokens.tokenizer import DialogueTokenizer

_ROLES = ("user", "assistant")


class Exemplar(NamedTuple):
    id: str  # in the training split
    context: tuple[str, ...]  # only the utterance that the response answers
    response: str


def _turns(exemplars: Sequence[Exemplar]) -> tuple[str, ...]:
    """The best comes last, next to the real context."""
    return tuple(text for one in reversed(exemplars) for text in (*one.context, one.response))


def shown_to(query: Query, exemplars: Sequence[Exemplar]) -> Query:
    roles = _ROLES * len(exemplars) + all_roles(query.roles or (), len(query.context))
    return replace(query, context=_turns(exemplars) + query.context, roles=roles) if exemplars else query


def with_exemplars(examples: Examples, exemplars: Sequence[Sequence[Exemplar]]) -> Examples:
    """The same rows, each in a dialogue of its own that opens with its exemplars."""
    dialogues = [_opened(examples, row, shown) for row, shown in enumerate(exemplars)]
    turns = examples.turn + np.array([2 * len(shown) for shown in exemplars], examples.turn.dtype)
    return Examples(dialogues, examples.tasks, examples.task, np.arange(len(examples)), turns)


def _opened(examples: Examples, row: int, exemplars: Sequence[Exemplar]) -> Dialogue:
    dialogue, turns, place = examples.dialogue_of(row), _turns(exemplars), int(examples.turn[row])
    past = chat_roles(dialogue, place, dialogue.grounded)
    future = (_ROLES[1 - step % 2] for step in range(len(dialogue) - len(past)))
    acts, emotions = (labels and (0,) * len(turns) + labels for labels in (dialogue.acts, dialogue.emotions))
    return replace(
        dialogue,
        utterances={language: turns + dialogue.utterances[language] for language in examples.task_of(row)},
        acts=acts,
        emotions=emotions,
        roles=(*_ROLES * len(exemplars), *past, *future),
        response_turns=None,
    )


def fitting(
    examples: Examples,
    exemplars: Sequence[Sequence[Exemplar]],
    tokenizer: DialogueTokenizer,
    settings: DataSettings,
) -> list[Sequence[Exemplar]]:
    """Each row's best exemplars, as far as its source has room for them whole beside the real context.

    A response that opens its dialogue gets none, as it would seem to follow on from the last.
    """
    split = encode_split(with_exemplars(examples, exemplars), tokenizer, settings)
    lost, opens = (split.first - split.opening - split.grounded).clip(min=0), examples.turn <= split.grounded
    return [
        () if is_opening else shown[: max(0, len(shown) - (turns + 1) // 2)]
        for shown, turns, is_opening in zip(exemplars, lost, opens, strict=True)
    ]
