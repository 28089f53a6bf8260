"""The part of an unfinished reply that is safe to send, because no later token can change it."""

import re
from collections.abc import Sequence

from datamodules.tokens.tokenizer import DialogueTokenizer

_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
_INCOMPLETE_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def settled_text(tokenizer: DialogueTokenizer, ids: Sequence[int]) -> str:
    """Return text that the reply will start with, whichever tokens follow `ids`."""
    end = len(ids)
    while end and _may_join_next_token(tokenizer, ids[end - 1]):
        end -= 1
    ids = ids[:end]
    # Some chat templates open a reply with a header. Send nothing until that header appears, because any text
    # before it, such as reasoning, will be dropped.
    has_header = tokenizer.layout.chat_template and tokenizer.template.opening
    if has_header and len(tokenizer.template.without_opening(ids)) == len(ids):
        return ""
    (text,) = tokenizer.decode([ids])
    return text.rstrip(_INCOMPLETE_CHARACTER).rstrip()


def _may_join_next_token(tokenizer: DialogueTokenizer, token: int) -> bool:
    """Return whether the token is a single byte, or has no text.

    Consecutive byte tokens are decoded together, even across tokens without text. One invalid byte then
    changes the text of them all.
    """
    return bool(_BYTE_PIECE.fullmatch(tokenizer.piece(token))) or tokenizer.decode([[token]]) == [""]


def before_stop(text: str, stops: Sequence[str]) -> str:
    """Return the text before the stop sequence that ends earliest, or all the text if there is none."""
    spans = [(start + len(stop), start) for stop in stops if (start := text.find(stop)) >= 0]
    return text[: min(spans)[1]] if spans else text


def before_possible_stop(text: str, stops: Sequence[str]) -> str:
    """Return the text before any stop sequence, including a partial one at the end of the text."""
    if (stopped := before_stop(text, stops)) != text:
        return stopped
    partial_lengths = (size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
    return text[: len(text) - max(partial_lengths, default=0)]
