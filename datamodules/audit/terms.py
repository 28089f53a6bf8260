"""Splitting a dialogue into the terms that the leak audit compares. A term is about one word long."""

from collections.abc import Sequence

import regex

from datamodules.dialogue import Dialogue
from retort_core.text import KANA, SOUTHEAST_ASIAN, letter_tokens, word_tokens

# In kana and in scripts such as Thai, a token is one letter, which is too common to be a term. The term there
# is the n-gram of tokens that starts at that letter. Each pair is a script and its n.
_NGRAM_SIZES = ((regex.compile(f"[{KANA}]"), 3), (regex.compile(f"[{SOUTHEAST_ASIAN}]"), 4))


def audit_language(languages: Sequence[str]) -> str:
    """Choose the language in which to audit a parallel dialogue. The result applies to all its languages."""
    return "en" if "en" in languages else min(languages)


def audited_text(dialogue: Dialogue) -> tuple[str, ...]:
    """Return the dialogue's utterances in the language that the audit uses."""
    return dialogue.utterances[audit_language(list(dialogue.utterances))]


def only_in_language(language: str, dialogues: Sequence[Dialogue]) -> list[Dialogue]:
    """Return the dialogues that have this language, with only their text in this language."""
    return [
        Dialogue({language: dialogue.utterances[language]})
        for dialogue in dialogues
        if language in dialogue.utterances
    ]


def terms(dialogue: Dialogue) -> list[str]:
    """Return one term for each token of the dialogue, in the language that the audit uses."""
    text = "\n".join(audited_text(dialogue))
    tokens = letter_tokens(text) or word_tokens(text)
    if text.isascii():
        return tokens
    units = list(tokens)
    for script, n in _NGRAM_SIZES:
        for position, token in enumerate(tokens if script.search(text) else ()):
            if script.match(token):
                units[position] = "".join(tokens[position : position + n])
    return units
