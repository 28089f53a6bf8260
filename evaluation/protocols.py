"""Scoring protocols and their signatures. A protocol specifies the tokenization and BLEU's smoothing.

A signature is a line of text that records how scores were computed, as in sacreBLEU. The protocol `released`
follows the evaluation script that was released with the XDailyDialog corpus.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import version

from retort_core.errors import UserError, require_choice
from retort_core.text import UNSPACED_LANGUAGES, unspaced_language, word_tokens


@dataclass(frozen=True)
class Protocol:
    tokens: Callable[[str], list[str]]
    smoothing: int  # the number of BLEU's smoothing technique in Chen and Cherry (2014) and in NLTK
    description: str


PROTOCOLS = {
    "words": Protocol(word_tokens, smoothing=1, description="tok:words2|norm:nfkc|case:lower"),
    "released": Protocol(str.split, smoothing=3, description="tok:space|norm:none|case:mixed"),
}
VALIDATION_PART = "split:valid"  # in the signature of scores on the validation split
_LANGUAGE_ALIASES = {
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
    return _LANGUAGE_ALIASES.get(base, base)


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


def scoring_language(references: Iterable[str], declared: str = "en") -> str:
    """Return the language in which to score.

    This is normally `declared`. If that language uses spaces but the references are in a script without them,
    such as Chinese, the references' language is returned, because `declared` may be only a default.
    """
    if base_language(declared) in UNSPACED_LANGUAGES:
        return declared
    return unspaced_language(" ".join(references)) or declared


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


def lasting_parts(signature_text: str) -> list[str]:
    """Return the parts of a signature that stay the same when this version of Retort rescores old replies."""
    updated_by_rescoring = ("sacrebleu:", "nrefs:", "tok:words", "unk:")
    return [part for part in signature_text.split("|") if not part.startswith(updated_by_rescoring)]
