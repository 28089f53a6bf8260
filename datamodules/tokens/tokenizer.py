"""Text to token ids and back, with control tokens that no text can produce."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from datamodules.dialogue import ACTS, EMOTIONS, TOPICS
from retort_core.errors import UserError
from retort_core.files import read_json, write_json, write_text

LABEL_TOKENS = {
    kind: [f"<{kind}:{name}>" for name in ("unknown", *names)]
    for kind, names in (("topic", TOPICS), ("act", ACTS), ("emotion", EMOTIONS))
}


@dataclass(frozen=True)
class TokenLayout:
    """The ids that a model family expects around the text."""

    pad: int
    eos: int  # closes every utterance, so it is the separator too
    source_start: list[int]
    labels: dict[str, list[int]]  # as LABEL_TOKENS: unknown first
    language_tags: dict[str, int]
    decoder_prefixes: dict[str, list[int]]  # forced, per response language
    first_new_id: int  # ids from here on have no pretrained embedding


class DialogueTokenizer:
    def __init__(self, definition: str, layout: TokenLayout) -> None:
        """`definition` is the content of a `tokenizer.json`."""
        self.definition = definition
        self.layout = layout
        self._text = text_only(definition)

    def __reduce__(self) -> tuple[type, tuple[str, TokenLayout]]:
        return type(self), (self.definition, self.layout)  # pickling `_text` would let text match controls

    def __deepcopy__(self, _: object) -> "DialogueTokenizer":
        return self  # it never changes, and copies of a backbone would each parse it again

    def __len__(self) -> int:
        return self._text.get_vocab_size()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [text.ids for text in self._text.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[Sequence[int]]) -> list[str]:
        return [text.strip() for text in self._text.decode_batch(ids, skip_special_tokens=True)]

    def piece(self, token: int) -> str:
        return (self._text.id_to_token(token) or "").removeprefix(_UNREACHABLE)

    @cached_property
    def fingerprint(self) -> str:
        layout = json.dumps(asdict(self.layout), sort_keys=True)
        return hashlib.sha256((self.definition + layout).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        write_text(folder / "tokenizer.json", self.definition)
        write_json(folder / "layout.json", asdict(self.layout))

    @classmethod
    def load(cls, folder: Path) -> "DialogueTokenizer":
        layout = TokenLayout(**read_json(folder / "layout.json"))
        path = folder / "tokenizer.json"
        try:
            return cls(path.read_bytes().decode(), layout)
        except (OSError, ValueError) as error:
            raise UserError(f"{path} is missing or damaged: {error}.") from error


# Pre-tokenizers split at spaces or replace them, so no text matches a piece that starts like this.
_UNREACHABLE = "control token "


def text_only(definition: str) -> Tokenizer:
    """The tokenizer with its special tokens renamed.

    Switching off their matching is not enough: a Unigram vocabulary also lists them as ordinary pieces.
    """
    spec = json.loads(definition)
    renamed = {}
    for token in spec["added_tokens"]:
        if token["special"]:
            renamed[token["content"]] = _UNREACHABLE + token["content"]
            token["content"] = renamed[token["content"]]
    model = spec["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [[renamed.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {renamed.get(piece, piece): number for piece, number in model["vocab"].items()}
        model["unk_token"] = renamed.get(model.get("unk_token"), model.get("unk_token"))
    spec.update(post_processor=None, truncation=None, padding=None)
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.encode_special_tokens = True
    return tokenizer


def train_subwords(texts: Iterable[str], size: int) -> Tokenizer:
    """A BPE over characters, with mBART's first four ids. Unseen characters are spelt in bytes."""
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    words = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Metaspace(prepend_scheme="always"),
            pre_tokenizers.Split(Regex(r"▁?(?:[\p{L}\p{M}]+|[^▁])"), behavior="isolated"),
        ]
    )
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = words
    reserved = special + [f"<0x{byte:02X}>" for byte in range(256)]
    learner.train_from_iterator(
        texts,
        trainers.BpeTrainer(vocab_size=size, min_frequency=2, special_tokens=reserved, show_progress=False),
    )
    # Rebuilt, because training marks the byte pieces as special and decoding would then drop them.
    learnt = json.loads(learner.to_str())["model"]
    merges = [tuple(pair) for pair in learnt["merges"]]
    tokenizer = Tokenizer(models.BPE(learnt["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = words
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    tokenizer.add_special_tokens(special)
    return tokenizer
