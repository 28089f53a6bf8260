"""A finished run, ready to reply. This is the Python API behind `retort generate` and `retort chat`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device

from conf.schema import Config
from datamodules.audit.audited import AuditedCorpus
from datamodules.batching import sorted_batches
from datamodules.dialogue import ACTS, EMOTIONS, TOPICS, Dialogue
from datamodules.examples import Examples
from datamodules.settings import Task, Views
from datamodules.tokens.encoding import EncodedSplit
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.backbones.backbone import Backbone
from lightning_modules.callbacks.progress import progress_bar
from lightning_modules.checkpoint_files import load_backbone
from lightning_modules.inference.evidence import Explanation, explain
from lightning_modules.knn_chat import KnnChat, Responder
from retort.config.composition import compose_config, read_config
from retort.config.overrides import parse_overrides
from retort.config.preflight import check_against_model
from retort.config.typed import typed_config
from retort.jobs.planning import refuse_changes
from retort.run.folder import RunFolder
from retort_core.errors import UserError, require_choice
from retort_core.files import file_hash
from retrieval.datastore import Provenance
from retrieval.indexing import check_index
from retrieval.retriever import Retriever

LABELS = {"topic": TOPICS, "act": ACTS, "emotion": EMOTIONS}


def knn_chat(
    folder: RunFolder,
    config: Config,
    backbone: Backbone,
    tokenizer: DialogueTokenizer,
    provenance: Provenance,
) -> KnnChat:
    def open_retriever(language: str, device: torch.device) -> Retriever:
        return Retriever.open(folder.datastores / language, provenance, config.knn, device)

    return KnnChat(backbone, tokenizer, config.decode, open_retriever, config.knn.key_layer, config.seed)


class TrainedRun:
    """`settings` are `KEY=VALUE` words, as on the command line, for how to decode and mix."""

    def __init__(self, run: str | os.PathLike[str], *settings: str, device: str | None = None) -> None:
        self._folder = folder = RunFolder.open(Path(run))
        folder.require_stage("fit")
        saved = read_config(folder.config)
        values = compose_config(parse_overrides(list(settings)), saved=saved)
        self._config = config = typed_config(values)
        free = ["decode.", "knn.probes", "knn.rerank"]
        if not config.knn.enabled:
            free += ["knn."]
        elif not config.knn.adaptive:
            free += [f"knn.{key}" for key in ("k", "weight", "temperature") if values["knn"][key] is not None]
        refuse_changes(saved, values, tuple(free), "These settings need a new run, from `retort eval`")
        place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        check_index(config.knn, place)
        tokenizer = DialogueTokenizer.load(folder.tokenizer)
        backbone = load_backbone(folder.best_checkpoint, tokenizer.layout)
        check_against_model(config, backbone.model.config)
        if config.knn.enabled:
            folder.require_stage("tune" if config.knn.needs_tuning else "index")
            provenance = Provenance(
                file_hash(folder.best_checkpoint), tokenizer.fingerprint, config.knn.key_layer
            )
            self._responder: Responder = knn_chat(folder, config, backbone, tokenizer, provenance)
        else:
            self._responder = Responder(backbone, tokenizer, config.decode, seed=config.seed)
        self._responder.to(place).eval()
        self._batches_done = 0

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
        progress: bool = False,
    ) -> list[str]:
        """One reply to each context, a list of utterances, oldest first. Labels describe the reply."""
        split = self._encode(contexts, task, {"topic": topic, "act": act, "emotion": emotion})
        config, replies = self._config, dict[int, str]()
        rows, sources = np.arange(len(contexts)), split.lengths()[:, :1]
        with progress_bar("Replying", len(contexts), progress) as advance:
            for own in sorted_batches(rows, sources, config.data.device_tokens, config.decode.batch_size):
                batch = move_data_to_device(split.batch(own), self._responder.device)
                batch.number, self._batches_done = self._batches_done, self._batches_done + 1
                replies |= dict(zip(own.tolist(), self._responder.reply(batch), strict=True))
                advance(len(own))
        return [replies[row] for row in range(len(contexts))]

    def explain(
        self,
        context: Sequence[str],
        *,
        task: str | None = None,
        topic: str | None = None,
        act: str | None = None,
        emotion: str | None = None,
    ) -> Explanation:
        """A reply, with each token's probabilities and the training responses that back it."""
        if not isinstance(self._responder, KnnChat):
            raise UserError("Evidence comes from the datastore, and this run replies without kNN.")
        split = self._encode([context], task, {"topic": topic, "act": act, "emotion": emotion})
        self._batches_done += 1
        return explain(self._responder, split, 0, self._training, self.tasks, self._batches_done - 1)

    @cached_property
    def _training(self) -> list[Dialogue]:
        return AuditedCorpus.load(self._folder.corpus).splits["train"]

    def _encode(
        self, contexts: Sequence[Sequence[str]], task_name: str | None, labels: dict[str, str | None]
    ) -> EncodedSplit:
        if task_name is None and len(self.tasks) > 1:
            raise UserError(f"This run has several tasks, so name one: {', '.join(self.tasks)}.")
        task = Task.parse(task_name or self.tasks[0])
        require_choice("The task", str(task), self.tasks)
        topic, act, emotion = (self._label(kind, name) for kind, name in labels.items())
        dialogues = []
        for number, context in enumerate(contexts, start=1):
            if isinstance(context, str) or not context or not all(isinstance(line, str) for line in context):
                raise UserError(f"Context {number} must be a list of one or more utterances.")
            text = (*(line.strip() for line in context), "")
            acts, emotions = (None if label is None else (label,) * len(text) for label in (act, emotion))
            dialogues.append(Dialogue(dict.fromkeys(task, text), topic, acts, emotions))
        numbers, turns = np.arange(len(contexts)), np.array([len(context) for context in contexts], np.int64)
        examples = Examples(dialogues, [task], np.zeros_like(numbers), numbers, turns)
        settings = replace(self._config.data, tasks=[str(task)])
        return EncodedSplit(examples, self._responder.tokenizer, settings, Views())

    def _label(self, kind: str, name: str | None) -> int | None:
        name = "_".join((name or "unknown").lower().split())
        if name == "unknown":
            return None
        if not self._config.data.labels:
            raise UserError(f"This run was trained without labels, so it takes no {kind}.")
        require_choice(f"The {kind}", name, ("unknown", *LABELS[kind]))
        return LABELS[kind].index(name)
