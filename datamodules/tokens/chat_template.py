"""A pretrained model's chat template, applied so that users' text cannot produce a special token.

A thought is the reasoning that some models write between `<think>` tags, before their reply.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError
from tokenizers import Encoding, Tokenizer

from retort_core.errors import UserError

THINK_TAGS = ("<think>", "</think>")
_THOUGHT = "\na\n".join(THINK_TAGS) + "\n\n"
_MARK = "Xq7Turn"  # stands for a turn's text, to find where a template puts that text
# While a prompt is rendered, this character is inserted into any special token that a user has typed, so that
# the token is not recognised. It is a lone surrogate, which valid text never contains.
_ESCAPE = "\ud800"
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# The date for templates that print today's date. It is also the fallback date in Llama 3's templates.
_FIXED_DATE = date(2024, 7, 26)


class Message(NamedTuple):
    role: str
    content: str


def self_contained(template: str, special_tokens: Mapping[str, Any]) -> str:
    """Return the template with its special tokens and date built in, so that a run's prompts never change."""
    head = [f"set {name} = {jinja_value(token)}" for name, token in special_tokens.items()]
    dated = _DATE.sub(lambda call: jinja_value(_FIXED_DATE.strftime(call[2])), template)
    return "".join(f"{{%- {statement} %}}\n" for statement in head) + dated


def jinja_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def render(template: str, messages: Iterable[Message], add_generation_prompt: bool = True) -> str:
    """Return the text that `apply_chat_template` would tokenise."""
    # Commands that use no model import this module, and transformers takes seconds to load.
    from transformers.utils.chat_template_utils import render_jinja_template

    chat: Any = [message._asdict() for message in messages]
    # The template of a model that Retort exported can append labels and a language tag as text. They are set
    # to empty here, because Retort appends them as token ids.
    rendered: Any = render_jinja_template(
        [chat], chat_template=template, add_generation_prompt=add_generation_prompt, labels="", language=""
    )
    ((text,), _) = rendered
    return str(text)


@lru_cache(maxsize=4096)
def around_turns(
    template: str, roles: tuple[str, ...], add_generation_prompt: bool = True
) -> list[str] | None:
    """Return the template's text before, between and after turns with these roles.

    Return None if the template rejects the roles or leaves a turn out.
    """
    try:
        parts = render(template, [Message(role, _MARK) for role in roles], add_generation_prompt).split(_MARK)
    except (TemplateError, TypeError):
        return None
    return parts if len(parts) == len(roles) + 1 else None


def accepted(template: str, messages: list[Message]) -> list[Message]:
    """Return the messages unchanged if the template accepts their roles, or else as an alternating chat."""
    if around_turns(template, tuple(role for role, _ in messages)):
        return messages
    system = messages[:1] if messages[0].role == "system" else []
    kept = [*system, *alternating(messages[len(system) :])]
    return kept if around_turns(template, tuple(role for role, _ in kept)) else alternating(messages)


def alternating(messages: list[Message]) -> list[Message]:
    """Merge messages into alternating turns. Add empty turns so that the user speaks first and last."""
    runs = groupby(messages, lambda message: "assistant" if message.role == "assistant" else "user")
    chat = [Message(role, "\n\n".join(content for _, content in run)) for role, run in runs]
    if not chat or chat[0].role == "assistant":
        chat.insert(0, Message("user", ""))
    return [*chat, Message("user", "")] if chat[-1].role == "assistant" else chat


def _any_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"


def _special_token_names(tokenizer: Tokenizer) -> list[str]:
    return [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]


def without_special_tokens(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[str]:
    """Return the parts of the texts between their special tokens."""
    special_tokens = re.compile(_any_of(_special_token_names(tokenizer)))
    return (part for text in texts for part in special_tokens.split(text))


class Prompt(NamedTuple):
    messages: list[Message]
    text: str
    encoding: Encoding


class ChatTemplate:
    """A chat template that tokenises each prompt as a whole, as `apply_chat_template` does.

    The special tokens are renamed with a secret prefix. The tokens that the template writes get that prefix,
    and the same strings in users' text do not.
    """

    def __init__(self, template: str, renamed: Callable[[str], Tokenizer], eos: int) -> None:
        """Prepare the template. `renamed(prefix)` returns the tokenizer with prefixed special tokens."""
        self.template, self._secret = template, f"control {secrets.token_hex(8)}"
        self._tokenizer = renamed(self._secret)
        names = _any_of(name.removeprefix(self._secret) for name in _special_token_names(self._tokenizer))
        self._special_token_start, self._unescaped_special_token = (
            re.compile(f"(?=(?:{names}))."),
            re.compile(f"(?:{names})(?!{_ESCAPE})"),
        )

        # Replies are tokenised after a dummy prompt, because the same text may get other ids on its own.
        self._question = Message("user", "?")
        self._dummy_prompt = self._text([self._question])
        self._ids_of_lead_in = {start: self._ids([start])[0] for start in (self._dummy_prompt, "a\n", "")}
        opening, _, closing = self._whole_chat(_MARK).partition(_MARK)
        end = self._tokenizer.decode([eos], skip_special_tokens=False).strip(" ")
        self._from_eos = closing[closing.index(end) :] if end in closing else ""
        # What the assistant writes before its words, such as an empty thought or a message header.
        header = self._after_prompt(opening, "").rstrip(" ")
        self.opening = self._continuations([header])[0] if header.strip() else []

    def prompts(self, chats: Sequence[list[Message]]) -> list[Prompt]:
        chats = [accepted(self.template, messages) for messages in chats]
        texts = list(map(self._text, chats))
        return list(map(Prompt, chats, texts, self._tokenizer.encode_batch(texts, add_special_tokens=False)))

    def turns(self, prompt: Prompt) -> np.ndarray:
        """Return, for each token, the number of the message whose content it belongs to, or -1."""
        around = around_turns(self.template, tuple(role for role, _ in prompt.messages)) or []
        starts, ends = np.array(prompt.encoding.offsets).T
        numbers, place = np.full(len(starts), -1, np.int16), 0
        for number, ((_, content), before) in enumerate(zip(prompt.messages, around, strict=False)):
            place += len(self._with_secret_prefix(before).strip())
            if (start := prompt.text.find(content.strip(), place)) >= 0:  # a template may rewrite a turn
                place = start + len(content.strip())
                numbers[(ends > start) & (starts < place)] = number
        return numbers

    def frames(self) -> tuple[int, int]:
        """Estimate the tokens that the template adds: a fixed number per prompt, and a number per message."""
        (content,) = map(len, self._ids([_MARK]))
        chats = (["user"], ["system", "user"], ["user", "assistant", "user"])
        prompts = self.prompts([[Message(role, _MARK) for role in roles] for roles in chats])
        one_turn, grounded, three_turns = (
            len(prompt.encoding) - content * len(roles) for prompt, roles in zip(prompts, chats, strict=True)
        )
        per_message = max(0, -((one_turn - three_turns) // 2))
        return max(one_turn, grounded) - per_message + 1, per_message

    def reply_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids that the assistant writes after the prompt for each text, without the end token."""
        return self._continuations(
            [self._after_prompt(self._whole_chat(text).removesuffix(self._from_eos), text) for text in texts]
        )

    def without_opening(self, ids: Sequence[int]) -> Sequence[int]:
        """Return a reply's ids after `opening`, the header that the assistant writes before its words.

        Anything before that header, such as reasoning, is dropped too.
        """
        size = len(self.opening)
        starts = range(len(ids) - size + 1) if size else ()
        return next(
            (ids[start + size :] for start in starts if list(ids[start : start + size]) == self.opening), ids
        )

    def _after_prompt(self, chat: str, reply: str) -> str:
        """Return the part of `chat`, a rendered prompt and reply, that follows the prompt.

        If `chat` does not start with the prompt, return `reply`. This happens with templates that end the
        prompt with `<think>`, but leave that tag out once the reply is added.
        """
        if chat.startswith(self._dummy_prompt):
            return chat[len(self._dummy_prompt) :]
        is_open = self._dummy_prompt.rstrip().endswith(THINK_TAGS[0])
        return reply.removeprefix(THINK_TAGS[0]).lstrip() if is_open else reply

    def _continuations(self, texts: list[str]) -> list[list[int]]:
        """Return each text's ids as they follow the prompt.

        If a token would span the boundary, the text is encoded after a line break instead, or else alone.
        """
        ids_by_text: dict[str, list[int]] = {}
        for start, start_ids in self._ids_of_lead_in.items():
            waiting = [text for text in texts if text not in ids_by_text]
            for text, ids in zip(waiting, self._ids([start + text for text in waiting]), strict=True):
                if ids[: len(start_ids)] == start_ids:
                    ids_by_text[text] = ids[len(start_ids) :]
        return [ids_by_text[text] for text in texts]

    def _whole_chat(self, reply: str) -> str:
        return self._text([self._question, Message("assistant", reply)], add_generation_prompt=False)

    def _text(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        """Render the messages. Only the special tokens that the template writes get the secret prefix."""
        escaped = [
            Message(role, self._special_token_start.sub(rf"\g<0>{_ESCAPE}", content))
            for role, content in messages
        ]
        try:
            return self._with_secret_prefix(render(self.template, escaped, add_generation_prompt)).replace(
                _ESCAPE, ""
            )
        except TemplateError as error:
            raise UserError(
                f"The model's chat template rejects {messages[-1].content[:60]!r}: {error}"
            ) from error

    def _with_secret_prefix(self, text: str) -> str:
        return self._unescaped_special_token.sub(rf"{self._secret}\g<0>", text)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [text.ids for text in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def with_thinking(template: str, tokenizer: Tokenizer, has_thoughts: bool, will_train: bool) -> str:
    """Return the template, with `enable_thinking` defaulting to `has_thoughts` where that is needed.

    `has_thoughts` says whether the training text contains thoughts. With no training and no thoughts,
    thinking is turned off. Otherwise the default is set only if a prompt needs it to be a prefix of the same
    chat with its reply, as training requires.
    """
    explicit = (
        f"{{%- set enable_thinking = enable_thinking | default({jinja_value(has_thoughts)}) %}}\n{template}"
    )
    if not (will_train or has_thoughts):
        # With thinking on, the model would spend the reply's tokens on a thought, which would be scored.
        return explicit
    chat = [Message("user", "?"), Message("assistant", f"{_THOUGHT}a" if has_thoughts else "a")]
    texts = [render(template, chat, False), render(template, chat[:1]), render(explicit, chat[:1])]
    finished, *prompts = (text.ids for text in tokenizer.encode_batch(texts, add_special_tokens=False))
    default_matches, explicit_matches = (finished[: len(prompt)] == prompt for prompt in prompts)
    return explicit if explicit_matches and not default_matches else template
