"""Whether a reasoning model's template is told to think, where its own default would give wrong results."""

from tokenizers import Tokenizer

from datamodules.tokens.chat_template import THINK_TAGS, Message, jinja_value, render

_THOUGHT = "\na\n".join(THINK_TAGS) + "\n\n"


def with_thinking(template: str, tokenizer: Tokenizer, has_thoughts: bool, will_train: bool) -> str:
    """The template as it is, or with `enable_thinking` set to whether the training text `has_thoughts`."""
    told = (
        f"{{%- set enable_thinking = enable_thinking | default({jinja_value(has_thoughts)}) %}}\n{template}"
    )
    if not (will_train or has_thoughts):
        return told  # or it would spend a reply's tokens on a thought, which would then be scored
    chat = [Message("user", "?"), Message("assistant", _THOUGHT * has_thoughts + "a")]
    texts = [render(template, chat, False), render(template, chat[:1]), render(told, chat[:1])]
    finished, *prompts = (text.ids for text in tokenizer.encode_batch(texts, add_special_tokens=False))
    plain_leads_there, told_leads_there = (finished[: len(prompt)] == prompt for prompt in prompts)
    return told if told_leads_there and not plain_leads_there else template
