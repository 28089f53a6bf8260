"""The LightningDataModule: it reads, audits and divides a corpus, and gives its steps and batches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule

from datamodules.audit.audited import AuditedCorpus
from datamodules.batching import sorted_batches
from datamodules.dialogue import Corpus
from datamodules.divided import DividedCorpus
from datamodules.examples import Examples, cut_splits
from datamodules.loaders import BatchSpec, SplitLoader, TrainingSteps, place
from datamodules.settings import HELD_OUT_SUBSETS, DataSettings
from datamodules.tokens.causal_encoding import encode_split
from datamodules.tokens.encoding import EncodedSplit, Sequences
from datamodules.tokens.limits import fit_limits
from datamodules.tokens.tokenizer import DialogueTokenizer
from retort_core.errors import UserError


@dataclass(frozen=True)
class Sampling:
    """How much of the held-out splits is used, and how many contexts are decoded at once."""

    validation_examples: int | None = None  # per task, as are the replies
    validation_replies: int = 0
    validation_subset: str = "novel"
    decoded_together: int = 128


def _by_task(split: EncodedSplit, rows: np.ndarray | None) -> list[np.ndarray]:
    """`rows`, or else all, for each task that has some."""
    of_tasks = split.examples.rows_by_task().values()
    return [some for every in of_tasks if len(some := every if rows is None else np.intersect1d(every, rows))]


class DialogueData(LightningDataModule):
    corpus: AuditedCorpus
    divided: DividedCorpus
    tokenizer: DialogueTokenizer
    examples: dict[str, Examples]

    def __init__(
        self,
        settings: DataSettings,
        read: Callable[[], Corpus],
        make_tokenizer: Callable[[Iterable[str]], DialogueTokenizer],
        *,
        seed: int = 0,
        sampling: Sampling = Sampling(),
        rewrite: Callable[["DialogueData", str, Examples], Examples] | None = None,
    ) -> None:
        """`make_tokenizer` gets the training text. `rewrite` gives a split's rows as the model reads them."""
        super().__init__()
        self.settings, self.seed, self.sampling = settings, seed, sampling
        self._read, self._make_tokenizer, self._rewrite = read, make_tokenizer, rewrite
        self._encoded: dict[str, EncodedSplit] = {}
        self.needs = BatchSpec()  # for loaders that are made outside a Trainer

    @classmethod
    def of(
        cls,
        corpus: AuditedCorpus,
        tokenizer: DialogueTokenizer,
        settings: DataSettings,
        seed: int,
        sampling: Sampling,
    ) -> "DialogueData":
        """From what has been prepared before."""
        data = cls(settings, lambda: Corpus(corpus.splits), lambda _: tokenizer, seed=seed, sampling=sampling)
        data.use(corpus, tokenizer)
        return data

    def prepare_data(self) -> None:
        """Download, read, split and audit the corpus, and make the tokenizer."""
        self.setup()

    def setup(self, stage: str | None = None) -> None:
        """Divide each dialogue into pasts and futures."""
        if not hasattr(self, "examples"):
            corpus = AuditedCorpus.audit(self._read(), self.settings)
            self.use(corpus, self.tokenizer_for(corpus))

    def use(self, corpus: AuditedCorpus, tokenizer: DialogueTokenizer) -> None:
        self.corpus, self.tokenizer = corpus, tokenizer
        self.settings = self.settings.within(tokenizer.layout.limits)
        self.divided = DividedCorpus(corpus, self.settings)
        self.examples = self.divided.examples

    def tokenizer_for(self, corpus: AuditedCorpus) -> DialogueTokenizer:
        """With the limits that suit the training split."""
        train = cut_splits(corpus.splits, self.settings)["train"]  # it may refuse, so it goes first
        languages = self.settings.languages
        texts = (text for one in train.dialogues for language in languages for text in one.texts(language))
        return fit_limits(self._make_tokenizer(texts), train, self.settings)

    def train_dataloader(self) -> TrainingSteps:
        steps, (_, ranks) = TrainingSteps(self, self.current_needs), place()
        per_step = self.settings.batch_size or len(steps.lengths) / len(steps)
        if per_step < ranks:
            key = "data.batch_size" if self.settings.batch_size else "data.batch_tokens"
            raise UserError(
                f"{key} gives {per_step:.3g} examples per step, too few for {ranks} devices. Raise it, use "
                "fewer devices, or run one job per device with -m --jobs."
            )
        return steps

    def val_dataloader(self) -> SplitLoader:
        needs = self.current_needs
        samples = self.validation_samples(self.sampling.validation_examples)
        if not needs.validates_by_loss:
            return self.batches("valid", np.union1d(samples["all"], samples[self.validation_subset]))
        rows = samples[self.validation_subset]
        split = self.encoded("valid").viewed(needs.views)
        batches = self._sorted(split, rows, partial(split.sequences, training=True))
        return SplitLoader(self, "valid", split, batches, with_views=True)

    def test_dataloader(self) -> SplitLoader:
        return self.contexts("test")

    def predict_dataloader(self) -> SplitLoader:
        return self.contexts("test")

    @property
    def current_needs(self) -> BatchSpec:
        method: Any = self.trainer and self.trainer.lightning_module
        return method.data_needs() if hasattr(method, "data_needs") else self.needs

    def batches(
        self, name: str, rows: np.ndarray | None = None, split: EncodedSplit | None = None
    ) -> SplitLoader:
        """Batches of `rows`, or of the whole split, for teacher forcing. Each holds one task."""
        split = split or self.encoded(name)
        return SplitLoader(self, name, split, self._sorted(split, rows, split.sequences))

    def contexts(self, name: str, rows: np.ndarray | None = None) -> SplitLoader:
        """The same for decoding, where a reference's length means nothing."""
        split, costs, batches = self.encoded(name), self.current_needs.costs, list[np.ndarray]()
        limits = (costs.tokens(self.settings.device_tokens), self.sampling.decoded_together, costs)
        for chosen in _by_task(split, rows):
            batches += sorted_batches(chosen, split.lengths()[:, :1], *limits, split.source_groups(chosen))
        return SplitLoader(self, name, split, batches)

    def _sorted(
        self,
        split: EncodedSplit,
        rows: np.ndarray | None,
        sequences_of: Callable[[np.ndarray], Sequences],
    ) -> list[np.ndarray]:
        batches: list[np.ndarray] = []
        costs = self.current_needs.costs
        tokens = costs.tokens(self.settings.device_tokens)
        for sequences in map(sequences_of, _by_task(split, rows)):
            every = np.arange(len(sequences.lengths))
            batches += map(sequences.rows, sorted_batches(every, sequences.lengths, tokens, None, costs))
        return batches

    def encoded(self, split: str) -> EncodedSplit:
        if split not in self._encoded:
            examples = self.divided.model_input(split)
            examples = self._rewrite(self, split, examples) if self._rewrite else examples
            self._encoded[split] = encode_split(examples, self.tokenizer, self.settings)
        return self._encoded[split]

    @cached_property
    def validation_chooses(self) -> bool:
        """Whether validation may pick a checkpoint and end fit."""
        return self.divided.can_choose_on(self.sampling.validation_subset)

    @property
    def validation_subset(self) -> str:
        """The one that is monitored, or only shown if validation chooses nothing."""
        return self.sampling.validation_subset if self.validation_chooses else "all"

    def validation_samples(self, per_task: int | None) -> dict[str, np.ndarray]:
        """The examples behind each subset's figures. The monitored subset draws a full sample of its own."""
        samples = {}
        for subset in HELD_OUT_SUBSETS:
            if subset in ("all", self.validation_subset):
                drawn = self.divided.sample("valid", per_task, subset)
            samples[subset] = drawn[self.divided.in_subset("valid", subset)[drawn]]
        return samples
