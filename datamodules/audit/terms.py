"""What the audit reads of a dialogue: units of about a word each, in any script."""

from collections.abc import Sequence

import regex

from datamodules.dialogue import Dialogue
from retort_core.text import KANA, SOUTHEAST_ASIAN, letter_tokens, word_tokens

# A single kana or Thai letter is in almost every dialogue, so a unit takes in the tokens that follow it.
_SPANS = ((regex.compile(f"[{KANA}]"), 3), (regex.compile(f"[{SOUTHEAST_ASIAN}]"), 4))


def audit_language(languages: Sequence[str]) -> str:
    """The language that stands for a parallel dialogue, so that all its languages get one verdict."""
    return "en" if "en" in languages else min(languages)


def judged_text(dialogue: Dialogue) -> tuple[str, ...]:
    return dialogue.utterances[audit_language(list(dialogue.utterances))]


def read_in(language: str, dialogues: Sequence[Dialogue]) -> list[Dialogue]:
    """Those that have this language, to be judged by it."""
    return [Dialogue({language: one.utterances[language]}) for one in dialogues if language in one.utterances]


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
