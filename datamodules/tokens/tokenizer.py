"""The tokenizer: text to token ids and back, with control tokens that no text can produce.

Control tokens are special tokens that are not words: EOS, role markers, language tags, and labels for the
response's topic, act and emotion.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from datamodules.dialogue import ACTS, EMOTIONS, TOPICS
from datamodules.settings import Limits
from datamodules.tokens.chat_template import ChatTemplate
from retort_core.errors import UserError
from retort_core.files import read_json, write_json, write_text
from retort_core.text import UNKNOWN_WORD, UNKNOWN_WORD_SPELLINGS, closed_up

_MBART_SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]
_VISIBLE_SPACES = str.maketrans({" ": "␣", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
# The key of `separators` in layout.json. Renaming it would change every tokenizer's fingerprint (its hash),
# which kNN datastores record.
_SEPARATORS_KEY = "joints"
LABEL_TOKENS = {
    kind: [f"<{kind}:{name}>" for name in ("unknown", *names)]
    for kind, names in (("topic", TOPICS), ("act", ACTS), ("emotion", EMOTIONS))
}


@dataclass(frozen=True)
class TokenLayout:
    """The ids that a model family expects around the text."""

    pad: int
    eos: int  # ends every utterance, so it is also the separator
    source_start: list[int]  # the ids that open the encoder's input
    # `labels` and `language_tags` are empty if the model does not need them, or was never trained on them.
    labels: dict[str, list[int]]  # in the order of LABEL_TOKENS, with "unknown" first
    language_tags: dict[str, int]
    decoder_prefixes: dict[str, list[int]]  # the decoder's forced first ids, per response language
    first_new_id: int  # ids from here on have no pretrained embedding
    positions: int | None = None  # the longest sequence that the model takes
    limits: Limits | None = None  # the length limits, derived from the training split
    # A causal model joins its turns with either a Jinja chat template or separators. Each separator lists
    # the ids between two turns, under a key that names their roles, such as "user>assistant".
    chat_template: str | None = None
    separators: dict[str, list[int]] | None = None
    closes_spaces: bool | None = None  # whether to detokenise a pre-tokenised corpus ("Hi ." to "Hi.")
    leading_space: bool | None = None  # adds a space before each utterance, for use with `separators`
    # The special tokens that the chat template writes. A base model may never have seen them.
    template_tokens: list[int] | None = None
    # True if the run was trained by an older release, which truncated inputs differently. A truncated
    # response ended with EOS. A persona or document always left room for an utterance of the maximum length.
    # This flag comes from the run's record, and is not saved with the tokenizer.
    legacy_truncation: bool = False

    @property
    def causal(self) -> bool:
        return bool(self.chat_template or self.separators)

    def saved(self) -> dict[str, Any]:
        """Return the fields to save, leaving out those that are None.

        A new optional field therefore does not change the fingerprint of an existing tokenizer, and the
        datastores that record that fingerprint stay valid.
        """
        values = asdict(self)
        del values["legacy_truncation"]
        values[_SEPARATORS_KEY] = values.pop("separators")
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> "TokenLayout":
        values = dict(saved)
        separators, limits = values.pop(_SEPARATORS_KEY, None), values.pop("limits", None)
        return cls(**values, separators=separators, limits=limits and Limits(**limits))


class DialogueTokenizer:
    def __init__(self, definition: str, layout: TokenLayout) -> None:
        """Make a tokenizer from `definition`, which is the content of a `tokenizer.json`."""
        self.definition = definition
        self.layout = layout
        self._tokenizer = text_only(definition)  # treats "</s>" and the like in a text as ordinary characters
        # True if the token that ends a turn is a line break. A turn then cannot contain line breaks.
        self.ends_at_line_end = "\n" in self._tokenizer.decode([layout.eos])

    def __reduce__(self) -> tuple[type, tuple[str, TokenLayout]]:
        # Unpickle by calling `__init__`. A pickled `_tokenizer` would lose `encode_special_tokens`, and would
        # then match control tokens in text.
        return type(self), (self.definition, self.layout)

    def __deepcopy__(self, _: object) -> "DialogueTokenizer":
        return self  # the tokenizer is immutable, and a copy would parse the definition again

    def __len__(self) -> int:
        return self._tokenizer.get_vocab_size()

    def with_layout(self, **changes: Any) -> "DialogueTokenizer":
        """Return a copy with a changed layout, without reparsing. `changes` must not alter any token id."""
        changed = object.__new__(type(self))
        changed.__dict__ = {name: value for name, value in vars(self).items() if name != "fingerprint"}
        changed.layout = replace(self.layout, **changes)
        return changed

    @cached_property
    def template(self) -> ChatTemplate:
        assert self.layout.chat_template is not None
        return ChatTemplate(
            self.layout.chat_template, partial(renamed_controls, self.definition), self.layout.eos
        )

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text, encoded as a response. The ids do not include the EOS.

        Under a chat template, these are the ids that the assistant would write after the prompt.
        """
        prepared = list(map(self.prepared, texts)) if self.layout.causal else list(texts)
        if self.layout.chat_template:
            return self.template.reply_ids(prepared)
        return [text.ids for text in self._tokenizer.encode_batch_fast(prepared, add_special_tokens=False)]

    def prepared(self, text: str) -> str:
        """Normalise the text's white space before a causal model's tokenizer encodes it."""
        text = " ".join(text.split()) if self.ends_at_line_end else text
        text = closed_up(text) if self.layout.closes_spaces else text
        return f" {text}" if self.layout.leading_space else text

    def start_of(self, text: str, tokens: int) -> str:
        """Truncate the text to its first `tokens` tokens."""
        offsets = self._tokenizer.encode(clipped(text, tokens + 1), add_special_tokens=False).offsets
        return text[: offsets[tokens][0]] if len(offsets) > tokens else clipped(text, tokens + 1)

    def decode(self, ids: Sequence[Sequence[int]]) -> list[str]:
        """Decode ids to text. Special tokens are dropped, except the unknown-word token."""
        if self.layout.chat_template:
            ids = list(map(self.template.without_opening, ids))
        return list(map(self._decoded, ids))

    def _decoded(self, ids: Sequence[int]) -> str:
        parts: list[str] = []
        for is_unknown, tokens in groupby(ids, self._unknown_ids.__contains__):
            if is_unknown:
                parts += [UNKNOWN_WORD for _ in tokens]
            else:
                parts.append(self._tokenizer.decode(list(tokens), skip_special_tokens=True).strip())
        return " ".join(filter(None, parts))

    @cached_property
    def _unknown_ids(self) -> set[int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {token for token in added if UNKNOWN_WORD_SPELLINGS.fullmatch(self.piece(token))}

    def piece(self, token: int) -> str:
        """Return the token's entry in the vocabulary."""
        return (self._tokenizer.id_to_token(token) or "").removeprefix(_UNMATCHABLE_PREFIX)

    def shown(self, token: int) -> str:
        """Return a token as readable text that is never blank. White space is shown as symbols."""
        text = self._tokenizer.decode([token], skip_special_tokens=True)
        return text.strip() or text.translate(_VISIBLE_SPACES) or self.piece(token)

    @cached_property
    def fingerprint(self) -> str:
        layout = json.dumps(self.layout.saved(), sort_keys=True)
        return hashlib.sha256((self.definition + layout).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        write_text(folder / "tokenizer.json", self.definition)
        write_json(folder / "layout.json", self.layout.saved())

    @classmethod
    def load(cls, folder: Path) -> "DialogueTokenizer":
        layout = TokenLayout.restored(read_json(folder / "layout.json"))
        path = folder / "tokenizer.json"
        try:
            return cls(path.read_bytes().decode(), layout)
        except (OSError, ValueError) as error:
            raise UserError(f"{path} is missing or damaged: {error}.") from error


# A prefix for the names of control tokens. It contains spaces, and pre-tokenizers split at spaces or replace
# them, so no text can match a name with this prefix.
_UNMATCHABLE_PREFIX = "control token "
_MAX_CHARACTERS_PER_TOKEN = 100


def clipped(text: str, tokens: int) -> str:
    """Cut the text to enough characters for `tokens` tokens, so that a huge turn is never tokenised whole."""
    return text[: tokens * _MAX_CHARACTERS_PER_TOKEN]


def text_only(definition: str) -> Tokenizer:
    """Return a tokenizer under which no text produces a special token.

    Turning off the matching of special tokens is not enough, because a Unigram vocabulary also lists them as
    ordinary pieces.
    """
    tokenizer = renamed_controls(definition, _UNMATCHABLE_PREFIX)
    tokenizer.encode_special_tokens = True
    return tokenizer


def renamed_controls(definition: str, prefix: str) -> Tokenizer:
    """Return the tokenizer with `prefix` before the name of each special token."""
    spec = json.loads(definition)
    renamed = {}
    for token in spec["added_tokens"]:
        if token["special"]:
            renamed[token["content"]] = prefix + token["content"]
            token["content"] = renamed[token["content"]]
    model = spec["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [[renamed.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {renamed.get(piece, piece): number for piece, number in model["vocab"].items()}
        model["unk_token"] = renamed.get(model.get("unk_token"), model.get("unk_token"))
    spec.update(post_processor=None, truncation=None, padding=None)
    return Tokenizer.from_str(json.dumps(spec))


def with_byte_fallback(tokenizer: Tokenizer) -> Tokenizer:
    """Restore mT5's byte fallback for rare characters, which transformers turns off on loading."""
    if not isinstance(tokenizer.model, models.Unigram) or tokenizer.token_to_id("<0xFF>") is None:
        return tokenizer
    spec = json.loads(tokenizer.to_str())
    if not spec["model"]["byte_fallback"]:
        spec["model"]["byte_fallback"] = True
        spec["decoder"] = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, spec["decoder"]]}
    return Tokenizer.from_str(json.dumps(spec))


def train_subwords(texts: Iterable[str], size: int) -> Tokenizer:
    """Train a character-level BPE with mBART's first four ids. Unseen characters fall back to bytes."""
    words = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Metaspace(prepend_scheme="always"),
            pre_tokenizers.Split(Regex(r"▁?(?:[\p{L}\p{M}]+|[^▁])"), behavior="isolated"),
        ]
    )
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = words
    reserved = _MBART_SPECIAL_TOKENS + [f"<0x{byte:02X}>" for byte in range(256)]
    learner.train_from_iterator(
        texts,
        trainers.BpeTrainer(vocab_size=size, min_frequency=2, special_tokens=reserved, show_progress=False),
    )
    # Rebuild it, because training marks the byte pieces as special, and decoding would then drop them.
    learnt = json.loads(learner.to_str())["model"]
    merges = [tuple(pair) for pair in learnt["merges"]]
    tokenizer = Tokenizer(models.BPE(learnt["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = words
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    tokenizer.add_special_tokens(_MBART_SPECIAL_TOKENS)
    return tokenizer


def train_words(texts: Iterable[str], size: int) -> Tokenizer:
    """Build a vocabulary of the most common lower-cased words, with mBART's first four ids."""
    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Lowercase()
    word = Regex(r"\p{Han}|[\p{L}\p{M}\p{N}&&\P{Han}]+|\S")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(word, behavior="removed", invert=True)
    trainer = trainers.WordLevelTrainer(
        vocab_size=size, special_tokens=_MBART_SPECIAL_TOKENS, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


class ControlTokenOptions(NamedTuple):
    """The kinds of control token to add to a tokenizer.

    An encoder-decoder that will be trained always gets both labels and tags. A causal model gets only the
    kinds that its data needs.
    """

    labels: bool = True  # tokens for the response's topic, act and emotion
    tags: bool = True  # tokens for the response's language
    will_train: bool = True  # if false, only the model's existing control tokens are used


ALL_CONTROLS = ControlTokenOptions()


def add_controls(
    tokenizer: Tokenizer, tags: Mapping[str, str], controls: ControlTokenOptions
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """Add control tokens to `tokenizer`. Return the label tokens' ids and the language tags' ids."""
    labels, tags = LABEL_TOKENS if controls.labels else {}, tags if controls.tags else {}
    if controls.will_train:
        names = [*(name for kind in labels.values() for name in kind), *tags.values()]
        tokenizer.add_special_tokens([AddedToken(name, special=True, normalized=False) for name in names])
    ids = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items()}
    return (
        {kind: [ids[name] for name in names] for kind, names in labels.items() if names[0] in ids},
        {language: ids[tag] for language, tag in tags.items() if tag in ids},
    )
