"""How scores and users' text are shown, in every format."""

import re
from collections.abc import Mapping

from rich.text import Text

METRIC_TITLES = {
    "bleu1": "BLEU-1",
    "bleu2": "BLEU-2",
    "bleu3": "BLEU-3",
    "bleu4": "BLEU-4",
    "dist1": "Dist-1",
    "dist2": "Dist-2",
    "f1_char": "F1-char",
    "f1_word": "F1-word",
    "sacrebleu": "sacreBLEU",
    "bleurt": "BLEURT",
    "length": "Length",
    "verbatim": "Verbatim",
}

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def score_text(score: float | None) -> str:
    """Two decimals in five characters; nothing for an absent score."""
    if score is None:
        return ""
    return f"{score:.1f}" if abs(score) >= 99.995 else f"{score:.2f}"


def visible(text: str) -> str:
    """The text on one line, with control characters spelt out so that a terminal does not obey them."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def plain(text: str, style: str = "") -> Text:
    """Text in which rich reads no markup and no emoji codes."""
    return Text(visible(text), style=style)


def subset_titles(sizes: Mapping[str, int]) -> dict[str, str]:
    """The subsets worth a table. One that equals `all` is named in its title and not repeated."""
    if "leaked" not in sizes:
        return {"all": f"all = clean: {sizes['all']:,} examples, none leaked"}
    if "clean" not in sizes:
        return {"all": f"all = leaked: {sizes['all']:,} examples, none clean"}
    return {subset: f"{subset}: {size:,} examples" for subset, size in sizes.items()}
