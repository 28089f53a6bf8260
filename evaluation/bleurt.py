"""BLEURT (Sellam et al. 2020): a regression model that reads a reference and a reply."""

from collections.abc import Iterator, Sequence

import torch
from safetensors import SafetensorError
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from retort_core.errors import UserError

Pair = tuple[str, str]  # reference, prediction

_MAX_TOKENS = 512


class Bleurt:
    def __init__(self, name: str) -> None:
        """`name` is a Hub id or a folder."""
        try:
            model, loading = AutoModelForSequenceClassification.from_pretrained(
                name, output_loading_info=True
            )
            self.tokenizer = AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError, SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"Cannot load the BLEURT model {name}: {cause}") from error
        if model.config.num_labels != 1:
            raise UserError(
                f"{name} is no regression model: it has {model.config.num_labels} outputs, not one."
            )
        if loading["missing_keys"]:
            raise UserError(
                f"{name} has no weights for {min(loading['missing_keys'])}, so it would score at random."
            )
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens):
            raise UserError(f"{name} has no tokenizer files.")
        self.model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        positions = getattr(model.config, "max_position_embeddings", _MAX_TOKENS)
        self.max_tokens = min(_MAX_TOKENS, self.tokenizer.model_max_length, positions)

    def scores(self, pairs: Sequence[Pair], batch_size: int = 32) -> Iterator[tuple[Pair, float]]:
        """Each pair with its score, shortest first so that batches need little padding."""
        by_length = sorted(pairs, key=lambda pair: len(pair[0]) + len(pair[1]))
        for start in range(0, len(by_length), batch_size):
            batch = by_length[start : start + batch_size]
            inputs = self.tokenizer(
                [reference for reference, _ in batch],
                [prediction for _, prediction in batch],
                padding=True,
                truncation=True,
                max_length=self.max_tokens,
                split_special_tokens=True,
                return_tensors="pt",
            )
            with torch.inference_mode():
                outputs = self.model(**inputs.to(self.model.device)).logits[:, 0].float()
            if not outputs.isfinite().all():
                raise UserError(f"{self.model.name_or_path} gives scores that are not finite.")
            yield from zip(batch, outputs.tolist(), strict=True)
