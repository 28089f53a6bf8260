"""How text is cut into tokens and how BLEU is smoothed, and the signature that records both."""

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
        lacking = "Chinese" if base == "zh" else f"the language {base}"
        raise UserError(f"Protocol released splits at spaces, which {lacking} lacks. Use protocol words.")
    return PROTOCOLS[name]


def sacrebleu_tokenizer(language: str) -> str:
    base = base_language(language)
    return "zh" if base == "zh" else "char" if base in UNSPACED_LANGUAGES else "13a"


def scoring_language(references: Iterable[str], named: str = "en") -> str:
    """The references' script goes before the name of a language with spaces, which may be a mere default."""
    return (
        named
        if base_language(named) in UNSPACED_LANGUAGES
        else unspaced_language(" ".join(references)) or named
    )


def signature(protocol: str = "words", references: int = 1) -> str:
    """Scores can be compared only if their signatures are equal. `references` is the most of any example."""
    require_choice("protocol", protocol, PROTOCOLS)
    chosen, several = PROTOCOLS[protocol], f"|nrefs:{references}" * (references > 1)
    return (
        f"protocol:{protocol}|{chosen.description}|unk:unmatched|smooth:{chosen.smoothing}{several}"
        f"|sacrebleu:{version('sacrebleu')}"
    )


def lasting_parts(signed: str) -> list[str]:
    """What scoring the same replies again, here and now, would not make equal."""
    renewed = ("sacrebleu:", "nrefs:", "tok:words", "unk:")
    return [part for part in signed.split("|") if not part.startswith(renewed)]
