"""The trained part of a judge, which scores how well a reply follows a context, without a reference.

Each utterance is encoded once, separately. A small head then compares any context with any reply. In
training, the other replies in a batch therefore serve as negatives at almost no cost.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from evaluation.pretrained import by_length, load_pretrained, tokenized

_RECENT_TURNS = 3
_MAX_UTTERANCE_TOKENS = 48
_TEXTS_AT_ONCE = 24


class Contexts(NamedTuple):
    """A padded batch of contexts, as indices into a list of utterances."""

    turns: Tensor  # (contexts, turns), with the latest turn first
    mask: Tensor

    @classmethod
    def of(cls, contexts: Sequence[Sequence[int]], device: torch.device) -> "Contexts":
        longest = max(_RECENT_TURNS, *map(len, contexts))
        turns = torch.tensor(
            [[*past[::-1], *[-1] * (longest - len(past))] for past in contexts], device=device
        )
        return cls(turns.clamp(min=0), turns >= 0)


def _residual(inputs: int, width: int) -> nn.Sequential:
    """Return an MLP whose output starts at zero, so that an untrained head compares the raw embeddings."""
    last = nn.Linear(2 * width, width)
    nn.init.zeros_(last.weight), nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, 2 * width), nn.GELU(), last)


class Head(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.expectation = _residual((_RECENT_TURNS + 1) * width, width)
        self.reply = _residual(width, width)
        self.fluency = nn.Linear(width, 1)
        self.comparison = nn.Sequential(nn.Linear(_RECENT_TURNS + 2, 32), nn.GELU(), nn.Linear(32, 1))

    def forward(self, past: Tensor, mask: Tensor, replies: Tensor) -> Tensor:
        """Return logits of shape (contexts, n).

        `past` (contexts, turns, width) holds the embeddings of each context's utterances, latest first.
        `replies` (1 or contexts, n, width) holds the embeddings of the replies to score.
        """
        past, replies = (normalize(part, dim=-1) * part.shape[-1] ** 0.5 for part in (past, replies))
        past = past * mask[:, :, None]
        mean_turn = past.sum(dim=1) / mask.sum(dim=1, keepdim=True)
        summary = torch.cat([past[:, :_RECENT_TURNS].flatten(1), mean_turn], dim=1)
        # `fit` is the cosine similarity between the reply and the reply that the context predicts.
        predicted_reply = normalize(past[:, 0] + mean_turn + self.expectation(summary), dim=-1)
        fit = torch.einsum("cw,cnw->cn", predicted_reply, normalize(replies + self.reply(replies), dim=-1))
        # The reply's similarity to each turn of the context reveals a mere repetition.
        similarities = torch.einsum("ctw,cnw->cnt", past, replies) / past.shape[-1]
        max_similarity = similarities.amax(dim=-1)
        features = torch.cat(
            [fit[..., None], max_similarity[..., None], similarities[..., :_RECENT_TURNS]], dim=-1
        )
        # `prior` is a hand-set formula that rewards fit and penalises repetition. The other terms correct it.
        prior = 15 * (fit - 0.3) - 50 * (max_similarity - 0.7).relu()
        return prior + 4 * self.comparison(4 * features)[..., 0] + self.fluency(replies)[..., 0]


class Network(nn.Module):
    def __init__(self, pretrained: str, revision: str | None = None) -> None:
        super().__init__()
        self.encoder, self.tokenizer = load_pretrained(pretrained, revision=revision)
        self.head = Head(self.encoder.config.hidden_size)

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Return mean-pooled embeddings of shape (texts, width). Pass texts from `normalised_text`."""
        vectors, order = [], []
        for rows in by_length([len(text) for text in texts], _TEXTS_AT_ONCE):
            inputs = tokenized(self.tokenizer, [texts[row] for row in rows], max_length=_MAX_UTTERANCE_TOKENS)
            states = self.encoder(**inputs.to(self.encoder.device)).last_hidden_state
            mask = inputs["attention_mask"][:, :, None]
            vectors.append((states.float() * mask).sum(dim=1) / mask.sum(dim=1))
            order += rows
        return torch.cat(vectors)[torch.tensor(order).argsort()]

    def logits(self, vectors: Tensor, contexts: Contexts, replies: Tensor) -> Tensor:
        """Score the reply embeddings `replies`. `contexts` indexes the utterance embeddings `vectors`."""
        with torch.autocast(vectors.device.type, enabled=False):
            return self.head(vectors[contexts.turns], contexts.mask, replies)
