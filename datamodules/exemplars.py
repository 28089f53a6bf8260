"""Exemplars: retrieved training examples that the model reads as earlier turns, before the real context."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.dialogue import Dialogue
from datamodules.examples import Examples, chat_roles
from datamodules.queries import Query, all_roles
from datamodules.tokens.causal_encoding import encode_split
from datamodules.tokens.encoding import EncodedSplit
from datamodules.tokens.tokenizer import DialogueTokenizer

_ROLES = ("user", "assistant")


class Exemplar(NamedTuple):
    id: str  # the example's id in the training split
    context: tuple[str, ...]  # only the utterance that the response answers
    response: str


def _turns(exemplars: Sequence[Exemplar]) -> tuple[str, ...]:
    """Return the exemplars' utterances, with the best exemplar last, next to the real context."""
    return tuple(text for exemplar in reversed(exemplars) for text in (*exemplar.context, exemplar.response))


def shown_to(query: Query, exemplars: Sequence[Exemplar]) -> Query:
    """Return the query with the exemplars inserted before its context."""
    roles = _ROLES * len(exemplars) + all_roles(query.roles or (), len(query.context))
    return replace(query, context=_turns(exemplars) + query.context, roles=roles) if exemplars else query


def with_exemplars(split: EncodedSplit, exemplars: Sequence[Sequence[Exemplar]]) -> Examples:
    """Return the split's examples in the same order, each in a new dialogue that starts with its exemplars.

    An example whose context is already truncated gets no exemplars. It keeps its original dialogue, because
    copying a long dialogue for each of its examples would be costly.
    """
    examples, is_truncated, dialogues = split.examples, split.lost_turns(), list[Dialogue]()
    dialogue_indices, turns = np.empty_like(examples.dialogue), examples.turn.copy()
    ends = np.maximum(split.end, split.response + 1) - split.opening - split.grounded
    for row, row_exemplars in enumerate(exemplars):
        if not is_truncated[row]:
            dialogues.append(_dialogue_with_exemplars(examples, row, row_exemplars, ends[row]))
            turns[row] += 2 * len(row_exemplars)
        elif not dialogues or dialogues[-1] is not examples.dialogue_of(row):
            dialogues.append(examples.dialogue_of(row))
        dialogue_indices[row] = len(dialogues) - 1
    return Examples(dialogues, examples.tasks, examples.task, dialogue_indices, turns)


def _dialogue_with_exemplars(
    examples: Examples, row: int, exemplars: Sequence[Exemplar], end: int
) -> Dialogue:
    """Return the exemplars, followed by the first `end` utterances of the example's dialogue."""
    dialogue, turns, response_turn = examples.dialogue_of(row), _turns(exemplars), int(examples.turn[row])
    past = chat_roles(dialogue, response_turn, dialogue.grounded)
    future = (_ROLES[1 - step % 2] for step in range(end - len(past)))
    acts, emotions = (
        labels and (0,) * len(turns) + labels[:end] for labels in (dialogue.acts, dialogue.emotions)
    )
    return replace(
        dialogue,
        utterances={name: turns + dialogue.utterances[name][:end] for name in examples.task_of(row)},
        acts=acts,
        emotions=emotions,
        roles=(*_ROLES * len(exemplars), *past, *future),
        response_turns=None,
        rejected=examples.rejected(row),
    )


def fitting(
    plain: EncodedSplit, exemplars: Sequence[Sequence[Exemplar]], tokenizer: DialogueTokenizer
) -> list[Sequence[Exemplar]]:
    """Return as many of each example's best exemplars as fit, untruncated, in the input with its context.

    `plain` is the split without exemplars.

    A response that opens its dialogue gets no exemplars, because it would seem to answer the last exemplar.
    """
    split = encode_split(with_exemplars(plain, exemplars), tokenizer, plain.settings)
    lost_turns = (split.first - split.opening - split.grounded).clip(min=0)
    excluded = plain.lost_turns() | (plain.examples.turn <= plain.grounded)
    return [
        row_exemplars[: 0 if is_excluded else max(0, len(row_exemplars) - (lost + 1) // 2)]
        for row_exemplars, lost, is_excluded in zip(exemplars, lost_turns, excluded, strict=True)
    ]
