"""Training examples that a model reads as earlier turns, before the real context."""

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
    id: str  # in the training split
    context: tuple[str, ...]  # only the utterance that the response answers
    response: str


def _turns(exemplars: Sequence[Exemplar]) -> tuple[str, ...]:
    """The best comes last, next to the real context."""
    return tuple(text for one in reversed(exemplars) for text in (*one.context, one.response))


def shown_to(query: Query, exemplars: Sequence[Exemplar]) -> Query:
    roles = _ROLES * len(exemplars) + all_roles(query.roles or (), len(query.context))
    return replace(query, context=_turns(exemplars) + query.context, roles=roles) if exemplars else query


def with_exemplars(split: EncodedSplit, exemplars: Sequence[Sequence[Exemplar]]) -> Examples:
    """The same rows, each in a dialogue of its own that opens with its exemplars.

    Rows whose contexts already lose turns get none, and share their dialogue, which may be very long.
    """
    examples, is_full, dialogues = split.examples, split.lost_turns(), list[Dialogue]()
    numbers, turns = np.empty_like(examples.dialogue), examples.turn.copy()
    ends = np.maximum(split.end, split.response + 1) - split.opening - split.grounded
    for row, shown in enumerate(exemplars):
        if not is_full[row]:
            dialogues.append(_opened(examples, row, shown, ends[row]))
            turns[row] += 2 * len(shown)
        elif not dialogues or dialogues[-1] is not examples.dialogue_of(row):
            dialogues.append(examples.dialogue_of(row))
        numbers[row] = len(dialogues) - 1
    return Examples(dialogues, examples.tasks, examples.task, numbers, turns)


def _opened(examples: Examples, row: int, exemplars: Sequence[Exemplar], end: int) -> Dialogue:
    dialogue, turns, place = examples.dialogue_of(row), _turns(exemplars), int(examples.turn[row])
    past = chat_roles(dialogue, place, dialogue.grounded)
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
    )


def fitting(
    plain: EncodedSplit, exemplars: Sequence[Sequence[Exemplar]], tokenizer: DialogueTokenizer
) -> list[Sequence[Exemplar]]:
    """Each row's best exemplars, as far as its source has room for them whole beside the real context.

    A response that opens its dialogue gets none, as it would seem to follow on from the last.
    """
    split = encode_split(with_exemplars(plain, exemplars), tokenizer, plain.settings)
    lost = (split.first - split.opening - split.grounded).clip(min=0)
    get_none = plain.lost_turns() | (plain.examples.turn <= plain.grounded)
    return [
        shown[: 0 if gets_none else max(0, len(shown) - (turns + 1) // 2)]
        for shown, turns, gets_none in zip(exemplars, lost, get_none, strict=True)
    ]
