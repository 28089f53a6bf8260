"""BLEURT (Sellam et al. 2020): a regression model that reads a reference and a reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor
from transformers import AutoModelForSequenceClassification

from evaluation.learned.pairs import PairMetric
from evaluation.learned.pretrained import best_device, load_pretrained, located, tokenized
from evaluation.metric import Replies
from retort_core.errors import UserError


@dataclass
class BleurtOptions:
    model: str = "Elron/bleurt-base-512"
    languages: list[str] = field(default_factory=lambda: ["en"])  # that the model knows
    batch_size: int = 32


class Bleurt(PairMetric):
    title = "BLEURT"

    def __init__(self, options: BleurtOptions) -> None:
        super().__init__(located("The BLEURT model", options.model), options.batch_size)
        self.languages = [code.strip().lower() for code in options.languages]
        self.model, self.tokenizer = load_pretrained(self.identity, AutoModelForSequenceClassification)
        if (outputs := self.model.config.num_labels) != 1:
            raise UserError(f"{self.identity} is no regression model: it has {outputs} outputs, not one.")

    def applies(self, replies: Replies) -> bool:
        return replies.language in self.languages

    def pair_scores(self, references: Sequence[str], predictions: Sequence[str]) -> Tensor:
        inputs = tokenized(self.tokenizer, references, predictions).to(best_device())
        return self.model.to(best_device())(**inputs).logits[:, 0]
