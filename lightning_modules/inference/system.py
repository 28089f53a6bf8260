"""A system: a name and a generator, whose candidates a reranker may choose from."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from datamodules.batch import Batch
from datamodules.examples import Examples
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.inference.generator import Generator, Hypothesis
from lightning_modules.inference.reranker import Candidate, Reranker
from lightning_modules.inference.seeding import child_seeds, seeded
from lightning_modules.settings import DecodeSettings
from retort_core.errors import UserError


class System(LightningModule):
    def __init__(
        self,
        name: str,
        generator: Generator,
        tokenizer: DialogueTokenizer,
        decode: DecodeSettings,
        seed: int = 0,
        reranker: Reranker | None = None,
        reranked: int = 1,
    ) -> None:
        """`reranked` is the number of candidates that the reranker gets."""
        super().__init__()
        self.name, self.generator, self.tokenizer = name, generator, tokenizer
        self.seed = seed if decode.seed is None else decode.seed
        self.decode = replace(reranker.decoding(decode) if reranker else decode, seed=self.seed)
        self.reranker, self.reranked = reranker, reranked
        self.companion = reranker and reranker.companion  # so that it goes to the device too
        self.eval()

    def seeded_for(self, batch: Batch) -> AbstractContextManager[None]:
        """Gives each row a seed that follows from its example, whichever batch it is in."""
        source = batch.forward.source
        source.seeds = child_seeds(batch.answered + batch.rows, self.seed)
        # For a user's generator that draws from torch.
        return seeded(source.ids.device, self.seed, batch.answered + batch.number)

    def candidates(self, batch: Batch, n: int) -> list[list[Candidate]]:
        """In the generator's order, before any reranking."""
        return [self._as_text(own) for own in self._hypotheses(batch, n)]

    def score(self, batch: Batch) -> Tensor:
        with self.seeded_for(batch):
            return self.generator.score(batch)

    def reply_ids(self, batch: Batch, examples: Examples) -> list[list[int]]:
        found = self._hypotheses(batch, self.reranked)
        if self.reranker is None:
            return [own[0].ids for own in found]
        contexts, task = (
            [list(examples.past(row)) for row in batch.rows],
            str(examples.task_of(batch.rows[0])),
        )
        scores = self.reranker.batch_scores(task, contexts, list(map(self._as_text, found)))
        return [self._choose(own, own_scores).ids for own, own_scores in zip(found, scores, strict=True)]

    def reply(self, batch: Batch, examples: Examples) -> list[str]:
        return self.tokenizer.decode(self.reply_ids(batch, examples))

    def test_step(self, batch: Batch, _: int) -> dict[str, list[str]]:
        loader: Any = self.trainer.test_dataloaders
        return {"replies": self.reply(batch, loader.split.examples)}

    def _hypotheses(self, batch: Batch, n: int) -> list[list[Hypothesis]]:
        with self.seeded_for(batch):
            return self.generator.candidates(batch, self.decode, n)

    def _as_text(self, found: list[Hypothesis]) -> list[Candidate]:
        texts = self.tokenizer.decode([own.ids for own in found])
        return [Candidate(text, own.log_probability) for text, own in zip(texts, found, strict=True)]

    def _choose(self, found: list[Hypothesis], given: Sequence[float]) -> Hypothesis:
        scores = np.array([float(score) for score in given])
        if len(scores) != len(found) or np.isnan(scores).any():
            raise UserError(f"{type(self.reranker).__name__}.scores must give a number for each candidate.")
        return found[int(scores.argmax())]


class Reading(LightningModule):
    """For `trainer.predict`: each batch through `step`, with `module` on the device."""

    def __init__(self, module: nn.Module, step: Callable[[Batch], Any], seed: int = 0) -> None:
        super().__init__()
        self.module, self.step, self.seed = module, step, seed
        self.eval()

    def predict_step(self, batch: Batch, _: int) -> Any:
        with seeded(self.device, self.seed, batch.number):
            return self.step(batch)
