"""What the fit stage does: each phase of a method under a Trainer of its own."""

import json
import logging
import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.loggers import Logger

from datamodules.batch import Batch
from lightning_modules.backbones.compiling import EagerValidation, compile_layers
from lightning_modules.callbacks.averaging import leave_an_average
from lightning_modules.callbacks.checkpoints import Checkpoints, Monitor, saved_progress
from lightning_modules.callbacks.scores import can_monitor, validation_key
from lightning_modules.phases import Phase
from lightning_modules.saving import generator_checkpoint, needs_method, plain_checkpoint
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.training import ranks
from lightning_modules.training.checkpoint_files import read_checkpoint, write_checkpoint
from retort.config.targets import input_files, make_callbacks
from retort.config.values import merged
from retort.experiment import Experiment
from retort.pipeline.runner import refuse_changed_files
from retort.pipeline.stages.generator_checks import check_after_fit, check_before_fit, probe_batch
from retort.pipeline.trainers import make_trainer
from retort.run.devices import advising_on_memory
from retort.run.run import Run
from retort.run.stage import Stage
from retort.run.system import planned_systems
from retort.tracking.curves import CurvesLogger
from retort_core.errors import UserError
from retort_core.files import content_hash, text_hash
from retort_core.hub import commit_of

log = logging.getLogger(__name__)


def check_training(experiment: Experiment) -> None:
    experiment.check_training()
    make_callbacks(experiment.values, Callback)
    name = experiment.config.trainer.monitor
    if name != "perplexity" and experiment.metrics[name].higher_is_better is None:
        raise UserError(f"trainer.monitor={name} has no direction: its higher_is_better is None.")
    if name != "perplexity" and experiment.metrics[name].costly:
        raise UserError(f"trainer.monitor={name} is a costly metric, which validation leaves out.")


def fit_callbacks(experiment: Experiment, method: Seq2Seq, is_last_phase: bool) -> list[Callback]:
    # Seq2Seq's own are named here too, for a method whose `configure_callbacks` leaves them out.
    users = make_callbacks(experiment.values, Callback) if is_last_phase else []
    return [
        *users,
        *Seq2Seq.configure_callbacks(method),
        *[EagerValidation()] * experiment.config.trainer.compile,
    ]


class Training:
    def __init__(self, run: Run, stage: Stage, trackers: list[Logger]) -> None:
        self.run, self.stage, self.folder, self.trackers = run, stage, run.folder, trackers
        pinned = merged(run.values, {"model": {"revision": ranks.on_first(self._pinned_commit)}})
        self.experiment = experiment = Experiment(pinned, run.device)
        self.settings = replace(run.config.trainer, precision=run.precision)
        self.layers = [layer for system in planned_systems(run).values() for layer in system.layers()]
        for layer in self.layers:
            layer.check()
        self.data = experiment.data()
        ranks.on_first(self._make_tokenizer)
        self.data.use(run.corpus, run.tokenizer)
        self.method = experiment.method(self.data)
        self.phases = self.method.configure_phases()
        weights = (
            self.method.named_parameters(remove_duplicate=False) if experiment.config.lora.enabled else ()
        )
        self.frozen = {name for name, weight in weights if not weight.requires_grad}
        self.method.strict_loading = not self.frozen

    @cached_property
    def probe(self) -> Batch:
        return probe_batch(self.data)

    def _pinned_commit(self) -> str | None:
        """Record a Hub model's commit, so that a resume loads the same files after its branch has moved."""
        run, model = self.run, self.run.config.model
        if model.pretrained and not run.record.get("model_commit"):
            run.update(model_commit=commit_of(model.pretrained, model.revision))
        return run.record.get("model_commit")

    def _make_tokenizer(self) -> None:
        if not self.folder.last_checkpoint.exists():
            self.data.tokenizer_for(self.run.corpus).save(self.folder.tokenizer)

    def _begin(self) -> None:
        """A resume gets LoRA's frozen weights from the base model, which must be the same."""
        run = self.run
        if self.folder.last_checkpoint.exists():
            refuse_changed_files(run, run.record.get("fit_began_with"), self.stage)
            return
        # The method's own files may be mended before a resume, so they only tell methods apart.
        own = {label: content_hash(path) for label, path in input_files(run.values, "model").items()}
        if run.config.exemplars.train:  # an eval may test with others
            files = map(content_hash, input_files(run.values, "exemplars").values())
            own["exemplars.train"] = text_hash(json.dumps([run.values["exemplars"], *files], sort_keys=True))
        run.update(fit_began_with=self.stage.file_hashes(run), method_files=own)
        note = (
            f"Too few validation examples are {self.settings.monitor_subset} to choose a checkpoint by, "
            "so fit runs to its end and the last one is kept."
        )
        notes = run.record["data"]["notes"]
        if not self.data.validation_chooses and self.settings.max_steps != 0 and note not in notes:
            log.info("%s", note)
            run.update(data=run.record["data"] | {"notes": [*notes, note]})

    def fit(self) -> None:
        method = self.method
        ranks.on_first(lambda: check_before_fit(method, self.probe))
        for layer in self.layers:
            layer.check_method(method)
        ranks.on_first(self._begin)
        if self.settings.max_steps == 0:
            log.info("With trainer.max_steps=0, the model is tested as it is.")
            ranks.on_first(lambda: self._save_generator(0))
            ranks.on_first(lambda: self._finish(trained=False))
            return
        if self.settings.compile:
            compile_layers(method)
        saved = ranks.on_first(self._saved_place)
        first_phase, step, finished = saved or (0, None, False)
        for number, phase in list(enumerate(self.phases))[first_phase:]:
            if number > first_phase:
                method.load_state_dict(read_checkpoint(self._best(number - 1))["state_dict"])
                step, finished = None, False
            if not finished:
                self._fit_phase(number, phase, step)
        ranks.on_first(lambda: self._finish(trained=not finished))

    def _finish(self, trained: bool) -> None:
        own_generator = needs_method(read_checkpoint(self.folder.best_checkpoint, lazily=True))
        if own_generator:
            self.run.update(own_generator=True)
        if own_generator and trained:
            check_after_fit(self.method, self.probe)

    def _saved_place(self) -> tuple[int, int, bool] | None:
        """The phase and step of last.ckpt, and whether that phase has ended."""
        best, last = self.folder.best_checkpoint, self.folder.last_checkpoint
        if last.exists():
            checkpoint = read_checkpoint(last, lazily=True)
            phase, finished = saved_progress(checkpoint)
            return phase, checkpoint["global_step"], finished
        if best.exists():
            kept = best.rename(best.with_name(f"best-{int(best.stat().st_mtime)}.ckpt"))
            log.warning(
                "There is no last.ckpt, so training starts again. The earlier best is kept as %s.", kept
            )
        return None

    def _best(self, number: int) -> Path:
        is_last = number == len(self.phases) - 1
        return self.folder.best_checkpoint if is_last else self.folder.phase_checkpoint(number)

    def _save_generator(self, step: int) -> None:
        for name, companion in self.method.configure_companions().items():
            write_checkpoint(self.folder.companion(name), plain_checkpoint(companion))
        write_checkpoint(self.folder.best_checkpoint, generator_checkpoint(self.method, self.probe, step))

    def _fit_phase(self, number: int, phase: Phase, resumed_step: int | None) -> None:
        folder, method, settings = self.folder, self.method, self.settings
        is_last = phase is self.phases[-1]
        method.begin_phase(phase.name)
        per_epoch = len(self.data.train_dataloader())
        steps = phase.max_steps or settings.steps(per_epoch)
        self._announce(phase, steps, per_epoch)

        def save_best(step: int) -> None:
            if is_last:
                self._save_generator(step)
            else:
                write_checkpoint(self._best(number), {"state_dict": method.state_dict()})

        monitor = self._monitor() if is_last else self._loss_monitor(phase)
        checkpoints = Checkpoints(
            folder.last_checkpoint,
            settings.checkpoint_minutes,
            per_epoch,
            self.frozen,
            save_best=save_best,
            monitor=monitor,
            phase=number,
        )
        others = fit_callbacks(self.experiment, method, is_last)
        timer = Timer(settings.max_time)  # which goes on counting after a resume
        callbacks = [checkpoints, timer, *(other for other in others if can_monitor(other, self.data))]
        for callback in callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath = str(folder.callback_checkpoints.absolute())
        curves = CurvesLogger(folder.curves if is_last else folder.phase_curves(number), resumed_step)
        trainer: Trainer = make_trainer(
            settings,
            "Training" if len(self.phases) == 1 else f"Training {phase.name}",
            callbacks,
            folder,
            logger=[curves, *self.trackers],
            max_steps=steps,
            max_epochs=math.ceil(steps / per_epoch),
            val_check_interval=settings.val_check_interval or per_epoch,
            check_val_every_n_epoch=None,
            num_sanity_val_steps=0,
            log_every_n_steps=settings.log_every_n_steps,
        )
        try:
            trainer.fit(method, self.data, ckpt_path=None if resumed_step is None else folder.last_checkpoint)
        except torch.OutOfMemoryError:
            checkpoints.rescue(trainer)
            with advising_on_memory(self.run, "Training", self.data.current_needs.costs):
                raise
        if not checkpoints.progress["finished"]:
            raise UserError(
                f"trainer.max_time={settings.max_time} counts the time before this resume too. Raise it."
            )
        spent = {"seconds": round(timer.time_elapsed(), 1), "epochs": trainer.global_step / per_epoch}
        phases = self.run.record.get("training", {}) | {phase.name: spent | {"devices": ranks.count()}}
        ranks.on_first(lambda: self.run.update(training=phases))
        if leave_an_average(callbacks):
            validator = make_trainer(settings, "Validating the average", Seq2Seq.configure_callbacks(method))
            (figures,) = validator.validate(method, self.data, verbose=False)
            checkpoints.keep_if_best(trainer.global_step, figures)

    def _monitor(self) -> Monitor:
        name = self.settings.monitor
        higher_is_better = name != "perplexity" and bool(self.experiment.metrics[name].higher_is_better)
        key = validation_key(name, self.data.validation_subset)
        return Monitor(name, key, higher_is_better, self.settings.patience, self.data.validation_chooses)

    def _loss_monitor(self, phase: Phase) -> Monitor:
        key = validation_key(f"{phase.name}/loss")
        return Monitor(f"{phase.name} loss", key, False, self.settings.patience, self.data.validation_chooses)

    def _announce(self, phase: Phase, steps: int, per_epoch: int) -> None:
        parameters = sum(weight.numel() for weight in self.method.parameters() if weight.requires_grad)
        opening = "Training" if len(self.phases) == 1 else f"Phase {phase.name}: training"
        log.info(f"{opening} {parameters:,} parameters for {steps:,} steps, {per_epoch:,} to an epoch.")
