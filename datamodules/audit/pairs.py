"""The preference pairs of a corpus, as the leak audit sees them.

A pair is a dialogue with a rejected reply. Its last utterance is the chosen reply, and all that comes before
is its prompt. A model can learn from both replies, so both count as training text.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from datamodules.audit.terms import audit_language
from datamodules.dialogue import PAIR_SPLITS, Dialogue


def prompt_of(dialogue: Dialogue) -> tuple[str, ...] | None:
    """Return a pair's prompt, including any grounding. Return None if the dialogue is not a pair."""
    if dialogue.rejected is None:
        return None
    return dialogue.texts(audit_language(list(dialogue.utterances)))[:-1]


def with_prompts_of(others: Iterable[Dialogue], dialogues: Iterable[Dialogue]) -> set[int]:
    """Return the indices of the pairs in `dialogues` whose prompt is also that of a pair in `others`."""
    prompts = set(map(prompt_of, others)) - {None}
    return {number for number, dialogue in enumerate(dialogues) if prompt_of(dialogue) in prompts}


def ending_in_rejected(dialogue: Dialogue) -> Dialogue:
    """Return a pair with its rejected reply in place of the chosen one. Other dialogues are unchanged."""
    if not dialogue.rejected:
        return dialogue
    utterances = {
        language: (*texts[:-1], dialogue.rejected_text(language) or "")
        for language, texts in dialogue.utterances.items()
    }
    return replace(dialogue, utterances=utterances, rejected=None)


def extra_training_dialogues(splits: Mapping[str, Sequence[Dialogue]]) -> list[Dialogue]:
    """Return the training text that is not among the training split's utterances.

    That is each training pair of `data.preferences`, and each training pair's prompt with its rejected reply.
    """
    attached = splits.get(PAIR_SPLITS["train"], [])
    pairs = (dialogue for dialogue in (*splits["train"], *attached) if dialogue.rejected)
    return [*attached, *map(ending_in_rejected, pairs)]


def on_new_prompts(pairs: Sequence[Dialogue], train: Sequence[Dialogue]) -> list[Dialogue]:
    """Return the pairs, except those whose prompts consist of utterances from `train`."""
    known = {text for dialogue in train for texts in dialogue.utterances.values() for text in texts}
    return [
        pair for pair in pairs if not any(known.issuperset(texts[:-1]) for texts in pair.utterances.values())
    ]
