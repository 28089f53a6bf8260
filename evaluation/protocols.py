"""How text is cut into tokens and how BLEU is smoothed, and the signature that records both."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version

from retort_core.errors import UserError, require_choice
from retort_core.text import word_tokens


@dataclass(frozen=True)
class Protocol:
    tokens: Callable[[str], list[str]]
    smoothing: int  # the method's number in Chen and Cherry (2014) and in NLTK
    description: str


PROTOCOLS = {
    "words": Protocol(word_tokens, smoothing=1, description="tok:words|norm:nfkc|case:lower"),
    "released": Protocol(str.split, smoothing=3, description="tok:space|norm:none|case:mixed"),
}


def is_chinese(language: str) -> bool:
    return language.strip().lower().replace("_", "-").partition("-")[0] == "zh"


def find_protocol(name: str, language: str) -> Protocol:
    require_choice("protocol", name, PROTOCOLS)
    if name == "released" and is_chinese(language):
        raise UserError("Protocol released splits at spaces, which Chinese lacks. Use protocol words.")
    return PROTOCOLS[name]


def signature(protocol: str = "words") -> str:
    """Scores can be compared only if their signatures are equal."""
    require_choice("protocol", protocol, PROTOCOLS)
    chosen = PROTOCOLS[protocol]
    return (
        f"protocol:{protocol}|{chosen.description}|smooth:{chosen.smoothing}|sacrebleu:{version('sacrebleu')}"
    )
