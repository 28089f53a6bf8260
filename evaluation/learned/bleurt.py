"""BLEURT (Sellam et al. 2020): a regression model that scores a reply against a reference."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor
from transformers import AutoModelForSequenceClassification

from evaluation.metric import Replies
from evaluation.pretrained import PairMetric, best_device, fingerprint, load_pretrained, located, tokenized
from retort_core.errors import UserError


@dataclass
class BleurtOptions:
    model: str = "Elron/bleurt-base-512"
    languages: list[str] = field(default_factory=lambda: ["en"])  # the languages that the model knows
    batch_size: int = 32


class Bleurt(PairMetric):
    title = "BLEURT"

    def __init__(self, options: BleurtOptions) -> None:
        super().__init__(options.batch_size)
        name = located("The BLEURT model", options.model)
        self.languages = [code.strip().lower() for code in options.languages]
        self.model, self.tokenizer = load_pretrained(name, AutoModelForSequenceClassification)
        if (outputs := self.model.config.num_labels) != 1:
            raise UserError(f"{name} is not a regression model: it has {outputs} outputs, not one.")
        self.identity = f"weights {fingerprint(self.model)}"

    def applies(self, replies: Replies) -> bool:
        return replies.language in self.languages

    def pair_scores(self, references: Sequence[str], predictions: Sequence[str]) -> Tensor:
        inputs = tokenized(self.tokenizer, references, predictions).to(best_device())
        return self.model.to(best_device())(**inputs).logits[:, 0]
