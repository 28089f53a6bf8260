"""The stages of a run. Each leaves its result in the run folder, and a resumed run skips those done."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import torch
from lightning.pytorch import Callback
from rich.console import Console

from datamodules.audit.audited import AuditedCorpus
from datamodules.batch import Batch
from datamodules.datamodule import DialogueData, Files
from datamodules.dialogue import SPLITS
from datamodules.loaders import Needs, SplitLoader
from lightning_modules import ranks
from lightning_modules.callbacks.batch_pass import ByExample
from lightning_modules.callbacks.scores import TestScores
from lightning_modules.inference.evidence import explain_test_sample
from lightning_modules.inference.reranker import Reranker, Trial
from lightning_modules.inference.system import Reading, System
from lightning_modules.memory import inference_costs
from retort.config.composition import read_config
from retort.config.preflight import check_against_model
from retort.config.targets import further_references, read_corpus
from retort.config.typed import REFERENCES
from retort.experiment import Experiment
from retort.pipeline.context_check import check_context
from retort.pipeline.dev_run import dev_run
from retort.pipeline.embeddings import projected_embeddings
from retort.pipeline.fitting import Fit, check_fit_settings
from retort.pipeline.retrieval import RetrievalStages, refuse_repeated_split
from retort.pipeline.trainers import make_trainer
from retort.reports.audit import first_examples
from retort.reports.html import write_run_report
from retort.reports.summary import print_summary
from retort.run.devices import computing_in, precision_for
from retort.run.folder import RunFolder, describe_data
from retort.run.opened import OpenedRun, make_reranker
from retort.run.scoring import Scoring
from retort.run.systems import SystemPlan, systems_of
from retort.tracking.trackers import run_trackers
from retort_core.errors import UserError
from retort_core.files import read_json, remove, write_json
from retort_core.plugins import is_built_in
from retrieval.indexing import check_index

log = logging.getLogger(__name__)


class Pipeline:
    """Every process of a job runs all of this; `ranks.on_first` marks the work that only one does."""

    def __init__(self, folder: RunFolder, device: torch.device) -> None:
        self.folder, self.device = folder, device
        self.record, values = ranks.on_first(lambda: (folder.read_record(), read_config(folder.config)))
        trainer = values["trainer"]
        trainer["precision"] = ranks.on_first(
            lambda: precision_for(trainer["precision"], self.record.get("precision"), device)
        )
        self.experiment = Experiment(values)
        self.values, self.config = self.experiment.values, self.experiment.config
        self.data: DialogueData = self.experiment.data(Files(folder.corpus, folder.tokenizer))

    def run(self) -> None:
        self._check_settings()
        if self.config.trainer.fast_dev_run:
            dev_run(self.experiment)
            return
        with run_trackers(self.folder, self.config, self.values) as trackers:
            if "prepare" in self.record["stages"] and "evaluates" not in self.record:
                ranks.on_first(self._refuse_changed_corpus)
            self._stage("prepare", lambda: ranks.on_first(self._prepare))
            ranks.on_first(self._update_references)
            self._set_up_data()
            if ranks.on_first(lambda: self.scoring.is_from_first_release):
                ranks.on_first(lambda: self.scoring.bring_up_to_date(self.data.divided, self.config.seed))
                self.record["stages"].pop("report", None)
            if not ranks.on_first(self.folder.report.exists):
                self.record["stages"].pop("report", None)
            self._stage("fit", lambda: Fit(self.folder, self.experiment, self.data, trackers).run())
            check_against_model(self.config, self.opened.shape)
            self.data.trainer = None  # which holds the method and its optimiser
            costs = inference_costs(self.device, self.opened.generator, self.opened.modules)
            self.data.needs = Needs(costs=costs, device=self.device)
            if self.config.knn.enabled:
                retrieval = RetrievalStages(self.opened, self.data, self.device, self._predict)
                for name, work in retrieval.stages(self.record.get("stored_dialogues")).items():
                    self._stage(name, work)
            for plan in systems_of(self.config):
                self._stage(plan.stage, partial(self._test, plan))
            self._stage("context", self._check_context)
            self._stage("baselines", lambda: ranks.on_first(self._add_baselines))
            self._stage("report", self._report)
        ranks.on_first(self._sum_up)

    def _stage(self, name: str, work: Callable[[], None]) -> None:
        stages = self.record["stages"]
        if name not in stages:
            stages.pop("report", None)  # a resume that adds a system to a finished run outdates it
            start = time.monotonic()
            if name not in ("prepare", "baselines", "report"):
                ranks.on_first(lambda: self.folder.update_record(precision=self.config.trainer.precision))
            try:
                work()
            except torch.OutOfMemoryError as error:
                raise UserError(self._out_of_memory(name)) from error
            stages[name] = {"seconds": round(time.monotonic() - start, 1)}
            ranks.on_first(lambda: self.folder.update_record(stages=stages))

    def _out_of_memory(self, stage: str) -> str:
        tokens = self.data.current_needs.costs.tokens(self.config.data.device_tokens)
        advice = f"data.device_tokens={max(1, tokens // 2)}"
        if stage == "fit":
            advice += ", or with model.gradient_checkpointing=true"
        if stage == "fit" or stage.startswith("test"):
            advice += (
                f". If it was decoding, add decode.batch_size={max(1, self.config.decode.batch_size // 2)}"
            )
        return (
            f"The device ran out of memory in the {stage} stage. Repeat the command with {advice}. "
            f"If the run has taken any steps, they are kept: add resume=true run_dir={self.folder.path}."
        )

    @cached_property
    def opened(self) -> OpenedRun:
        return OpenedRun(self.folder, self.values, self.data.tokenizer)

    def _check_settings(self) -> None:
        check_index(self.config.knn, self.device)
        self.scoring = Scoring(self.folder, self.experiment.metrics, self.values["metrics"])
        make_reranker(self.values)  # which checks its options
        if "fit" not in self.record["stages"]:
            check_fit_settings(self.experiment)

    def _prepare(self) -> None:
        remove(self.folder.corpus)  # of an attempt that failed
        self.data.prepare_data()
        self.data.setup()
        if self.config.data.name == "custom":
            log.info("%s", first_examples(self.data.examples["train"]))
        refuse_repeated_split(self.data.corpus, self.config.knn)
        described = describe_data(self.data.corpus)
        described["notes"] = [*described["notes"], *self._notes_on_validation()]
        self.folder.update_record(
            data=described,
            references=self.values["data"].get(REFERENCES),
            labels=asdict(self.data.divided.training_labels),
        )

    def _notes_on_validation(self) -> list[str]:
        trainer = self.config.trainer
        if self.data.validation_chooses or trainer.max_steps == 0:
            return []
        note = (
            f"Too few validation examples are {trainer.monitor_subset} to choose a checkpoint by, "
            "so fit runs to its end and the last one is kept."
        )
        log.info("%s", note)
        return [note]

    def _refuse_changed_corpus(self) -> None:
        try:
            read = AuditedCorpus.audit(read_corpus(self.values, with_references=False), self.config.data)
            for split in SPLITS:
                if read.hashes[split] != self.record["data"]["hashes"][split]:
                    raise UserError(
                        f"A resume cannot change the data: the {split} split under "
                        f"data.root={self.config.data.root} is not the one that the run began with."
                    )
        except UserError:
            if "references" in self.record:
                raise
            # The first release read some files, and divided some scripts, in another way.
            log.warning("The data now reads otherwise. The run goes on with the examples that it stored.")

    def _update_references(self) -> None:
        """An eval or a resume may name another file than the one whose references the run has stored."""
        record, named = self.folder.read_record(), self.values["data"].get(REFERENCES)
        may_be_the_readers = "references" not in record and not is_built_in(self.config.data.reader)
        if record.get("references") != named and not may_be_the_readers:
            corpus = AuditedCorpus.load(self.folder.corpus)
            replace(corpus, references=further_references(self.values, corpus.splits["test"])).save(
                self.folder.corpus
            )
            self.folder.update_record(references=named)

    def _set_up_data(self) -> None:
        self.data.setup()
        corpus = self.data.corpus
        sizes = ", ".join(f"{len(examples):,} {split}" for split, examples in self.data.examples.items())
        leaked, tested = len(corpus.leaked["test"]), len(corpus.splits["test"])
        copies = (
            f"{leaked} of {tested} test dialogues, and {len(corpus.paraphrases['test'])} more in other words"
        )
        log.info("Examples: %s. Near copies of training: %s.", sizes, copies)

    def _predict(
        self, title: str, step: Callable[[Batch], Any], callback: Callback, batches: SplitLoader
    ) -> None:
        trainer = make_trainer(self.config.trainer, title, [callback], self.folder)
        trainer.predict(
            Reading(self.opened.modules, step, self.config.seed), batches, return_predictions=False
        )

    def _by_example(self, title: str, step: Callable[[Batch], Any], batches: SplitLoader) -> dict[int, Any]:
        collected = ByExample()
        self._predict(title, step, collected, batches)
        return collected.results

    def _test(self, plan: SystemPlan) -> None:
        system = self.opened.system(plan)
        if system.reranker is not None and system.reranker.tune_examples:
            self._tune_reranker(system, system.reranker)
        scored = TestScores(plan.name, self.experiment.metrics)
        trainer = make_trainer(self.config.trainer, f"Testing {plan.name}", [scored], self.folder)
        trainer.test(system, self.data.contexts("test", replies=system.reranked), verbose=False)
        ranks.on_first(lambda: self.scoring.add_system(plan.name, scored.predictions, scored.counts))

    def _tune_reranker(self, system: System, reranker: Reranker) -> None:
        data, examples = self.data, self.data.examples["valid"]
        rows = data.divided.sample("valid", reranker.tune_examples, "novel")
        if not len(rows):
            log.info("No validation example is novel, so the reranker has fixed settings.")
        found = self._by_example(
            f"Tuning {system.name}",
            partial(system.candidates, n=system.reranked),
            data.contexts("valid", rows, system.reranked),
        )
        trials = [
            Trial(list(examples.past(row)), examples.response(row), own, str(examples.task_of(row)))
            for row, own in found.items()
        ]
        path = self.folder.reranker_tuning(system.name)
        system.to(self.device)
        with computing_in(self.config.trainer.precision, self.device):
            ranks.on_first(lambda: write_json(path, reranker.tune(trials)))
        reranker.tuned = ranks.on_first(lambda: read_json(path))

    def _check_context(self) -> None:
        score = self.opened.system(SystemPlan(retrieval=False)).score
        by_task = check_context(self.data, lambda title, batches: self._by_example(title, score, batches))
        ranks.on_first(lambda: self.scoring.add_context_use(by_task))

    def _add_baselines(self) -> None:
        reads_labels = bool(self.data.tokenizer.layout.labels)  # an untrained model has no tokens for them
        self.scoring.add_baselines(self.data.divided, self.config.seed, reads_labels)

    def _report(self) -> None:
        generator = self.opened.generator
        chat = self.opened.system(SystemPlan(retrieval=True)) if self.config.knn.enabled else None

        def write() -> None:
            if (vectors := generator.token_embeddings()) is not None:
                write_json(self.folder.embeddings, projected_embeddings(vectors, self.data))
            if chat is not None:
                with computing_in(self.config.trainer.precision, self.device):
                    explained = explain_test_sample(chat.to(self.device), self.data)
                write_json(self.folder.evidence, [asdict(explanation) for explanation in explained])
            write_run_report(self.folder, self.experiment.metrics)

        ranks.on_first(write)

    def _sum_up(self) -> None:
        print_summary(self.folder, Console())
        log.info("Report: %s", self.folder.report)
        if self.config.data.name == "demo":
            log.info("That was a demo. For real data: python train.py data=xdailydialog model=mbart")
