"""A finished run, ready to reply. This is the Python API behind `retort generate` and `retort chat`."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device

from datamodules.audit.audited import AuditedCorpus
from datamodules.batch import Batch
from datamodules.batching import sorted_batches
from datamodules.dialogue import LABELS, Dialogue
from datamodules.settings import Task
from datamodules.tokens.encoding import EncodedSplit
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.callbacks.progress import progress_bar
from lightning_modules.inference.evidence import Explanation, explain
from lightning_modules.inference.reranker import Candidate
from lightning_modules.inference.texts import encode_contexts, score_targets
from lightning_modules.memory import inference_costs
from retort.config.composition import read_config
from retort.config.overrides import parse_overrides
from retort.config.preflight import check_against_model
from retort.run.changes import refuse_in_chat
from retort.run.devices import computing_in, precision_for, require_working
from retort.run.folder import RunFolder
from retort.run.labels import training_labels
from retort.run.opened import OpenedRun
from retort.run.reopening import reopened_config
from retort.run.systems import systems_of
from retort_core.errors import UserError, require, require_choice
from retrieval.indexing import check_index

log = logging.getLogger(__name__)

T = TypeVar("T")


class TrainedRun:
    """`settings` are `KEY=VALUE` words, as on the command line, for how to decode, mix and rerank.

    A run that needs code from outside Retort opens only with `config_dir`, the folder that holds it.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        *settings: str,
        device: str | None = None,
        config_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._folder = folder = RunFolder.open(Path(run))
        folder.require_stage("fit")
        saved, code = read_config(folder.config), None if config_dir is None else Path(config_dir)
        values = reopened_config(folder, saved, parse_overrides(list(settings)), code, ["rerank"])
        refuse_in_chat(saved, values)
        opened = OpenedRun(folder, values, DialogueTokenizer.load(folder.tokenizer))
        self._config, self._shape = opened.config, opened.shape
        knn, plan = self._config.knn, systems_of(self._config)[-1]
        place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        require_working(place)
        precision = precision_for(
            self._config.trainer.precision, folder.read_record().get("precision"), place
        )
        self._computing = partial(computing_in, precision, place)
        self._tokens = inference_costs(place, opened.generator, opened.modules).tokens(
            self._config.data.device_tokens
        )
        check_index(knn, place)
        check_against_model(self._config, self._shape)
        if knn.enabled:
            folder.require_stage("tune" if knn.needs_tuning else "index")
        self._system = opened.system(plan).to(place)
        if self._system.reranker is not None and self._system.reranker.tune_examples:
            if saved["rerank"] != values["rerank"]:
                raise UserError(
                    "This reranker is tuned on validation data, so it needs a run from `retort eval`."
                )
            folder.require_stage(plan.stage)
        self._answered = 0
        self._labels = training_labels(folder, self._config.data)
        if self._labels.stand_ins and opened.tokenizer.layout.labels:
            names = ", ".join(f"{kind} {LABELS[kind][own]}" for kind, own in self._labels.stand_ins.items())
            log.info(
                "This model never trained on unknown labels, so unless you set others it gets %s.", names
            )

    @property
    def tasks(self) -> list[str]:
        return list(self._config.data.tasks)

    @property
    def uses_knn(self) -> bool:
        return self._config.knn.enabled

    def reply(
        self,
        contexts: Sequence[Sequence[str]],
        *,
        task: str | None = None,
        topic: str | None = None,
        act: str | None = None,
        emotion: str | None = None,
        persona: str | None = None,
        progress: bool = False,
    ) -> list[str]:
        """One reply to each context, a list of utterances, oldest first. Labels describe the reply."""
        split = self._encode(contexts, task, {"topic": topic, "act": act, "emotion": emotion}, persona)
        return self._decode(
            split, lambda batch: self._system.reply(batch, split.examples), self._system.reranked, progress
        )

    def candidates(
        self,
        contexts: Sequence[Sequence[str]],
        n: int,
        *,
        task: str | None = None,
        topic: str | None = None,
        act: str | None = None,
        emotion: str | None = None,
        persona: str | None = None,
        progress: bool = False,
    ) -> list[list[Candidate]]:
        """For each context, `n` replies with their log-probabilities: samples, or else the best beams."""
        require(n > 0, "n", n, "at least 1")
        split = self._encode(contexts, task, {"topic": topic, "act": act, "emotion": emotion}, persona)
        return self._decode(split, lambda batch: self._system.candidates(batch, n), n, progress)

    @torch.no_grad()
    def score(
        self,
        contexts: Sequence[Sequence[str]],
        replies: Sequence[str],
        *,
        task: str | None = None,
        topic: str | None = None,
        act: str | None = None,
        emotion: str | None = None,
        persona: str | None = None,
    ) -> list[float]:
        """The log-probability of each reply after its context: of all its tokens, and of its end."""
        if (
            isinstance(replies, str)
            or len(replies) != len(contexts)
            or not all(isinstance(own, str) for own in replies)
        ):
            raise UserError(f"replies must be a list with one text for each of the {len(contexts)} contexts.")
        split = self._encode(contexts, task, {"topic": topic, "act": act, "emotion": emotion}, persona)
        targets = self._system.tokenizer.encode([own.strip() for own in replies])
        for number, ids in enumerate(targets, start=1):
            self._shape.require_room_for_reply(
                f"The length of reply {number}", len(ids) + 1, self._config.data
            )
        with self._computing():
            return score_targets(self._system, split, targets, self._config.data.device_tokens)

    @torch.no_grad()
    def _decode(
        self, split: EncodedSplit, step: Callable[[Batch], list[T]], n: int, progress: bool
    ) -> list[T]:
        config, results, count = self._config, dict[int, T](), len(split.examples)
        together = max(1, config.decode.batch_size // n)
        with progress_bar("Replying", count, progress) as advance, self._computing():
            batches = sorted_batches(np.arange(count), split.lengths()[:, :1], self._tokens, together)
            for number, rows in enumerate(batches):
                batch = move_data_to_device(split.batch(rows), self._system.device)
                batch.number, batch.answered = number, self._answered
                results.update(zip(rows.tolist(), step(batch), strict=True))
                advance(len(rows))
        self._answered += count
        return [results[row] for row in range(count)]

    def explain(
        self,
        context: Sequence[str],
        *,
        task: str | None = None,
        topic: str | None = None,
        act: str | None = None,
        emotion: str | None = None,
        persona: str | None = None,
    ) -> Explanation:
        """A reply, with each token's probabilities and the training responses that back it."""
        if not self.uses_knn:
            raise UserError("Evidence comes from the datastore, and this run replies without kNN.")
        split = self._encode([context], task, {"topic": topic, "act": act, "emotion": emotion}, persona)
        self._answered += 1
        with self._computing():
            return explain(self._system, split, 0, self._training, self.tasks, self._answered - 1)

    @cached_property
    def _training(self) -> list[Dialogue]:
        return AuditedCorpus.load(self._folder.corpus).splits["train"]

    def _encode(
        self,
        contexts: Sequence[Sequence[str]],
        task_name: str | None,
        labels: dict[str, str | None],
        persona: str | None,
    ) -> EncodedSplit:
        if task_name is None and len(self.tasks) > 1:
            raise UserError(f"This run has several tasks, so name one: {', '.join(self.tasks)}.")
        task = Task.parse(task_name or self.tasks[0])
        require_choice("The task", str(task), self.tasks)
        numbers = [self._label(kind, name) for kind, name in labels.items()]
        for number, context in enumerate(contexts, start=1):
            if isinstance(context, str) or not context or not all(isinstance(line, str) for line in context):
                raise UserError(f"Context {number} must be a list of one or more utterances.")
        return encode_contexts(
            contexts, task, self._system.tokenizer, self._config.data, numbers, persona, self._labels
        )

    def _label(self, kind: str, name: str | None) -> int | None:
        name = "_".join((name or "unknown").lower().split())
        if name == "unknown":
            return None
        if not (self._config.data.labels and self._system.tokenizer.layout.labels):
            raise UserError(f"This run was trained without labels, so it takes no {kind}.")
        if kind in self._labels.always_unknown:
            raise UserError(f"This run never trained on a known {kind}, so it takes none.")
        require_choice(f"The {kind}", name, ("unknown", *LABELS[kind]))
        return LABELS[kind].index(name)
