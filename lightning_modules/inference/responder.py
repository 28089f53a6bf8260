"""A generator with its way of decoding and its seed: batches of token ids in, replies out."""

from contextlib import AbstractContextManager
from dataclasses import replace

from torch import Tensor

from datamodules.batch import Batch
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.inference.generator import Generator, Hypothesis
from lightning_modules.inference.seeding import child_seeds, seeded
from lightning_modules.settings import DecodeSettings


class Responder:
    """It leaves the generator in eval mode."""

    def __init__(
        self, generator: Generator, tokenizer: DialogueTokenizer, decode: DecodeSettings, seed: int = 0
    ) -> None:
        self.generator, self.tokenizer = generator.eval(), tokenizer
        self.seed = seed if decode.seed is None else decode.seed
        self.decode = replace(decode.within(tokenizer.layout.limits), seed=self.seed)

    def seeded_for(self, batch: Batch) -> AbstractContextManager[None]:
        """Gives each row a seed that follows from its example, whichever batch it is in."""
        source = batch.forward.source
        source.seeds = child_seeds(batch.rows, self.seed)
        return seeded(source.ids.device, self.seed, batch.number)  # for a generator that draws from torch

    def hypotheses(self, batch: Batch, n: int) -> list[list[Hypothesis]]:
        with self.seeded_for(batch):
            return self.generator.candidates(batch, self.decode, n)

    def reply(self, batch: Batch) -> list[str]:
        return self.tokenizer.decode([best.ids for best, *_ in self.hypotheses(batch, 1)])

    def score(self, batch: Batch) -> Tensor:
        with self.seeded_for(batch):
            return self.generator.score(batch)
