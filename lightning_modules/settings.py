"""The `model.*`, `lora.*`, `optim.*`, `decode.*` and `rerank.*` settings."""

import re
from dataclasses import dataclass, field, replace

from datamodules.settings import Limits
from retort_core.errors import UserError, require, require_choice

OPTIM_ALGORITHMS = ("adamw", "muon")
# The values of `trainer.monitor` that are computed on preference pairs, and whether higher is better.
PAIR_MONITORS = {"preference_loss": False, "preference_accuracy": True}
# The values of `trainer.monitor` that score given replies, and so need no decoding.
LIKELIHOOD_MONITORS = ("perplexity", *PAIR_MONITORS)


@dataclass
class ModelSettings:
    name: str = "tiny"  # the model's name in reports
    _target_: str = "lightning_modules.seq2seq.Seq2Seq"  # the LightningModule that trains the model
    # A Hub id, a model folder or a run folder. If null, the model is trained from scratch.
    pretrained: str | None = None
    revision: str | None = None  # a Hub model's branch, tag or commit; null means the main branch
    trim_vocabulary: bool = False  # drop the pretrained tokens that the training text does not need
    # The size, tokenizer and architecture of a model trained from scratch.
    width: int = 128
    layers: int = 2  # in the encoder, and as many again in the decoder
    heads: int = 4
    feed_forward: int = 512
    vocabulary: int = 4000
    scratch_tokens: str = "subwords"  # "subwords" learns a BPE; "words" keeps the commonest words
    # The architecture: "mbart", or "fairseq" for post-norm layers, ReLU and sinusoidal positions.
    scratch_shape: str = "mbart"
    # The remaining settings also apply to a pretrained model.
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    gradient_checkpointing: bool = False

    def __post_init__(self) -> None:
        for key in ("width", "layers", "heads", "feed_forward", "vocabulary"):
            require(getattr(self, key) > 0, f"model.{key}", getattr(self, key), "at least 1")
        require_choice("model.scratch_tokens", self.scratch_tokens, ("subwords", "words"))
        require_choice("model.scratch_shape", self.scratch_shape, ("mbart", "fairseq"))
        divisor = f"a divisor of model.width={self.width}"
        require(self.width % self.heads == 0, "model.heads", self.heads, divisor)
        for key in ("dropout", "attention_dropout", "activation_dropout"):
            require(0 <= getattr(self, key) < 1, f"model.{key}", getattr(self, key), "in [0, 1)")


@dataclass
class LoraSettings:
    name: str = "none"
    enabled: bool = False
    rank: int = 16
    alpha: float = 32
    dropout: float = 0.0
    # The name suffixes of the layers to adapt. Null means every linear layer except the output layer.
    targets: list[str] | None = None

    def __post_init__(self) -> None:
        for key in ("rank", "alpha"):
            require(getattr(self, key) > 0, f"lora.{key}", getattr(self, key), "above 0")
        require(0 <= self.dropout < 1, "lora.dropout", self.dropout, "in [0, 1)")
        if not self.enabled and (self.rank, self.alpha, self.dropout, self.targets) != (16, 32, 0, None):
            raise UserError("The lora settings do nothing with lora=none. Add lora=default.")


@dataclass
class OptimSettings:
    lr: float = 3e-3
    betas: list[float] = field(default_factory=lambda: [0.9, 0.98])
    eps: float = 1e-8
    weight_decay: float = 0.01
    warmup_steps: int | None = None  # null means a tenth of all steps, up to max_warmup_steps
    max_warmup_steps: int = 100
    schedule: str = "linear"
    label_smoothing: float = 0.1
    algorithm: str = "adamw"  # "muon" uses Muon for the matrices of hidden layers, and AdamW for the rest

    def __post_init__(self) -> None:
        for key in ("lr", "eps"):
            require(getattr(self, key) > 0, f"optim.{key}", getattr(self, key), "above 0")
        for key in ("weight_decay", "warmup_steps", "max_warmup_steps"):
            require((getattr(self, key) or 0) >= 0, f"optim.{key}", getattr(self, key), "at least 0")
        valid_betas = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        require(valid_betas, "optim.betas", self.betas, "two numbers in [0, 1)")
        require(0 <= self.label_smoothing < 1, "optim.label_smoothing", self.label_smoothing, "in [0, 1)")
        require_choice("optim.schedule", self.schedule, ("linear", "inverse_sqrt", "constant"))
        require_choice("optim.algorithm", self.algorithm, OPTIM_ALGORITHMS)


@dataclass
class DecodeSettings:
    beams: int = 1
    length_penalty: float = 1.0
    # Setting any of these three turns sampling on.
    top_k: int | None = None
    top_p: float | None = None
    temperature: float | None = None
    seed: int | None = None  # the sampling seed; null means the run's seed
    max_tokens: int | None = None  # if null, the limit is derived from the training responses' lengths
    min_tokens: int = 0
    # No n-gram of this length may occur twice in a reply. If 0, repeats are allowed.
    no_repeat_ngram: int = 0
    repetition_penalty: float = 1.0
    batch_size: int = 128  # the most contexts, or reranking candidates, that are decoded at once

    def __post_init__(self) -> None:
        for key in ("beams", "top_k", "temperature", "max_tokens", "repetition_penalty", "batch_size"):
            value = getattr(self, key)
            require(value is None or value > 0, f"decode.{key}", value, "above 0")
        require(self.top_p is None or 0 < self.top_p <= 1, "decode.top_p", self.top_p, "in (0, 1]")
        require(self.seed is None or self.seed >= 0, "decode.seed", self.seed, "at least 0")
        valid_range = f"from 0 to decode.max_tokens={self.max_tokens}"
        fits = 0 <= self.min_tokens <= (self.max_tokens or self.min_tokens)
        require(fits, "decode.min_tokens", self.min_tokens, valid_range if self.max_tokens else "at least 0")
        require(self.no_repeat_ngram >= 0, "decode.no_repeat_ngram", self.no_repeat_ngram, "at least 0")
        if self.samples and self.beams > 1:
            raise UserError(
                "Setting decode.top_k, top_p or temperature turns on sampling, which needs "
                f"decode.beams=1, not {self.beams}."
            )

    def reply_limit(self, data_limits: Limits | None = None) -> int:
        """Return `max_tokens`. If it is null, use `data_limits` (from the training data) or the defaults."""
        return self.max_tokens or max((data_limits or Limits()).reply, self.min_tokens)

    def within(self, data_limits: Limits | None) -> "DecodeSettings":
        """Return a copy with `max_tokens` set to `reply_limit(data_limits)`."""
        return replace(self, max_tokens=self.reply_limit(data_limits))

    @property
    def samples(self) -> bool:
        """Whether decoding uses sampling, and not greedy or beam search."""
        return (self.top_k, self.top_p, self.temperature) != (None, None, None)


@dataclass
class RerankSettings:
    name: str = "none"
    _target_: str | None = None  # the Reranker class; null means no reranking
    candidates: int = 8  # the number of replies per context that the reranker chooses from

    def __post_init__(self) -> None:
        require(self.candidates > 1, "rerank.candidates", self.candidates, "at least 2")
        if self._target_ is not None and self.name == "none":
            self.name = self._target_.rpartition(".")[2].lower()
        # The name becomes part of file names.
        require(
            bool(re.fullmatch(r"[\w-]+", self.name)), "rerank.name", self.name, "letters, digits, _ and -"
        )
