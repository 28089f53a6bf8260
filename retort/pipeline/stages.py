"""The stages of a run. Each leaves its result in the run folder, and a resumed run skips those done."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property, partial

import numpy as np
import torch
from lightning.pytorch import Callback
from rich.console import Console

from datamodules.audit.audited import AuditedCorpus
from datamodules.datamodule import DialogueData, Pass, cut_corpus
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules import ranks
from lightning_modules.backbones.backbone import Backbone
from lightning_modules.backbones.starting_point import starting_config, starting_tokenizer
from lightning_modules.callbacks.datastore import BuildDatastores, build_index
from lightning_modules.callbacks.scores import ScoreReplies
from lightning_modules.callbacks.tuning import TuneKnn
from lightning_modules.checkpoint_files import load_backbone
from lightning_modules.inference.evidence import explain_test_sample
from lightning_modules.knn_chat import KnnChat, Responder
from retort.config.composition import read_config
from retort.config.preflight import check_against_model
from retort.config.typed import Target, read_corpus, typed_config
from retort.jobs.inheritance import describe_data
from retort.pipeline.context_check import check_context
from retort.pipeline.embeddings import projected_embeddings
from retort.pipeline.fitting import fit
from retort.pipeline.results import record_baselines, record_context_use, record_system
from retort.pipeline.trainers import make_trainer
from retort.reports.html import write_run_report
from retort.reports.summary import print_summary
from retort.run.folder import RunFolder
from retort.tracking.loggers import run_loggers
from retort.trained import knn_chat
from retort_core.errors import UserError
from retort_core.files import file_hash, write_json
from retrieval.datastore import Datastore, Provenance
from retrieval.indexing import check_index, is_indexed

log = logging.getLogger(__name__)


class Pipeline:
    """Every process of a job runs all of this; `ranks.on_first` marks the work that only one does."""

    def __init__(self, folder: RunFolder, device: torch.device) -> None:
        self.folder, self.device = folder, device
        self.values = ranks.on_first(lambda: read_config(folder.config))
        self.config = typed_config(self.values)
        self.record = ranks.on_first(folder.read_record)

    def run(self) -> None:
        knn = self.config.knn
        check_index(knn, self.device)
        trained = "fit" in self.record["stages"]
        if not trained:
            method = Target.named_in(self.values, "model")
        with run_loggers(self.folder, self.config, self.values) as loggers:
            if "prepare" in self.record["stages"] and "evaluates" not in self.record:
                ranks.on_first(self._refuse_changed_corpus)
            self._stage("prepare", lambda: ranks.on_first(self._prepare))
            self._describe_data()
            self._stage("fit", lambda: fit(self.folder, self.config, method, self.data, loggers))
            check_against_model(self.config, self.backbone.model.config)
            if knn.enabled:
                self._stage("datastore", self._build_datastores)
                if "stored_dialogues" in self.record:
                    self._stage("add", self._extend_datastores)
                self._stage("index", lambda: ranks.on_first(self._update_indexes))
            if knn.needs_tuning:
                self._stage("tune", self._tune)
            self._stage("test model", self._test_model)
            if knn.enabled:
                self._stage("test knn", self._test_knn)
            self._stage("context", self._check_context)
            self._stage("baselines", lambda: ranks.on_first(lambda: record_baselines(self.folder, self.data)))
            self._stage("report", self._report)
        ranks.on_first(self._sum_up)

    def _stage(self, name: str, work: Callable[[], None]) -> None:
        stages = self.record["stages"]
        if name not in stages:
            stages.pop("report", None)  # a resume that adds kNN to a finished run outdates it
            start = time.monotonic()
            work()
            stages[name] = {"seconds": round(time.monotonic() - start, 1)}
            ranks.on_first(lambda: self.folder.update_record(stages=stages))

    @cached_property
    def data(self) -> DialogueData:
        corpus = AuditedCorpus.load(self.folder.corpus)
        tokenizer, config = DialogueTokenizer.load(self.folder.tokenizer), self.config
        return DialogueData(corpus, tokenizer, config.data, config.seed, config.trainer.val_examples)

    @cached_property
    def backbone(self) -> Backbone:
        return load_backbone(self.folder.best_checkpoint, self.data.tokenizer.layout)

    @cached_property
    def provenance(self) -> Provenance:
        weights = ranks.on_first(lambda: file_hash(self.folder.best_checkpoint))
        return Provenance(weights, self.data.tokenizer.fingerprint, self.config.knn.key_layer)

    def _prepare(self) -> None:
        config = self.config
        check_against_model(config, starting_config(config.model))
        corpus = AuditedCorpus.audit(read_corpus(self.values), config.data)
        cut_corpus(corpus, config.data)
        if config.knn.enabled:
            _refuse_repeated_split(corpus, ("valid", "test") if config.knn.needs_tuning else ("test",))
        languages, train = config.data.languages, corpus.splits["train"]
        text = (
            line for dialogue in train for language in languages for line in dialogue.utterances[language]
        )
        starting_tokenizer(config.model, languages, text).save(self.folder.tokenizer)
        corpus.save(self.folder.corpus)
        self.folder.update_record(data=describe_data(corpus))

    def _refuse_changed_corpus(self) -> None:
        hashes = AuditedCorpus.audit(read_corpus(self.values), self.config.data).hashes
        if changed := [
            split for split, value in self.record["data"]["hashes"].items() if hashes[split] != value
        ]:
            raise UserError(
                f"A resume cannot change the data: the {changed[0]} split under "
                f"data.root={self.config.data.root} is not the one that the run began with."
            )

    def _describe_data(self) -> None:
        corpus = self.data.corpus
        sizes = ", ".join(f"{len(examples):,} {split}" for split, examples in self.data.examples.items())
        leaked, tested = len(corpus.leaked["test"]), len(corpus.splits["test"])
        log.info("Examples: %s. Near copies of training: %d of %d test dialogues.", sizes, leaked, tested)

    def _predict(self, title: str, callback: Callback, batches: Pass) -> None:
        trainer = make_trainer(self.config.trainer, title, [callback])
        reader = Responder(self.backbone, self.data.tokenizer, self.config.decode, self.config.knn.key_layer)
        trainer.predict(reader, batches, return_predictions=False)

    def _build_datastores(self) -> None:
        callback = BuildDatastores(self.folder.datastores, self.data, self.config.knn, self.provenance)
        self._predict("Storing keys", callback, self.data.batches("train"))

    def _extend_datastores(self) -> None:
        stores, knn = self.folder.datastores, self.config.knn
        languages = self.config.data.response_languages
        if not ranks.on_first(lambda: all((stores / name / "manifest.json").exists() for name in languages)):
            self._build_datastores()  # the run was killed just as one store replaced another
            return
        rows = np.flatnonzero(self.data.examples["train"].dialogue >= self.record["stored_dialogues"])
        callback = BuildDatastores(stores, self.data, knn, self.provenance, extend=True)
        self._predict("Storing new keys", callback, self.data.batches("train", rows))

    def _update_indexes(self) -> None:
        """For the stores that came from a run with other search settings."""
        for language in self.config.data.response_languages:
            store = Datastore(self.folder.datastores / language)
            if not is_indexed(store, self.config.knn):
                build_index(store, self.config.knn, self.device, self.config.trainer.enable_progress_bar)

    def _tune(self) -> None:
        callback = TuneKnn(self.folder.datastores, self.data, self.config.knn, self.provenance)
        self._predict("Tuning kNN", callback, self.data.batches("valid", callback.rows))

    def _test_model(self) -> None:
        config = self.config
        self._test("model", Responder(self.backbone, self.data.tokenizer, config.decode, seed=config.seed))

    def _knn_chat(self) -> KnnChat:
        return knn_chat(self.folder, self.config, self.backbone, self.data.tokenizer, self.provenance)

    def _test_knn(self) -> None:
        for language in self.config.data.response_languages:
            store = Datastore(self.folder.datastores / language, self.provenance)
            store.refuse_own_split(self.data.corpus.hashes["test"])
        self._test("knn", self._knn_chat())

    def _test(self, system: str, responder: Responder) -> None:
        scored = ScoreReplies(self.data)
        trainer = make_trainer(self.config.trainer, f"Testing {system}", [scored])
        trainer.test(
            responder, self.data.batches("test", most_rows=self.config.decode.batch_size), verbose=False
        )
        ranks.on_first(partial(record_system, self.folder, system, scored.predictions, scored.scores))

    def _check_context(self) -> None:
        ranks.on_first(partial(record_context_use, self.folder, check_context(self.data, self._predict)))

    def _report(self) -> None:
        chat = self._knn_chat() if self.config.knn.enabled else None

        def write() -> None:
            write_json(self.folder.embeddings, projected_embeddings(self.backbone, self.data))
            if chat is not None:
                explained = explain_test_sample(chat.to(self.device), self.data)
                write_json(self.folder.evidence, [asdict(explanation) for explanation in explained])
            write_run_report(self.folder)

        ranks.on_first(write)

    def _sum_up(self) -> None:
        print_summary(self.folder, Console())
        log.info("Report: %s", self.folder.report)
        if self.config.data.name == "demo":
            log.info("That was a demo. For real data: python train.py data=xdailydialog model=mbart")


def _refuse_repeated_split(corpus: AuditedCorpus, splits: tuple[str, ...]) -> None:
    for split in splits:
        if corpus.hashes[split] == corpus.hashes["train"]:
            raise UserError(
                f"The {split} split is the training split, so each kNN query would find itself. "
                "Hold out other dialogues, or set knn=none."
            )
