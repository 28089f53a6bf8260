"""The LightningDataModule: an audited corpus in, steps and batches out."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count, islice

import numpy as np
from lightning.pytorch import LightningDataModule
from torch import distributed

from datamodules.audit.audited import AuditedCorpus
from datamodules.batch import Batch, Step
from datamodules.batching import PassCosts, StepSampler, hidden_labels, share_out, sorted_batches
from datamodules.examples import Examples
from datamodules.settings import DataSettings, Views
from datamodules.tokens.encoding import EncodedSplit
from datamodules.tokens.tokenizer import DialogueTokenizer
from retort_core.errors import UserError

log = logging.getLogger(__name__)

FEWEST_CLEAN_EXAMPLES = 50


def _place() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    connected = distributed.is_available() and distributed.is_initialized()
    return (distributed.get_rank(), distributed.get_world_size()) if connected else (0, 1)


class Pass:
    """One device's part of a pass over a split. Whole batches are dealt out, so none is repeated."""

    def __init__(self, split: EncodedSplit, batches: Sequence[np.ndarray], rank: int, ranks: int) -> None:
        self.split = split
        self.batches = list(enumerate(batches))[rank::ranks]

    def __len__(self) -> int:
        # Lightning skips the hooks of a device that has no batch, and the others would wait for it.
        return max(1, len(self.batches))

    def __iter__(self) -> Iterator[Batch]:
        for number, rows in self.batches or [(0, np.zeros(1, np.int64))]:
            batch = self.split.batch(rows)
            batch.number, batch.filler = number, not self.batches
            yield batch


class DialogueData(LightningDataModule):
    def __init__(
        self,
        corpus: AuditedCorpus,
        tokenizer: DialogueTokenizer,
        settings: DataSettings,
        seed: int = 0,
        validation_examples: int | None = None,
    ) -> None:
        super().__init__()
        self.corpus, self.tokenizer, self.settings = corpus, tokenizer, settings
        self.seed, self.validation_examples = seed, validation_examples
        # Both may be changed before fit: by the method, and for choosing checkpoints on clean examples.
        self.views, self.validation_subset = Views(), "all"
        self.pass_costs = PassCosts()  # fit sets those of its model and device
        self.examples = cut_corpus(corpus, settings)
        self._encoded: dict[str, EncodedSplit] = {}

    def encoded(self, split: str) -> EncodedSplit:
        if split not in self._encoded:
            self._encoded[split] = EncodedSplit(
                self.examples[split], self.tokenizer, self.settings, self.views
            )
        return self._encoded[split]

    def leaked(self, split: str) -> np.ndarray:
        """Per example, whether its dialogue is a near copy of a training one."""
        return np.isin(self.examples[split].dialogue, self.corpus.leaked[split])

    def usable_subset(self, subset: str, key: str) -> str:
        """The validation subset that the setting `key` asks for, or "all" if that has too few examples."""
        by_task = self.examples["valid"].rows_by_task().values()
        leaked = self.leaked("valid")
        clean = min(int((~leaked[rows]).sum()) for rows in by_task)
        if subset == "clean" and clean < FEWEST_CLEAN_EXAMPLES and leaked.any():
            log.warning(
                "%s=clean would leave %d validation examples, so all are used, near copies of training "
                "dialogues included.",
                key,
                clean,
            )
            return "all"
        return subset

    def sample(self, split: str, per_task: int | None, subset: str = "all") -> np.ndarray:
        """At most `per_task` examples of each task, all or clean ones: the same in every run."""
        random = np.random.default_rng(0)
        allowed = ~self.leaked(split) | (subset == "all")
        by_task = [rows[allowed[rows]] for rows in self.examples[split].rows_by_task().values()]
        return np.sort(np.concatenate([random.permutation(rows)[:per_task] for rows in by_task]))

    @cached_property
    def training_responses(self) -> dict[str, set[str]]:
        return self.examples["train"].responses_by_language()

    @cached_property
    def sampler(self) -> StepSampler:
        sources = self.encoded("train").lengths(training=True)[:, 0]
        return StepSampler(sources, self.settings.batch_size, self.settings.batch_tokens, self.seed)

    def steps(self, start: int = 0, rank: int = 0, ranks: int = 1) -> Iterator[Step]:
        """Optimiser steps from number `start` on, through as many epochs as are asked for."""
        split, settings = self.encoded("train"), self.settings
        lengths = split.lengths(training=True)
        kinds = len(split.layout.labels)
        batch_cost = self.pass_costs.extra_pass * lengths.shape[1]
        tokens = min(settings.device_tokens, self.pass_costs.enough_tokens or settings.device_tokens)
        first_epoch, skipped = divmod(start, len(self.sampler))
        for epoch in count(first_epoch):
            hidden = hidden_labels(len(lengths), kinds, settings.label_dropout, self.seed, epoch)
            for position, step in islice(enumerate(self.sampler.epoch(epoch), start=1), skipped, None):
                parts = share_out(step, lengths, rank, ranks, tokens, batch_cost)
                batches = [split.training_batch(rows, hidden[rows]) for rows in parts or [step[:1]]]
                weights = bool(parts) / lengths[step].sum(axis=0)
                for batch in batches:
                    batch.filler = not parts
                    batch.forward.token_weight = float(weights[1])
                    if batch.backward is not None:
                        batch.backward.token_weight = float(weights[3])
                yield Step(batches, epoch + position / len(self.sampler))
            skipped = 0

    def batches(self, split: str, rows: np.ndarray | None = None, most_rows: int | None = None) -> Pass:
        """This device's batches of `rows`, or of the whole split. Each batch holds one task."""
        return self.batches_of(self.encoded(split), rows, most_rows)

    def batches_of(
        self, encoded: EncodedSplit, rows: np.ndarray | None = None, most_rows: int | None = None
    ) -> Pass:
        lengths = encoded.lengths()
        if most_rows is not None:
            lengths = lengths[:, :1]  # for decoding, where the reference's length means nothing
        batches = []
        for task_rows in encoded.examples.rows_by_task().values():
            chosen = task_rows if rows is None else np.intersect1d(task_rows, rows)
            batches += sorted_batches(chosen, lengths, self.settings.device_tokens, most_rows)
        return Pass(encoded, batches, *_place())

    def train_dataloader(self) -> "TrainingSteps":
        _, ranks = _place()
        per_step = self.settings.batch_size or len(self.examples["train"]) / len(self.sampler)
        if per_step < ranks:
            key = "data.batch_size" if self.settings.batch_size else "data.batch_tokens"
            raise UserError(
                f"{key} gives {per_step:.3g} examples per step, too few for {ranks} devices. Raise it, use "
                "fewer devices, or run one job per device with -m --jobs."
            )
        return TrainingSteps(self)

    def val_dataloader(self) -> Pass:
        return self.batches("valid", self.sample("valid", self.validation_examples, self.validation_subset))


class TrainingSteps:
    """All of fit as one stream that starts at the trainer's step, which makes a resume exact."""

    def __init__(self, data: DialogueData) -> None:
        self.data = data

    def __iter__(self) -> Iterator[Step]:
        trainer = self.data.trainer
        assert trainer is not None
        if trainer.max_steps < 0:
            raise UserError("Give the Trainer max_steps; an epoch has len(data.sampler) steps.")
        steps = self.data.steps(trainer.global_step, *_place())
        return islice(steps, trainer.max_steps - trainer.global_step)


def cut_corpus(corpus: AuditedCorpus, settings: DataSettings) -> dict[str, Examples]:
    """Each split's examples; a split that has none for some task is refused."""
    examples = {
        split: Examples.cut(dialogues, settings.parsed_tasks, settings.turns)
        for split, dialogues in corpus.splits.items()
    }
    for split, cut in examples.items():
        for task, rows in cut.rows_by_task().items():
            if not len(rows):
                raise UserError(
                    f"The {split} split's {len(cut.dialogues)} dialogues give no {task} example with "
                    f"data.turns={settings.turns}. `retort audit` shows the counts."
                )
    if settings.test_examples is not None:
        examples["test"] = examples["test"].sampled(settings.test_examples)
    return examples
