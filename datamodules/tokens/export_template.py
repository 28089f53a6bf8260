"""The chat template of an exported model, which makes plain `transformers` produce the same ids as Retort."""

from collections.abc import Sequence
from importlib.resources import files
from itertools import product, takewhile
from typing import Any

from tokenizers import Tokenizer

from datamodules.tokens.chat_template import jinja_value
from datamodules.tokens.tokenizer import DialogueTokenizer
from retort_core.text import CONTRACTED_ENDINGS, NEEDLESS_SPACES

_WORD = "a"  # a placeholder for a turn's text


def export_template(tokenizer: DialogueTokenizer, labels: str, languages: Sequence[str]) -> str:
    """Return the Jinja template, whose generation prompt ends with any labels and language tag.

    Callers of the template can pass `labels` and `language`. The defaults are this function's `labels` and
    `languages[0]`.
    """
    layout = tokenizer.layout
    template = layout.chat_template or _template_from_separators(tokenizer)
    if layout.closes_spaces or tokenizer.ends_at_line_end:
        preparation = _jinja(
            "prepared_messages",
            one_line=tokenizer.ends_at_line_end,
            closes_spaces=bool(layout.closes_spaces),
            endings=CONTRACTED_ENDINGS,
            needless_spaces=NEEDLESS_SPACES,
        )
        template = preparation + template
    tags = {language: tokenizer.piece(tag) for language, tag in layout.language_tags.items()}
    if not (labels or tags):
        # Skip the `set` block below, inside which a `generation` block could not mark the assistant's tokens.
        return template
    ending = _jinja("prompt_ending", default_labels=labels, tags=tags, first_language=languages[0])
    inner = template.removesuffix("\n")  # Jinja also drops a template's final newline
    # The base model may itself be a Retort export, whose template must not add labels a second time.
    start = '{%- set chat %}{%- set labels = "" %}{%- set language = "" %}\n'
    return start + inner + "{%+ endset %}\n" + ending


def _jinja(name: str, **values: Any) -> str:
    """Return one of this package's templates without its opening comment, preceded by its variables."""
    head = "".join(f"{{%- set {key} = {jinja_value(value)} -%}}\n" for key, value in values.items())
    return head + files(__package__).joinpath(f"{name}.jinja").read_text("utf-8").partition("\n")[2]


def _template_from_separators(tokenizer: DialogueTokenizer) -> str:
    """Write a template for a model that has none, from the tokens that Retort puts between its turns."""
    layout, raw_tokenizer = tokenizer.layout, Tokenizer.from_str(tokenizer.definition)
    separators, (word,) = layout.separators or {}, tokenizer.encode([_WORD])

    # A separator's key names the roles before and after it, such as "user>assistant".
    def as_text(key: str, ids: list[int], before_turn: bool = False) -> str:
        return _text_of(
            raw_tokenizer, ids, [] if key.startswith("start") else word, word if before_turn else []
        )

    return _jinja(
        "separated_template",
        separators={key: as_text(key, ids, before_turn=True) for key, ids in separators.items()},
        prompts={key: as_text(key, ids) for key, ids in separators.items() if key.endswith(">assistant")},
        following={"start": "user", "system": "user", "user": "assistant", "assistant": "user"},
        end_of_turn=as_text(
            "assistant", _end_of_turn(raw_tokenizer, separators["assistant>user"], layout.eos)
        ),
    )


def _text_of(tokenizer: Tokenizer, ids: list[int], before: list[int], after: list[int]) -> str:
    """Return the text that is tokenised as `ids` between the tokens `before` and `after`.

    Decoding is not enough, because SentencePiece adds a space before some words and not before others.
    """

    def decoded(tokens: list[int]) -> str:
        return tokenizer.decode(tokens, skip_special_tokens=False)

    start, end = decoded(before), _WORD if after else ""
    text = decoded(before + ids + after).removeprefix(start).removesuffix(end)
    special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    unspaced = text
    for token in special:
        unspaced = unspaced.replace(f"{token} ", token)
    spellings = (
        spelling + space for spelling, space in product((text, unspaced, text.rstrip(" ")), ("", " "))
    )
    return next(
        (
            spelling
            for spelling in spellings
            if tokenizer.encode(start + spelling + end, add_special_tokens=False).ids == before + ids + after
        ),
        text,
    )


def _end_of_turn(tokenizer: Tokenizer, separator: list[int], eos: int) -> list[int]:
    """Return the separator that follows a reply, up to its end token and any white space after that token."""
    if eos not in separator:
        return [eos]
    end = separator.index(eos) + 1
    return [*separator[:end], *takewhile(lambda token: tokenizer.decode([token]).isspace(), separator[end:])]
