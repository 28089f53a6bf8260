"""The tokenizer of a causal model, whose turns are joined by a chat template or else by line breaks."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from tokenizers import Tokenizer

from datamodules.tokens.chat_template import (
    THINK_TAGS,
    around_turns,
    self_contained,
    with_thinking,
    without_special_tokens,
)
from datamodules.tokens.tokenizer import ControlTokenOptions, DialogueTokenizer, TokenLayout, add_controls
from datamodules.tokens.trimming import trimmed
from retort_core.errors import UserError
from retort_core.text import closed_up

# The roles that may follow each role. "start" is the start of the chat.
_ROLE_PAIRS = {"start": ("system", "user", "assistant"), "system": ("user", "assistant")}
_ROLE_PAIRS |= {"assistant": ("user",), "user": ("assistant",)}
_SAMPLE_CHATS = (
    ("user", "assistant"),
    ("user", "assistant", "user"),
    ("system", "user"),
    ("user", "assistant", "tool"),
)


def causal_tokenizer(
    pretrained: Any, training_text: Iterable[str], trim: bool, will_train: bool = True
) -> DialogueTokenizer:
    """Wrap the `transformers` tokenizer `pretrained`.

    With `trim`, the vocabulary is reduced to what `training_text` needs. The tokens for labels and languages
    are added later, by `with_controls`.
    """
    tokenizer, texts = pretrained.backend_tokenizer, list(training_text)
    # If most texts have a space before their final punctuation, the corpus is pre-tokenised.
    closes_spaces = 2 * sum(bool(re.search(r" [.!?]$", text)) for text in texts) > len(texts)
    trimming_text: Iterable[str] = map(closed_up, texts) if closes_spaces else texts
    template, separators = None, dict[str, list[str]]()
    if pretrained.chat_template:
        has_thoughts = any(THINK_TAGS[1] in text for text in texts)
        template = self_contained(pretrained.get_chat_template(), pretrained.special_tokens_map)
        _template_markup(template)  # raises UserError for an unusable template
        template = with_thinking(template, tokenizer, has_thoughts, will_train)
        prompt_markup, chat_markup = _template_markup(template)
        tokenizer = _with_special_tokens(
            tokenizer, "".join(prompt_markup + chat_markup), THINK_TAGS if has_thoughts else ()
        )
        # The pieces that follow a reply: at the end of a chat, and before another user turn.
        after_reply = [_pieces_after_word(tokenizer, text) for text in (chat_markup[2], prompt_markup[2])]
        # A text is tokenised differently after a special token, a line break and a space. Trimming must keep
        # the pieces of all three forms.
        trimming_text = chain(
            (f"{text}\n{text} {text}" for text in trimming_text),
            without_special_tokens(tokenizer, [*prompt_markup, *chat_markup, "system\n"]),
        )
    else:
        has_line_ends = "\n" in pretrained.decode(pretrained.encode("a\nb", add_special_tokens=False))
        start = tokenizer.encode(pretrained.bos_token or "", add_special_tokens=False).tokens
        after_reply = [_pieces_after_word(tokenizer, "\n" if has_line_ends else pretrained.eos_token or "")]
        separators = {
            f"{before}>{role}": start if before == "start" else after_reply[0]
            for before, roles in _ROLE_PAIRS.items()
            for role in roles
        }
    end = _end_of_reply(tokenizer, after_reply, pretrained.eos_token)
    if end is None:
        raise UserError("The tokenizer of model.pretrained has no token that can end a turn, such as an EOS.")
    if trim:
        tokenizer = trimmed(tokenizer, trimming_text, 0, [end, *chain.from_iterable(separators.values())])
    layout = TokenLayout(
        pad=tokenizer.token_to_id(end),  # any id will do, since masks mark the padding
        eos=tokenizer.token_to_id(end),
        source_start=[],
        labels={},
        language_tags={},
        decoder_prefixes={},
        first_new_id=tokenizer.get_vocab_size(),
        chat_template=template,
        separators={key: list(map(tokenizer.token_to_id, sep)) for key, sep in separators.items()} or None,
        closes_spaces=closes_spaces,
        template_tokens=_template_tokens(tokenizer, template, end) if template else None,
    )
    return DialogueTokenizer(tokenizer.to_str(), layout)


def _template_markup(template: str) -> tuple[list[str], list[str]]:
    """Return the template's text around the turns of a prompt, and around the turns of a finished chat."""
    prompt_markup = around_turns(template, ("user", "assistant", "user"))
    chat_markup = around_turns(template, ("user", "assistant"), add_generation_prompt=False)
    if prompt_markup is None or chat_markup is None:
        raise UserError(
            "The chat template of model.pretrained is not supported: it must show each turn of a "
            "user-assistant chat exactly once."
        )
    return prompt_markup, chat_markup


def _template_tokens(tokenizer: Tokenizer, template: str, end: str) -> list[int]:
    """Return the ids of the end token, and of the special tokens and `<think>` tags in the template."""
    markups = [
        around_turns(template, roles, add_generation_prompt=roles[-1] != "assistant")
        for roles in _SAMPLE_CHATS
    ]
    text = "".join(part for markup in markups for part in markup or ())
    written = {tokenizer.token_to_id(end), *tokenizer.encode(text, add_special_tokens=False).ids}
    tags = [tag for tag in THINK_TAGS if tag in template]
    return [
        number
        for number, token in sorted(tokenizer.get_added_tokens_decoder().items())
        if (token.special and number in written) or token.content in tags
    ]


def _with_special_tokens(tokenizer: Tokenizer, markup: str, excluded: Sequence[str]) -> Tokenizer:
    """Make the added tokens in `markup` special, so that no text produces them and no reply shows them.

    `markup` is the text that the chat template writes around the turns. Tokens in `excluded` are not changed.
    """
    spec = json.loads(tokenizer.to_str())
    for token in spec["added_tokens"]:
        name = token["content"]
        token["special"] |= (
            name in markup and name not in excluded and bool(re.fullmatch(r"<.+>|\[.+\]", name))
        )
    return Tokenizer.from_str(json.dumps(spec))


def _end_of_reply(tokenizer: Tokenizer, after_reply: list[list[str]], eos: str | None) -> str | None:
    """Return the token that ends a reply.

    That is the EOS if the EOS follows every reply. Otherwise it is the first special token after a reply, or
    else a line break, or else the EOS.
    """
    if all(eos in pieces for pieces in after_reply):
        return eos
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    pieces = list(chain.from_iterable(after_reply))
    line_ends = (piece for piece in pieces if "\n" in tokenizer.decode([tokenizer.token_to_id(piece) or 0]))
    return next(chain((piece for piece in pieces if piece in special), line_ends), eos)


def _pieces_after_word(tokenizer: Tokenizer, text: str) -> list[str]:
    """Tokenise the text as if it followed a word, so that SentencePiece adds no leading space."""
    ids, first = (tokenizer.encode(sample, add_special_tokens=False).ids for sample in ("a" + text, "a"))
    return [str(tokenizer.id_to_token(token)) for token in ids[len(first) :]]


def with_controls(
    plain: DialogueTokenizer, languages: Sequence[str], controls: ControlTokenOptions
) -> DialogueTokenizer:
    """Return the tokenizer `plain` with the label tokens and language tags that `controls` asks for."""
    tokenizer = Tokenizer.from_str(plain.definition)
    labels, tags = add_controls(tokenizer, {name: f"<language:{name}>" for name in languages}, controls)
    layout = replace(plain.layout, labels=labels, language_tags=tags, first_new_id=len(plain))
    return DialogueTokenizer(tokenizer.to_str(), layout)
