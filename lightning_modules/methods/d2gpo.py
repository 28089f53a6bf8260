"""D2GPO (Li et al., 2020): a data-dependent Gaussian prior over the tokens that resemble the gold token."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import normalize

from datamodules.batch import Batch
from datamodules.datamodule import DialogueData
from lightning_modules.backbones.backbone import StockBackbone
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import OptimSettings
from lightning_modules.training.chunked_loss import smoothed_losses
from retort_core.errors import require

_WINDOW, _VECTOR_SIZE = 5, 100  # the co-occurrence window and the size of the word vectors
_TOKENS_PER_BLOCK = 1024
# The prior is a softmax over a Gaussian of each token's rank in similarity to the gold token. After this many
# ranks the Gaussian is below 1e-14, so by default all remaining tokens get the same probability.
_TOP_RANKS = 8


@dataclass
class D2gpoOptions:
    alpha: float = 0.1  # the prior's share of the loss
    prior_temperature: float = 2.0
    smoothing: float = 0.1  # the label smoothing of the likelihood term
    # The number of nearest tokens that the prior covers; null means all tokens.
    prior_ranks: int | None = None

    def __post_init__(self) -> None:
        require(0 <= self.alpha <= 1, "model.alpha", self.alpha, "from 0 to 1")
        require(0 <= self.smoothing < 1, "model.smoothing", self.smoothing, "in [0, 1)")
        for key in ("prior_temperature", "prior_ranks"):
            value = getattr(self, key)
            require(value is None or value > 0, f"model.{key}", value, "above 0")


def word_vectors(tokens: np.ndarray, vocabulary: int) -> Tensor:
    """Return unit-length token vectors from an SVD of the tokens' positive pointwise mutual information."""
    from sklearn.utils.extmath import randomized_svd  # imported late, as it takes a second

    ones, shape = np.ones(len(tokens), np.float32), (vocabulary, vocabulary)
    pairs = sparse.csr_array(shape, dtype=np.float32)
    for gap in range(1, _WINDOW + 1):
        pairs += sparse.csr_array((ones[gap:], (tokens[gap:], tokens[:-gap])), shape)
    pairs = (pairs + pairs.T).tocoo()
    totals = pairs.sum(axis=1, dtype=np.float64)
    pairs.data = np.log(pairs.data * totals.sum() / (totals[pairs.row] * totals[pairs.col])).clip(min=0)
    left, values, _ = randomized_svd(pairs.tocsr(), min(_VECTOR_SIZE, vocabulary), random_state=0)
    return normalize(torch.from_numpy(left * np.sqrt(values)).float())


def prior(options: D2gpoOptions, vocabulary: int) -> tuple[Tensor, float]:
    """Return the prior's probabilities at the top ranks, and the probability of each remaining token."""
    ranks = torch.arange(min(vocabulary, options.prior_ranks or _TOP_RANKS), dtype=torch.float64)
    weights = ((-ranks.square() / 2).exp() / math.sqrt(2 * math.pi) / options.prior_temperature).exp()
    rest_weight = float(options.prior_ranks is None)
    total = float(weights.sum()) + rest_weight * (vocabulary - len(ranks))
    return weights / total, rest_weight / total


class D2gpo(Seq2Seq):
    """Trains on the likelihood and on the KL divergence from a prior around each gold token."""

    nearest: Tensor  # (vocabulary, ranks): each token, followed by its most similar tokens
    # `floor` is the prior's probability of each token that is not among the nearest.
    extra: Tensor  # (ranks,): the prior's probability at each rank, minus `floor`

    def __init__(self, backbone: StockBackbone, optim: OptimSettings, options: D2gpoOptions) -> None:
        super().__init__(backbone, optim)
        size, self.options = backbone.vocabulary_size, options
        top, self.floor = prior(options, size)
        rest_entropy = torch.special.entr(top.new_tensor(self.floor)) * (size - len(top))
        self.entropy = float(torch.special.entr(top).sum() + rest_entropy)
        self.register_buffer("extra", (top - self.floor).float(), persistent=False)
        self.register_buffer("nearest", torch.zeros(size, len(top), dtype=torch.int32))

    def before_fit(self, data: DialogueData) -> None:
        tokens = np.concatenate([text.tokens for text in data.encoded("train").text.values()])
        size, ranks = self.nearest.shape
        vectors = word_vectors(tokens, size)
        # Add the first `ranks` ids, because a tiny corpus may have too few distinct tokens for `topk`.
        seen_ids = torch.from_numpy(np.union1d(tokens, np.arange(ranks)))
        for block in seen_ids.split(_TOKENS_PER_BLOCK):
            cosines = (vectors[block] @ vectors[seen_ids].T).masked_fill(block[:, None] == seen_ids, math.inf)
            self.nearest[block] = seen_ids[cosines.topk(ranks).indices].int()

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        forward, options, gold = batch.forward, self.options, batch.forward.target.tokens
        log_probabilities = self.backbone.logits(self.backbone.target_states(forward)).log_softmax(dim=1)
        nearest_term = (self.extra * log_probabilities.gather(1, self.nearest[gold].long())).sum(dim=1)
        divergence = -self.entropy - self.floor * log_probabilities.sum(dim=1) - nearest_term
        likelihood_loss = forward.mean(smoothed_losses(log_probabilities, gold, options.smoothing))
        return {
            "main": (1 - options.alpha) * likelihood_loss,
            "prior": options.alpha * options.prior_temperature**2 * forward.mean(divergence),
        }
