"""Scoring protocols, which fix the tokenization and BLEU's smoothing, and their signatures.

A signature is a line of text that records how scores were computed, as in sacreBLEU. The protocol `released`
follows XDailyDialog's released script.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import version

from retort_core.errors import UserError, require_choice
from retort_core.text import UNSPACED_LANGUAGES, unspaced_language, word_tokens


@dataclass(frozen=True)
class Protocol:
    tokens: Callable[[str], list[str]]
    smoothing: int  # the method's number in Chen and Cherry (2014) and in NLTK
    description: str


PROTOCOLS = {
    "words": Protocol(word_tokens, smoothing=1, description="tok:words2|norm:nfkc|case:lower"),
    "released": Protocol(str.split, smoothing=3, description="tok:space|norm:none|case:mixed"),
}
VALIDATION_PART = "split:valid"  # in the signature of scores on the validation split
_OTHER_CODES = {
    "zho": "zh",
    "cmn": "zh",
    "jp": "ja",
    "jpn": "ja",
    "tha": "th",
    "lao": "lo",
    "khm": "km",
    "mya": "my",
}


def base_language(code: str) -> str:
    base = code.strip().lower().replace("_", "-").partition("-")[0]
    return _OTHER_CODES.get(base, base)


def find_protocol(name: str, language: str) -> Protocol:
    require_choice("protocol", name, PROTOCOLS)
    if name == "released" and (base := base_language(language)) in UNSPACED_LANGUAGES:
        language_name = "Chinese" if base == "zh" else f"the language {base}"
        raise UserError(
            f"The protocol `released` splits at spaces, but {language_name} is written without spaces. Use "
            "the protocol `words`."
        )
    return PROTOCOLS[name]


def sacrebleu_tokenizer(language: str) -> str:
    base = base_language(language)
    return "zh" if base == "zh" else "char" if base in UNSPACED_LANGUAGES else "13a"


def scoring_language(references: Iterable[str], named: str = "en") -> str:
    """Return the language in which to score.

    This is normally the `named` language. But `named` may be only a default, so references in a script
    without spaces, such as Chinese, override a language that is written with spaces.
    """
    if base_language(named) in UNSPACED_LANGUAGES:
        return named
    return unspaced_language(" ".join(references)) or named


def signature(protocol: str = "words", references: int = 1, split: str = "test") -> str:
    """Return the protocol's signature. Scores are comparable only if their signatures are equal.

    `references` is the largest number of references of any example. `split` is `test` or `valid`.
    """
    require_choice("protocol", protocol, PROTOCOLS)
    description, smoothing = PROTOCOLS[protocol].description, PROTOCOLS[protocol].smoothing
    nrefs = f"|nrefs:{references}" if references > 1 else ""
    validation = f"|{VALIDATION_PART}" if split == "valid" else ""
    return (
        f"protocol:{protocol}|{description}|unk:unmatched|smooth:{smoothing}{nrefs}{validation}"
        f"|sacrebleu:{version('sacrebleu')}"
    )


def lasting_parts(signed: str) -> list[str]:
    """Return the parts of a signature that would not change if this release rescored the replies."""
    updated_by_rescoring = ("sacrebleu:", "nrefs:", "tok:words", "unk:")
    return [part for part in signed.split("|") if not part.startswith(updated_by_rescoring)]
