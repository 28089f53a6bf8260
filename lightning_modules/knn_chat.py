"""A trained backbone at work: replying, alone or as kNN-Chat, and giving its states as keys."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from datamodules.batch import Batch
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.backbones.backbone import Backbone
from lightning_modules.inference.decoding import generate
from lightning_modules.settings import DecodeSettings
from retrieval.retriever import Retriever


class TokenStates(NamedTuple):
    """One row for each response token of a batch, EOS included."""

    keys: Tensor
    final: Tensor  # what the output layer reads
    tokens: Tensor


class Responder(LightningModule):
    """Replies from the backbone alone."""

    def __init__(
        self,
        backbone: Backbone,
        tokenizer: DialogueTokenizer,
        decode: DecodeSettings,
        key_layer: str = "final",
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.backbone, self.tokenizer, self.decode = backbone, tokenizer, decode
        self.key_layer, self.seed = key_layer, seed if decode.seed is None else decode.seed

    def retriever(self, batch: Batch) -> Retriever | None:
        return None

    def reply(self, batch: Batch) -> list[str]:
        return self.tokenizer.decode(self.reply_ids(batch))

    def reply_ids(self, batch: Batch) -> list[list[int]]:
        # Seeded by the batch, so that sampled replies do not depend on the device that gets it.
        seed = int(np.random.SeedSequence([self.seed, batch.number]).generate_state(1)[0])
        source, prefix = batch.forward.source, batch.forward.prefix
        return generate(
            self.backbone, source, prefix, self.decode, self.retriever(batch), self.key_layer, seed
        )

    def test_step(self, batch: Batch, _: int) -> dict[str, list[str]]:
        return {"replies": self.reply(batch)}

    def predict_step(self, batch: Batch, _: int) -> TokenStates:
        """A teacher-forced pass that stops short of the output layer."""
        forward = batch.forward
        with self.backbone.recording_keys(self.key_layer) as recorded:
            final = self.backbone.target_states(forward)
        keys = recorded[0][:, forward.prefix.shape[1] - 1 :][forward.target.mask]
        return TokenStates(keys, final, forward.target.tokens)


class KnnChat(Responder):
    """Replies from the mixture of the backbone and the datastore of the response's language."""

    def __init__(
        self,
        backbone: Backbone,
        tokenizer: DialogueTokenizer,
        decode: DecodeSettings,
        open_retriever: Callable[[str, torch.device], Retriever],
        key_layer: str = "final",
        seed: int = 0,
    ) -> None:
        super().__init__(backbone, tokenizer, decode, key_layer, seed)
        self._open_retriever = open_retriever
        self._open: dict[str, Retriever] = {}

    def retriever(self, batch: Batch) -> Retriever:
        if batch.language is None:
            raise ValueError("kNN-Chat needs batches whose responses share a language.")
        if batch.language not in self._open:
            # Batches come task by task, so memory need hold only one language's index.
            self._open.clear()
            self._open[batch.language] = self._open_retriever(batch.language, self.device)
        return self._open[batch.language]
