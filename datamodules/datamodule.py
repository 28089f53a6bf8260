"""The LightningDataModule, and its data loaders for training and for evaluation."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import distributed

from datamodules.audit.audited import AuditedCorpus
from datamodules.audit.pairs import extra_training_dialogues
from datamodules.batch import Batch, Step
from datamodules.batching import PassCosts, StepSampler, hidden_labels, share_out, sorted_batches
from datamodules.dialogue import Corpus
from datamodules.examples import DividedCorpus, Examples, cut_splits
from datamodules.prefetch import built_ahead
from datamodules.settings import HELD_OUT_SUBSETS, DataSettings, Views
from datamodules.step_totals import StepTotals
from datamodules.tokens.causal_encoding import encode_split
from datamodules.tokens.encoding import BatchingUnits, EncodedSplit
from datamodules.tokens.limits import fit_limits
from datamodules.tokens.tokenizer import DialogueTokenizer
from retort_core.errors import UserError
from retort_core.lightning_internals import batches_begun_in_epoch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchSpec:
    """A training method's requirements for its batches: their contents, their size and their device."""

    # Views are the extra inputs besides the context and the response, such as the later utterances.
    views: Views = Views()  # noqa: RUF009 (frozen)
    # The memory limits and the overhead of one pass through the model, which decide the batch sizes.
    costs: PassCosts = PassCosts()  # noqa: RUF009 (a tuple)
    validates_by_loss: bool = False  # true if validation computes the training loss, and so needs the views
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)


@dataclass(frozen=True)
class EvaluationSettings:
    """The subsampling of the validation split, and the batch size for decoding.

    A task is a pair of languages, such as `zh-en`.

    Attributes:
        validation_examples: The most examples per task for the validation perplexity. If None, all are used.
        validation_replies: The most examples per task to generate and score replies for. If 0, no replies
            are generated.
        validation_subset: The dialogues whose score selects the best checkpoint: `all`, `clean` (not near
            copies of training data) or `novel` (clean, and not paraphrases of training data either).
        decoded_together: The most contexts in one decoding batch.
    """

    validation_examples: int | None = None
    validation_replies: int = 0
    validation_subset: str = "novel"
    decoded_together: int = 128


def _by_task(split: EncodedSplit, rows: np.ndarray | None) -> list[np.ndarray]:
    """Group the example indices `rows` by task, leaving out empty tasks. None means all examples."""
    by_task = split.examples.rows_by_task().values()
    chosen = (task_rows if rows is None else np.intersect1d(task_rows, rows) for task_rows in by_task)
    return [task_rows for task_rows in chosen if len(task_rows)]


class DialogueData(LightningDataModule):
    """A DataModule that reads a corpus, audits it for leaks, cuts it into examples and batches them.

    An example is a response with the context before it. A row is an example's index in its split.
    """

    corpus: AuditedCorpus
    divided: DividedCorpus  # the corpus, cut into examples
    tokenizer: DialogueTokenizer
    examples: dict[str, Examples]  # by split

    def __init__(
        self,
        settings: DataSettings,
        read: Callable[[], Corpus],
        make_tokenizer: Callable[[Iterable[str]], DialogueTokenizer],
        *,
        seed: int = 0,
        evaluation_settings: EvaluationSettings = EvaluationSettings(),
        rewrite: Callable[["DialogueData", str, Examples], Examples] | None = None,
    ) -> None:
        """Set up lazy loading of the corpus.

        `make_tokenizer` is called with the training text. `rewrite` is called with this DataModule, a split's
        name and its examples, and returns the examples to encode in their place.
        """
        super().__init__()
        self.settings, self.seed, self.evaluation_settings = settings, seed, evaluation_settings
        self._read, self._make_tokenizer, self._rewrite = read, make_tokenizer, rewrite
        self._encoded: dict[str, EncodedSplit] = {}
        self.default_spec = BatchSpec()

    @classmethod
    def of(
        cls,
        corpus: AuditedCorpus,
        tokenizer: DialogueTokenizer,
        settings: DataSettings,
        seed: int,
        evaluation_settings: EvaluationSettings,
    ) -> "DialogueData":
        """Make a DataModule from an audited corpus and its tokenizer."""
        data = cls(
            settings,
            lambda: Corpus(corpus.splits),
            lambda _: tokenizer,
            seed=seed,
            evaluation_settings=evaluation_settings,
        )
        data.use(corpus, tokenizer)
        return data

    def prepare_data(self) -> None:
        """Run `setup` early, so that one process downloads the corpus before the others read it."""
        self.setup()

    def setup(self, stage: str | None = None) -> None:
        """Read and audit the corpus, make the tokenizer and cut the examples. Later calls do nothing."""
        if not hasattr(self, "examples"):
            corpus = AuditedCorpus.audit(self._read(), self.settings)
            self.use(corpus, self.tokenizer_for(corpus))

    def use(self, corpus: AuditedCorpus, tokenizer: DialogueTokenizer) -> None:
        """Adopt this corpus and tokenizer, and cut the dialogues into examples."""
        self.corpus, self.tokenizer = corpus, tokenizer
        self.settings = self.settings.within(tokenizer.layout.limits)
        self.divided = DividedCorpus(corpus, self.settings)
        self.examples = self.divided.examples

    def tokenizer_for(self, corpus: AuditedCorpus) -> DialogueTokenizer:
        """Make a tokenizer, with length limits that suit the training split."""
        # Cut the examples before training the tokenizer, so that an empty split raises UserError at once.
        train = cut_splits(corpus.splits, self.settings)["train"]
        if extra := extra_training_dialogues(corpus.splits):  # so that both replies of a pair are covered
            train = Examples.cut([*train.dialogues, *extra], train.tasks, self.settings.turns)
        languages = self.settings.languages
        texts = (
            text
            for dialogue in train.dialogues
            for language in languages
            for text in dialogue.texts(language)
        )
        return fit_limits(self._make_tokenizer(texts), train, self.settings)

    def train_dataloader(self) -> "TrainingSteps":
        steps, (_, ranks) = TrainingSteps(self, self.batch_spec), rank_and_world_size()
        per_step = self.settings.batch_size or len(steps.lengths) / len(steps)
        if per_step < ranks:
            key = "data.batch_size" if self.settings.batch_size else "data.batch_tokens"
            raise UserError(
                f"{key} gives {per_step:.3g} examples per step, too few for {ranks} devices. Raise it, use "
                "fewer devices, or run one job per device with -m --jobs."
            )
        return steps

    def val_dataloader(self) -> "SplitLoader":
        spec = self.batch_spec
        samples = self.validation_samples(self.evaluation_settings.validation_examples)
        if not spec.validates_by_loss:
            return self.batches("valid", np.union1d(samples["all"], samples[self.validation_subset]))
        if spec.views.rejected:
            return self.pairs("valid", self.pair_rows("valid", self.validation_subset))
        return self._batches_with_views("valid", samples[self.validation_subset], spec.views)

    def test_dataloader(self) -> "SplitLoader":
        return self.contexts("test")

    def predict_dataloader(self) -> "SplitLoader":
        return self.contexts("test")

    @property
    def batch_spec(self) -> BatchSpec:
        """The BatchSpec of the Trainer's LightningModule, or `default_spec` outside a Trainer."""
        method: Any = self.trainer and self.trainer.lightning_module
        return method.batch_spec() if hasattr(method, "batch_spec") else self.default_spec

    def batches(
        self, name: str, rows: np.ndarray | None = None, split: EncodedSplit | None = None
    ) -> "SplitLoader":
        """Batch the split `name`, or only its `rows`, for teacher forcing. Each batch has one task.

        If `split` is given, it is batched in place of `self.encoded(name)`.
        """
        split = split or self.encoded(name)
        return SplitLoader(self, name, split, self._batches_by_length(split, rows, split.sequences))

    def contexts(self, name: str, rows: np.ndarray | None = None) -> "SplitLoader":
        """Batch `rows`, or the whole split, for decoding. Batch sizes depend only on source lengths."""
        split, costs, batches = self.encoded(name), self.batch_spec.costs, list[np.ndarray]()
        limits = (costs.tokens(self.settings.device_tokens), self.evaluation_settings.decoded_together, costs)
        for chosen in _by_task(split, rows):
            batches += sorted_batches(chosen, split.lengths()[:, :1], *limits, split.source_groups(chosen))
        return SplitLoader(self, name, split, batches)

    def pair_rows(self, split: str, subset: str = "all") -> np.ndarray:
        """Return the rows of the usable preference pairs of `train`, `valid` or `test`. There may be none.

        The rows are examples of the split that `divided.split_of_pairs` names.
        """
        name = self.divided.split_of_pairs(split)
        rows = self.encoded(name).rejected.rows
        return rows[self.divided.in_subset(name, subset)[rows]]

    def pairs(self, split: str, rows: np.ndarray | None = None) -> "SplitLoader":
        """Batch the pairs of `pair_rows(split)`, or only those in `rows`, with `Batch.rejected` set."""
        pair_rows = self.pair_rows(split)
        rows = pair_rows if rows is None else np.intersect1d(pair_rows, rows)
        views = replace(self.batch_spec.views, rejected=True)
        return self._batches_with_views(self.divided.split_of_pairs(split), rows, views)

    def require_pairs(self) -> None:
        """Raise a UserError unless there are preference pairs to train on."""
        rejected = self.encoded(self.divided.split_of_pairs("train")).rejected
        if not rejected.targets:
            raise UserError(
                "This method trains on pairs of a chosen and a rejected reply, but the training data has no "
                f"usable pair. {rejected.left_out} Set data.preferences to a file with the fields prompt, "
                "chosen and rejected. `retort pairs RUN` makes such a file."
            )

    def _batches_with_views(self, name: str, rows: np.ndarray, views: Views) -> "SplitLoader":
        split = self.encoded(name).viewed(views)
        batches = self._batches_by_length(split, rows, partial(split.sequences, training=True))
        return SplitLoader(self, name, split, batches, with_views=True)

    def _batches_by_length(
        self,
        split: EncodedSplit,
        rows: np.ndarray | None,
        sequences_of: Callable[[np.ndarray], BatchingUnits],
    ) -> list[np.ndarray]:
        batches: list[np.ndarray] = []
        costs = self.batch_spec.costs
        token_budget = costs.tokens(self.settings.device_tokens)
        for sequences in map(sequences_of, _by_task(split, rows)):
            indices = np.arange(len(sequences.lengths))
            batches += map(
                sequences.rows, sorted_batches(indices, sequences.lengths, token_budget, None, costs)
            )
        return batches

    def encoded(self, split: str) -> EncodedSplit:
        """Return the split's examples as token ids. The result is cached."""
        if split not in self._encoded:
            examples = self.divided.model_input(split)
            examples = self._rewrite(self, split, examples) if self._rewrite else examples
            self._encoded[split] = encode_split(examples, self.tokenizer, self.settings)
        return self._encoded[split]

    @cached_property
    def validation_chooses(self) -> bool:
        """Whether validation scores select the best checkpoint and decide early stopping.

        This is false if some task has too few validation examples in `evaluation_settings.validation_subset`.
        """
        return self.divided.can_choose_on(self.evaluation_settings.validation_subset)

    @property
    def validation_subset(self) -> str:
        """The subset whose score selects the best checkpoint, or `all` if validation does not select one."""
        return self.evaluation_settings.validation_subset if self.validation_chooses else "all"

    def validation_samples(self, per_task: int | None) -> dict[str, np.ndarray]:
        """Return the validation rows of each subset.

        The subsets are nested: `all` contains `clean`, which contains `novel`. `all` and `validation_subset`
        each get their own sample, of up to `per_task` examples per task. Any other subset is not sampled: its
        rows are filtered from those of the next larger subset.
        """
        samples = {}
        for subset in HELD_OUT_SUBSETS:
            if subset in ("all", self.validation_subset):
                drawn = self.divided.sample("valid", per_task, subset)
            samples[subset] = drawn[self.divided.in_subset("valid", subset)[drawn]]
        return samples


def rank_and_world_size() -> tuple[int, int]:
    """Return this process's rank, and the number of processes."""
    connected = distributed.is_available() and distributed.is_initialized()
    return (distributed.get_rank(), distributed.get_world_size()) if connected else (0, 1)


@dataclass
class SplitLoader:
    """A loader of one device's share of a split. Devices get whole batches, so no example is repeated."""

    data: DialogueData
    name: str  # the split's name
    split: EncodedSplit
    batches: Sequence[np.ndarray]  # the rows of each batch, over all devices
    with_views: bool = False  # whether batches have the training method's extra inputs

    def __len__(self) -> int:
        # A device without batches gets one dummy batch. Otherwise Lightning would skip that device's hooks,
        # and the other devices would wait for it forever.
        rank, ranks = rank_and_world_size()
        return max(1, len(self.batches[rank::ranks])) if len(self.split.usable_rows()) else 0

    def __iter__(self) -> Iterator[Batch]:
        return built_ahead(self.share(*rank_and_world_size()), self.data.batch_spec.device)

    def share(self, rank: int, ranks: int) -> Iterator[Batch]:
        """Yield this rank's batches, or one dummy batch if it has none."""
        rank_batches = list(enumerate(self.batches))[rank::ranks]
        dummy_rows = self.split.usable_rows()[:1]
        if not len(dummy_rows):  # a split without pairs gives no batch on any device
            return
        for number, rows in rank_batches or [(0, dummy_rows)]:
            no_label_dropout = np.zeros((len(rows), len(self.split.layout.labels)), bool)
            batch = (
                self.split.training_batch(rows, no_label_dropout)
                if self.with_views
                else self.split.batch(rows)
            )
            batch.split, batch.number, batch.filler = self.name, number, not rank_batches
            yield batch


class TrainingSteps:
    """An epoch's optimiser steps. They depend only on the seed and the epoch, so resuming is exact."""

    def __init__(self, data: DialogueData, spec: BatchSpec) -> None:
        self.data, self.costs, self.device = data, spec.costs, spec.device
        # With `data.preferences`, every method trains on that file, even one that ignores rejected replies.
        self.name = data.divided.split_of_pairs("train")
        self.split = data.encoded(self.name).viewed(spec.views)
        rows = self.split.usable_rows()
        if spec.views.rejected:
            data.require_pairs()
            if len(rows) < len(self.split.examples):
                used = f"{len(rows):,} of {len(self.split.examples):,}"
                log.warning("Training on %s examples. %s", used, self.split.rejected.left_out)
        self.sequences = self.split.sequences(rows, training=True)
        self.lengths = self.sequences.lengths
        settings = data.settings
        self.sampler = StepSampler(self.lengths[:, 0], settings.batch_size, settings.batch_tokens, data.seed)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Step]:
        # Lightning creates the iterator before it restores its progress from a checkpoint. A generator reads
        # the progress only when the first step is requested.
        trainer = self.data.trainer
        done = batches_begun_in_epoch(trainer) if trainer is not None and trainer.training else 0
        yield from built_ahead(
            self.epoch(self.sampler.current_epoch, done, *rank_and_world_size()), self.device
        )

    def state_dict(self) -> dict[str, Any]:
        """Mark this loader as resumable. The position comes from the Trainer's progress counters."""
        return {}

    def load_state_dict(self, _: dict[str, Any]) -> None:
        pass

    def epoch(self, number: int, start: int = 0, rank: int = 0, ranks: int = 1) -> Iterator[Step]:
        """Yield this rank's part of each step in epoch `number`, skipping the first `start` steps."""
        split, lengths, settings = self.split, self.lengths, self.data.settings
        token_budget = self.costs.tokens(settings.device_tokens)
        token_budget = min(token_budget, self.costs.enough_tokens or token_budget)
        label_kinds = len(split.layout.labels)
        # The reference model scores each pair only once, so a pair's input must not change between epochs.
        label_dropout = 0 if split.views.rejected else settings.label_dropout
        hidden = hidden_labels(len(split.examples), label_kinds, label_dropout, self.data.seed, number)
        for position, step in enumerate(self.sampler.epoch(number)[start:], start=start + 1):
            rank_batches = share_out(step, lengths, rank, ranks, token_budget, self.costs)
            chosen = map(self.sequences.rows, rank_batches or [step[:1]])
            batches = [split.training_batch(rows, hidden[rows]) for rows in chosen]
            totals = StepTotals.of(split, self.sequences.rows(step), lengths[step])
            for batch in batches:
                batch.split, batch.filler = self.name, not rank_batches
                totals.weigh(batch)
            yield Step(batches, number + position / len(self))
