"""The terms that the leak audit compares: units of about one word each, in any script."""

from collections.abc import Sequence

import regex

from datamodules.dialogue import Dialogue
from retort_core.text import KANA, SOUTHEAST_ASIAN, letter_tokens, word_tokens

# A single kana or Thai letter occurs in almost every dialogue, so a term joins several such tokens. Each pair
# is a script and the number of tokens to join.
_SPANS = ((regex.compile(f"[{KANA}]"), 3), (regex.compile(f"[{SOUTHEAST_ASIAN}]"), 4))


def audit_language(languages: Sequence[str]) -> str:
    """Return the language in which a parallel dialogue is audited, so all its languages get one result."""
    return "en" if "en" in languages else min(languages)


def judged_text(dialogue: Dialogue) -> tuple[str, ...]:
    """Return the dialogue's utterances in the language that the audit uses."""
    return dialogue.utterances[audit_language(list(dialogue.utterances))]


def read_in(language: str, dialogues: Sequence[Dialogue]) -> list[Dialogue]:
    """Return the dialogues that have this language, with only their text in this language."""
    return [
        Dialogue({language: dialogue.utterances[language]})
        for dialogue in dialogues
        if language in dialogue.utterances
    ]


def terms(dialogue: Dialogue) -> list[str]:
    text = "\n".join(judged_text(dialogue))
    tokens = letter_tokens(text) or word_tokens(text)
    if text.isascii():
        return tokens
    units = list(tokens)
    for script, span in _SPANS:
        for place, token in enumerate(tokens if script.search(text) else ()):
            if script.match(token):
                units[place] = "".join(tokens[place : place + span])
    return units
