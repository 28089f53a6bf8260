"""How a causal model's turns are joined: as its chat template says, or else by line ends."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from datamodules.tokens.tokenizer import Controls, DialogueTokenizer, TokenLayout, add_controls
from datamodules.tokens.trimming import trimmed
from retort_core.errors import UserError
from retort_core.text import closed_up

_MARK = "Xq7Turn"  # stands for a turn's text


def joint_texts(pretrained: Any) -> dict[str, str]:
    """What stands between two turns, by their roles. `pretrained` is a `transformers` tokenizer."""
    if not pretrained.chat_template:
        has_line_ends = "\n" in pretrained.decode(pretrained.encode("a\nb", add_special_tokens=False))
        start, joint = pretrained.bos_token or "", "\n" if has_line_ends else pretrained.eos_token
        return _by_roles([start, joint, joint, joint], [start, joint], start, joint)
    usual = _around(pretrained, "user", "assistant", "user")
    if usual is None:
        raise UserError("The chat template of model.pretrained does not show each turn of a plain chat once.")
    if usual[0].endswith(" ") and usual[1] == usual[3] + " ":
        usual[3] = usual[1]  # the prompt leaves that space to the reply's first piece
    # A template may refuse a system prompt, or a chat that the assistant opens. A user's turn then stands in.
    system = _around(pretrained, "system", "user") or [usual[0], "\n\n"]
    opening = _around(pretrained, "assistant", "user") or [usual[0] + usual[3]]
    after_system = _around(pretrained, "system", "assistant", "user") or ["", system[1] + usual[3]]
    return _by_roles(usual, system, opening[0], after_system[1])


def _around(pretrained: Any, *roles: str) -> list[str] | None:
    """The text before, between and after the turns, where the assistant is to answer."""
    messages = [{"role": role, "content": _MARK} for role in roles]
    with suppress(TemplateError):
        # An export's template would add its labels and language tag, which are no part of a joint.
        text = pretrained.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            labels="",
            language="",
        )
        return parts if len(parts := text.split(_MARK)) == len(roles) + 1 else None
    return None


def _by_roles(usual: list[str], system: list[str], opening: str, after_system: str) -> dict[str, str]:
    return {
        "start>system": system[0],
        "start>user": usual[0],
        "start>assistant": opening,
        "system>user": system[1],
        "system>assistant": after_system,
        "assistant>user": usual[2],
        "user>assistant": usual[3],
    }


def causal_tokenizer(pretrained: Any, training_text: Iterable[str], trim: bool) -> DialogueTokenizer:
    """As yet without control tokens."""
    tokenizer, texts, joints = pretrained.backend_tokenizer, list(training_text), joint_texts(pretrained)
    closes_spaces = 2 * sum(bool(re.search(r" [.!?]$", text)) for text in texts) > len(texts)
    # A space before an utterance belongs to its first piece, unless the tokenizer puts one there anyway.
    bare, spaced = (tokenizer.encode(text, add_special_tokens=False).ids for text in ("a", "a a"))
    leading_space = joints["user>assistant"].endswith(" ") and bare[-1] != spaced[-1]
    pieces = {
        key: _pieces(tokenizer, text.rstrip(" "), key.startswith("start")) for key, text in joints.items()
    }
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    line_ends = [
        own for own in pieces["assistant>user"] if "\n" in tokenizer.decode([tokenizer.token_to_id(own)])
    ]
    end = next(
        iter([*(own for own in pieces["assistant>user"] if own in special), *line_ends]), pretrained.eos_token
    )
    if end is None or not pieces["user>assistant"]:
        raise UserError("The tokenizer of model.pretrained has nothing that ends a turn.")
    if trim:
        prepared = (" " * leading_space + (closed_up(text) if closes_spaces else text) for text in texts)
        tokenizer = trimmed(
            tokenizer, prepared, 0, [end, *(piece for own in pieces.values() for piece in own)]
        )
    layout = TokenLayout(
        pad=tokenizer.token_to_id(end),  # any id will do, since masks mark the padding
        eos=tokenizer.token_to_id(end),
        source_start=[],
        labels={},
        language_tags={},
        decoder_prefixes={},
        first_new_id=tokenizer.get_vocab_size(),
        joints={key: list(map(tokenizer.token_to_id, own)) for key, own in pieces.items()},
        closes_spaces=closes_spaces,
        leading_space=leading_space,
    )
    return DialogueTokenizer(tokenizer.to_str(), layout)


def _pieces(tokenizer: Tokenizer, text: str, starts: bool) -> list[str]:
    """As they come after a word, where SentencePiece puts no space in front."""
    before = "" if starts else "a"
    ids, first = (tokenizer.encode(own, add_special_tokens=False).ids for own in (before + text, before))
    return [str(tokenizer.id_to_token(own)) for own in ids[len(first) :]]


def with_controls(
    plain: DialogueTokenizer, languages: Sequence[str], controls: Controls
) -> DialogueTokenizer:
    tokenizer = Tokenizer.from_str(plain.definition)
    labels, tags = add_controls(tokenizer, {name: f"<language:{name}>" for name in languages}, controls)
    layout = replace(plain.layout, labels=labels, language_tags=tags, first_new_id=len(plain))
    return DialogueTokenizer(tokenizer.to_str(), layout)
