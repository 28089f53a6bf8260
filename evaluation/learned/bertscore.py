"""BERTScore (Zhang et al. 2020): F1 over tokens that are matched by their cosine.

torchmetrics 1.9 has it too, but gives the scores of a batch to the wrong pairs. The tests hold this equal
to that library on single pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from evaluation.learned.pairs import PairMetric
from evaluation.learned.pretrained import best_device, load_pretrained, located, tokenized
from evaluation.metric import Replies
from retort_core.errors import require


@dataclass
class BertScoreOptions:
    model: str | None = None  # null: by the replies' language
    layer: int | None = None  # null: the usual one for a default model, and else the last
    batch_size: int = 64


class BertScore(PairMetric):
    title = "BERTScore"

    def __init__(self, options: BertScoreOptions) -> None:
        self.named = options.model and located("metrics.bertscore.model", options.model)
        super().__init__(
            f"{self.named or 'default models'}, layer {options.layer or 'default'}", options.batch_size
        )
        self.options, self.loaded = options, ""
        if self.named:
            self._load(self.named, options.layer)

    def _load(self, name: str, layer: int | None) -> None:
        if name != self.loaded:
            self.model, self.tokenizer = load_pretrained(name)
            depth = self.model.config.num_hidden_layers
            self.loaded, self.layer = name, depth if layer is None else layer
            require(0 < self.layer <= depth, "metrics.bertscore.layer", layer, f"from 1 to {depth}")
            self._known.clear()

    def values(self, replies: Replies) -> list[float]:
        if not self.named:
            is_english = replies.language == "en"
            name, layer = (
                ("FacebookAI/roberta-large", 17)
                if is_english
                else ("google-bert/bert-base-multilingual-cased", 9)
            )
            self._load(name, self.options.layer or layer)
        return super().values(replies)

    def pair_scores(self, references: Sequence[str], predictions: Sequence[str]) -> Tensor:
        (ours, our_words), (theirs, their_words) = self._states(predictions), self._states(references)
        cosines = (ours @ theirs.mT) * our_words[:, :, None] * their_words[:, None]
        precision = cosines.amax(dim=2).sum(dim=1) / our_words.sum(dim=1)
        recall = cosines.amax(dim=1).sum(dim=1) / their_words.sum(dim=1)
        return (200 * precision * recall / (precision + recall)).nan_to_num(0.0)  # an empty reply scores 0

    def _states(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Of unit length, and a mask without the padding and the special tokens."""
        inputs = tokenized(self.tokenizer, texts, return_special_tokens_mask=True).to(best_device())
        special = inputs.pop("special_tokens_mask")
        states = self.model.to(best_device())(**inputs, output_hidden_states=True).hidden_states[self.layer]
        return normalize(states.float(), dim=-1), torch.logical_not(special)
