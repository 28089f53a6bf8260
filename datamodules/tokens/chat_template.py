"""A chat template under which plain `transformers` gives a causal model the ids that a run gives it."""

import json
from collections.abc import Sequence
from importlib.resources import files
from itertools import product, takewhile

from tokenizers import Tokenizer

from datamodules.tokens.tokenizer import DialogueTokenizer
from retort_core.text import CONTRACTED_ENDINGS, NEEDLESS_SPACES

_WORD = "a"  # stands for a turn's text


def chat_template(tokenizer: DialogueTokenizer, labels: str, languages: Sequence[str]) -> str:
    """It takes `labels` and `language`, whose defaults are these labels and the first of `languages`."""
    layout, piece, plain = tokenizer.layout, tokenizer.piece, Tokenizer.from_str(tokenizer.definition)
    joints, (word,) = layout.joints or {}, tokenizer.encode([_WORD])

    def spelt(key: str, ids: list[int], before_turn: bool = False) -> str:
        return _text_of(plain, ids, [] if key.startswith("start") else word, word if before_turn else [])

    names = {
        "joints": {key: spelt(key, ids, before_turn=True) for key, ids in joints.items()},
        "prompts": {key: spelt(key, ids) for key, ids in joints.items() if key.endswith(">assistant")},
        "end_of_turn": spelt("assistant", _end_of_turn(plain, joints["assistant>user"], layout.eos)),
        "default_labels": labels,
        "tags": {language: piece(tag) for language, tag in layout.language_tags.items()},
        "first_language": languages[0],
        "one_line": tokenizer.ends_at_line_end,
        "closes_spaces": bool(layout.closes_spaces),
        "endings": CONTRACTED_ENDINGS,
        "needless_spaces": NEEDLESS_SPACES,
    }
    head = "".join(
        f"{{%- set {key} = {json.dumps(own, ensure_ascii=False)} -%}}\n" for key, own in names.items()
    )
    return head + files(__package__).joinpath("chat_template.jinja").read_text("utf-8").partition("\n")[2]


def _text_of(tokenizer: Tokenizer, ids: list[int], before: list[int], after: list[int]) -> str:
    """The text that gives `ids` between these words.

    Decoding alone would not do: SentencePiece puts a space before some words unasked, and not before others.
    """

    def decoded(own: list[int]) -> str:
        return tokenizer.decode(own, skip_special_tokens=False)

    start, end = decoded(before), _WORD * bool(after)
    text = decoded(before + ids + after).removeprefix(start).removesuffix(end)
    special = [own.content for own in tokenizer.get_added_tokens_decoder().values() if own.special]
    tight = text
    for token in special:
        tight = tight.replace(f"{token} ", token)
    spellings = (own + space for own, space in product((text, tight, text.rstrip(" ")), ("", " ")))
    return next(
        (
            own
            for own in spellings
            if tokenizer.encode(start + own + end, add_special_tokens=False).ids == before + ids + after
        ),
        text,
    )


def _end_of_turn(tokenizer: Tokenizer, joint: list[int], eos: int) -> list[int]:
    """The start of the joint that follows a reply: up to its end token, and the white space after that."""
    if eos not in joint:
        return [eos]
    end = joint.index(eos) + 1
    return [*joint[:end], *takewhile(lambda own: tokenizer.decode([own]).isspace(), joint[end:])]
