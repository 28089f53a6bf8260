"""Loading and batching for the pretrained models of learned metrics and judges."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging

from evaluation.metric import Metric, Replies
from retort_core.devices import avoid_cudnn_attention
from retort_core.errors import UserError, require
from retort_core.hub import loading

_MAX_TOKENS = 512
_POOLER = "pooler."  # Retort never uses the pooler layer, whose weights are random if a checkpoint lacks them


def located(key: str, name: str) -> str:
    """Return a Hub id unchanged, or a folder's absolute path. `key` is the setting's name, for errors."""
    path = Path(name).expanduser()
    if name.startswith(("~", ".")) or path.is_absolute():
        require(path.is_dir(), key, name, "a Hub id or a folder that exists")
    return str(path.resolve()) if path.is_dir() else name


def load_pretrained(name: str, auto_class: Any = AutoModel, revision: str | None = None) -> tuple[Any, Any]:
    """Return the model, in eval mode, and its tokenizer. `name` is a Hub id or a folder."""
    avoid_cudnn_attention()
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # hides the report on unused weights; missing weights are checked below
    try:
        with loading(name):
            model, report = auto_class.from_pretrained(
                name, revision=revision, output_loading_info=True, dtype=torch.float32, use_kernels=False
            )
            tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
            if len(tokenizer) <= len(tokenizer.all_special_tokens):
                raise FileNotFoundError("Found no tokenizer files.")
    finally:
        logging.set_verbosity(verbosity)
    if missing := [key for key in report["missing_keys"] if not key.startswith(_POOLER)]:
        raise UserError(
            f"{name} has no weights for {min(missing)}, so its scores would be random. Choose a checkpoint "
            "that has these weights."
        )
    positions = getattr(model.config, "max_position_embeddings", _MAX_TOKENS)
    tokenizer.model_max_length = min(_MAX_TOKENS, tokenizer.model_max_length, positions)
    return model.eval(), tokenizer


def fingerprint(model: torch.nn.Module) -> str:
    """Return a short hash of the weights, which is the same for a Hub model and for a local copy."""
    digest = hashlib.sha256()
    for name, weights in sorted(model.named_parameters()):
        if not name.startswith(_POOLER):
            digest.update(weights.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:12]


def tokenized(tokenizer: Any, *columns: Sequence[str], **arguments: Any) -> Any:
    """Return one padded batch of texts, or of text pairs if there are two `columns`.

    By default, a special token that is written out in a text, such as "[SEP]", is encoded as ordinary text.
    """
    return tokenizer(
        *map(list, columns),
        padding=True,
        truncation=True,
        return_tensors="pt",
        **{"split_special_tokens": True} | arguments,
    )


def by_length(lengths: Sequence[int], size: int) -> Iterator[list[int]]:
    """Group the indices of `lengths` into batches of similar length, which need little padding."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    return (order[start : start + size] for start in range(0, len(order), size))


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


class PairMetric(Metric):
    """A metric whose network compares a reply with the corpus's reference. Scores are cached by pair."""

    def __init__(self, batch_size: int) -> None:
        require(batch_size > 0, f"The batch size of {self.title}", batch_size, "at least 1")
        self.batch_size = batch_size
        self._cached_scores: dict[tuple[str, str], float] = {}

    def pair_scores(self, references: Sequence[str], predictions: Sequence[str]) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def values(self, replies: Replies) -> list[float]:
        pairs = [(row.reference, row.prediction) for row in replies]
        unscored = [pair for pair in dict.fromkeys(pairs) if pair not in self._cached_scores]
        for rows in by_length(
            [len(reference) + len(reply) for reference, reply in unscored], self.batch_size
        ):
            batch = [unscored[row] for row in rows]
            self._cached_scores.update(
                zip(batch, self.pair_scores(*zip(*batch, strict=True)).tolist(), strict=True)
            )
        return [self._cached_scores[pair] for pair in pairs]
