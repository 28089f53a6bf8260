"""BERTScore (Zhang et al. 2020): an F1 over tokens that are matched by cosine similarity.

The tests check that the scores equal those of the authors' `bert_score` package. Retort does not call that
package, because under transformers 5 it drops RoBERTa's leading space and fails on an empty reply.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import GPT2Tokenizer, RobertaTokenizer

from evaluation.metric import Replies
from evaluation.pretrained import PairMetric, best_device, fingerprint, load_pretrained, located, tokenized
from retort_core.errors import UserError, require

# The defaults of `bert_score`: a model for each language, and a tuned layer for each model.
_MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
_MODELS = {
    "en": "FacebookAI/roberta-large",
    "zh": "google-bert/bert-base-chinese",
    "tr": "dbmdz/bert-base-turkish-cased",
}
LAYERS = {
    "bert-base-chinese": 8,
    "bert-base-multilingual-cased": 9,
    "bert-base-turkish-cased": 10,
    "bert-base-uncased": 9,
    "bert-large-uncased": 18,
    "deberta-base": 9,
    "deberta-base-mnli": 9,
    "deberta-large": 16,
    "deberta-large-mnli": 18,
    "deberta-v3-base": 9,
    "deberta-v3-large": 12,
    "deberta-xlarge": 18,
    "deberta-xlarge-mnli": 40,
    "distilbert-base-multilingual-cased": 5,
    "distilbert-base-uncased": 5,
    "distilroberta-base": 5,
    "mdeberta-v3-base": 10,
    "roberta-base": 10,
    "roberta-large": 17,
    "roberta-large-mnli": 19,
    "xlm-roberta-base": 9,
    "xlm-roberta-large": 17,
}


def default_model(language: str) -> str:
    return _MODELS.get(language, _MULTILINGUAL)


@dataclass
class BertScoreOptions:
    model: str | None = None  # if null, a model is chosen by the replies' language
    # If null, the model's entry in LAYERS is used. A value of -1 means the last layer.
    layer: int | None = None
    batch_size: int = 64


class BertScore(PairMetric):
    title = "BERTScore"
    value_range = (-100, 100)

    def __init__(self, options: BertScoreOptions) -> None:
        super().__init__(options.batch_size)
        self.options = options
        self.loaded = ""  # the name of the model that is loaded
        if options.model:
            self._load(located("metrics.bertscore.model", options.model))
            self.identity = f"weights {fingerprint(self.model)}, layer {self.layer}"
        else:
            self.identity = f"bert_score's models, layer {options.layer or 'default'}"

    def _load(self, name: str) -> None:
        if name == self.loaded:
            return
        self.model, self.tokenizer = load_pretrained(name)
        is_encoder = not getattr(self.model.config, "is_encoder_decoder", False)
        require(is_encoder, "metrics.bertscore.model", name, "an encoder, such as BERT")
        depth, asked = self.model.config.num_hidden_layers, self.options.layer
        layer = LAYERS.get(PurePath(name).name) if asked is None else asked
        if layer is None:
            raise UserError(
                f"BERTScore depends on the layer, and Retort knows no tuned layer for {name}. Set "
                f"metrics.bertscore.layer, from 1 to {depth}. For example, roberta-large uses 17, "
                "roberta-base 10 and bert-base-uncased 9."
            )
        self.loaded, self.layer = name, depth if layer == -1 else layer
        require(0 < self.layer <= depth, "metrics.bertscore.layer", self.layer, f"from 1 to {depth}")
        self._cached_scores.clear()  # the cached scores came from the previous model

    def values(self, replies: Replies) -> list[float]:
        if not self.options.model:
            self._load(default_model(replies.language))
        return super().values(replies)

    def pair_scores(self, references: Sequence[str], predictions: Sequence[str]) -> Tensor:
        reply_states, reply_mask = self._states(predictions)
        reference_states, reference_mask = self._states(references)
        cosines = reply_states @ reference_states.mT
        precision = (cosines.amax(dim=2) * reply_mask).sum(dim=1) / reply_mask.sum(dim=1)
        recall = (cosines.amax(dim=1) * reference_mask).sum(dim=1) / reference_mask.sum(dim=1)
        return (200 * precision * recall / (precision + recall)).nan_to_num(0.0)  # an empty reply scores 0

    def _states(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return the tokens' unit vectors, which are zero at padding, and a mask of the tokens to score.

        CLS and SEP are not scored, but other tokens may be matched to them.
        """
        tokenizer = self.tokenizer
        leading_space = " " if isinstance(tokenizer, GPT2Tokenizer | RobertaTokenizer) else ""
        spaced = [text and leading_space + text for text in map(str.strip, texts)]
        inputs = tokenized(tokenizer, spaced, split_special_tokens=False).to(best_device())
        states = self.model.to(best_device())(**inputs, output_hidden_states=True).hidden_states[self.layer]
        ids, mask = inputs["input_ids"], inputs["attention_mask"].bool()
        special_ids = [
            token for token in (tokenizer.cls_token_id, tokenizer.sep_token_id) if token is not None
        ]
        scored = mask & ~torch.isin(ids, ids.new_tensor(special_ids))
        return normalize(states.float(), dim=-1) * mask[:, :, None], scored
