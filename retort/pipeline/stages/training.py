"""Training a run's method, phase by phase, for the fit stage and for `trainer.fast_dev_run`.

A method is a LightningModule that trains a dialogue model. Most methods train in a single phase. A method's
generator is the part of it that produces replies, and is what best.ckpt stores.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, Timer, WeightAveraging
from lightning.pytorch.loggers import Logger

from datamodules.batch import Batch
from evaluation.conversations.metric import ConversationMetric
from lightning_modules.backbones.compiling import EagerValidation, compile_layers
from lightning_modules.callbacks.checkpoints import Checkpoints, Monitor, saved_progress
from lightning_modules.callbacks.preferences import ValidationPairs
from lightning_modules.callbacks.scores import can_monitor, validation_key
from lightning_modules.phases import Phase
from lightning_modules.preference import PreferenceMethod
from lightning_modules.saving import generator_checkpoint, needs_method, plain_checkpoint
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import PAIR_MONITORS
from lightning_modules.training import ranks
from lightning_modules.training.checkpoint_files import read_checkpoint, write_checkpoint
from retort.config.targets import imported, make_callbacks, make_metrics
from retort.config.values import Values, merged
from retort.experiment import check_settings, make_data, make_method
from retort.messages import as_notice
from retort.pipeline.devices import advising_on_memory
from retort.pipeline.stages.generator_checks import check_after_fit, check_before_fit, probe_batch
from retort.pipeline.trainers import make_trainer
from retort.run.folder import REFERENCE_STAGE
from retort.run.run import Run
from retort.run.score_record import short_hash
from retort.tracking.curves import CurvesLogger
from retort_core.errors import UserError
from retort_core.hub import commit_of

log = logging.getLogger(__name__)

_HASHED_RESPONSES = 200  # per task, which is enough to tell two tokenizers apart


def check_training(values: Values) -> None:
    """Refuse settings of the method, the callbacks or the monitor that cannot work."""
    check_settings(values)
    make_callbacks(values, Callback)
    name = values["trainer"]["monitor"]
    if name in PAIR_MONITORS:
        if not issubclass(imported(values, "model"), PreferenceMethod):
            raise UserError(f"trainer.monitor={name} needs a preference method, such as model=dpo.")
    elif name != "perplexity":
        metric = make_metrics(values)[name]
        if metric.higher_is_better is None:
            raise UserError(
                f"trainer.monitor={name} has no direction: its higher_is_better is None. "
                "Choose another metric."
            )
        if isinstance(metric, ConversationMetric) and not metric.scores_replies():
            raise UserError(f"trainer.monitor={name} scores only conversations. Choose another metric.")
        if metric.costly:
            raise UserError(
                f"trainer.monitor={name} is a costly metric, which validation skips. Choose another metric."
            )


def _validation_scores(logged: Mapping[str, Any]) -> dict[str, float]:
    """Return the validation scores among a Trainer's logged values, without the prefix of their names."""
    prefix = validation_key("")
    scores = {key.removeprefix(prefix): float(logged[key]) for key in logged if key.startswith(prefix)}
    return {name: round(score, 4) for name, score in sorted(scores.items()) if math.isfinite(score)}


class Training:
    """Builds, checks and trains the method of a run whose corpus has been prepared.

    Each phase of the method gets a new Trainer, and starts from the best state of the previous phase.
    """

    def __init__(self, run: Run, trackers: Sequence[Logger] = ()) -> None:
        self.run, self.folder, self.trackers = run, run.folder, trackers
        self.settings = replace(run.config.trainer, precision=run.precision)
        values = merged(run.values, {"model": {"revision": ranks.on_first(self._pinned_commit)}})
        # Check every system and wrapper now, so that none fails only after hours of training.
        systems = [system for make in run.system_factories.values() for system in make().layers()]
        for system in systems:
            system.check()
        self.data = make_data(values, run.device)
        ranks.on_first(self._make_tokenizer)
        self.data.use(run.corpus, run.tokenizer)
        self.method = method = make_method(values, self.data)
        self.phases = method.configure_phases()
        # With LoRA, last.ckpt omits the frozen weights, so a resume must accept missing keys.
        weights = method.named_parameters(remove_duplicate=False) if run.config.lora.enabled else ()
        self.frozen = {name for name, weight in weights if not weight.requires_grad}
        method.strict_loading = not self.frozen
        ranks.on_first(lambda: check_before_fit(method, self.probe))
        for system in systems:
            system.check_method(method)
        if self.settings.compile:
            compile_layers(method)

    @cached_property
    def probe(self) -> Batch:
        """A small validation batch, for checking that the saved generator equals the trained one."""
        return probe_batch(self.data)

    @cached_property
    def _validation_tokens_hash(self) -> str:
        """A hash of tokenised validation responses. Runs' perplexities are comparable only if it matches."""
        split, tokenizer = self.data.encoded("valid"), self.data.tokenizer
        batches = (split.batch(rows[:_HASHED_RESPONSES]) for rows in split.examples.rows_by_task().values())
        return short_hash(
            list(map(tokenizer.piece, batch.forward.target.tokens.tolist())) for batch in batches
        )

    def _pinned_commit(self) -> str | None:
        """Record a Hub model's commit, so that a resume loads the same files after its branch has moved."""
        run, model = self.run, self.run.config.model
        if model.pretrained and not run.record.get("model_commit"):
            run.update(model_commit=commit_of(model.pretrained, model.revision))
        return run.record.get("model_commit")

    def _make_tokenizer(self) -> None:
        if not self.folder.last_checkpoint.exists():
            self.data.tokenizer_for(self.run.corpus).save(self.folder.tokenizer)

    def _note_few_validation_examples(self) -> None:
        run, items = self.run, "pairs" if self.settings.monitor in PAIR_MONITORS else "examples"
        note = (
            f"Too few validation {items} are {self.settings.monitor_subset} to choose a checkpoint by, "
            "so fit runs to its end and the last one is kept."
        )
        notes = run.record["data"]["notes"]
        if not self._monitor().selects_best and self.settings.max_steps != 0 and note not in notes:
            log.info("%s", note, extra=as_notice())
            run.update(data=run.record["data"] | {"notes": [*notes, note]})

    def fit(self) -> None:
        """Train to the end, from last.ckpt if it exists, and save the best generator to best.ckpt."""
        if not self.folder.last_checkpoint.exists():
            ranks.on_first(self._note_few_validation_examples)
        if self.settings.max_steps == 0:
            log.info("Training is skipped, because trainer.max_steps=0.")
            ranks.on_first(lambda: self._save_generator(0))
            ranks.on_first(lambda: self._record_custom_generator(trained=False))
            return
        if isinstance(self.method, PreferenceMethod):
            self.method.reference = read_checkpoint(self.folder.reference_log_probabilities)
            ranks.on_first(lambda: self.run.update(has_reference_model=True))
            self._record_cost(REFERENCE_STAGE, self.run.stages[REFERENCE_STAGE]["seconds"], epochs=0)
        saved = ranks.on_first(self._resume_point)
        first_phase, step, finished = saved or (0, None, False)
        for number, phase in list(enumerate(self.phases))[first_phase:]:
            if number > first_phase:
                self.method.load_state_dict(read_checkpoint(self._best_checkpoint(number - 1))["state_dict"])
                step, finished = None, False
            if not finished:
                self._fit_phase(number, phase, step)
        ranks.on_first(lambda: self._record_custom_generator(trained=not finished))

    def dev_run(self) -> None:
        """Run a few batches of each phase and of the test split, and save no checkpoint."""
        batches = self.settings.fast_dev_run
        for phase in self.phases:
            self.method.begin_phase(phase.name)
            trainer = make_trainer(self.settings, "Training", self._callbacks(phase), fast_dev_run=batches)
            trainer.fit(self.method, self.data)
            logged = trainer.callback_metrics
            names = [name for name in logged if name.endswith(("/loss", "perplexity"))]
            log.info(", ".join(f"{name} {float(logged[name]):.2f}" for name in names))
        trainer.test(self.method, self.data, verbose=False)
        log.info(
            "Training, validation and test each ran for trainer.fast_dev_run=%d. Nothing was saved.", batches
        )

    def _callbacks(self, phase: Phase) -> list[Callback]:
        """Return the user's callbacks, which only the last phase gets, and then Retort's."""
        callbacks = make_callbacks(self.run.values, Callback) if phase is self.phases[-1] else []
        # Add Seq2Seq's callbacks here too, in case the method's `configure_callbacks` omits them.
        callbacks += Seq2Seq.configure_callbacks(self.method)
        if self.settings.compile:
            callbacks.append(EagerValidation())
        for callback in callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath = str(self.folder.callback_checkpoints.absolute())
        return [callback for callback in callbacks if can_monitor(callback, self.data)]

    def _record_custom_generator(self, trained: bool) -> None:
        """If loading best.ckpt needs the method's code, record that and, if `trained`, check reloading."""
        own_generator = needs_method(read_checkpoint(self.folder.best_checkpoint, lazily=True))
        if own_generator:
            self.run.update(own_generator=True)
        if own_generator and trained:
            check_after_fit(self.method, self.probe)

    def _resume_point(self) -> tuple[int, int, bool] | None:
        """Return the phase and step of last.ckpt, and whether that phase has ended."""
        best, last = self.folder.best_checkpoint, self.folder.last_checkpoint
        if last.exists():
            checkpoint = read_checkpoint(last, lazily=True)
            phase, finished = saved_progress(checkpoint)
            return phase, checkpoint["global_step"], finished
        if best.exists():
            kept = best.rename(best.with_name(f"best-{int(best.stat().st_mtime)}.ckpt"))
            log.warning(
                "There is no last.ckpt, so training starts again. The earlier best.ckpt was moved to %s.",
                kept,
            )
        return None

    def _best_checkpoint(self, number: int) -> Path:
        """Return the path of the best checkpoint of the phase with this index."""
        is_last = number == len(self.phases) - 1
        return self.folder.best_checkpoint if is_last else self.folder.phase_checkpoint(number)

    def _save_generator(self, step: int) -> None:
        """Save best.ckpt, and any auxiliary models (companions), such as HDLD's backward model."""
        for name, companion in self.method.configure_companions().items():
            write_checkpoint(self.folder.companion(name), plain_checkpoint(companion))
        write_checkpoint(self.folder.best_checkpoint, generator_checkpoint(self.method, self.probe, step))

    def _fit_phase(self, number: int, phase: Phase, resumed_step: int | None) -> None:
        folder, method, settings = self.folder, self.method, self.settings
        is_last = phase is self.phases[-1]
        method.begin_phase(phase.name)
        per_epoch = len(self.data.train_dataloader())
        steps = phase.max_steps or settings.steps(per_epoch)
        self._log_phase_start(phase, steps, per_epoch)

        def save_best(step: int, logged: Mapping[str, Any]) -> None:
            if is_last:
                self._save_generator(step)
                validation = {"step": step, **_validation_scores(logged)}
                self.run.update(validation=validation, validation_tokens=self._validation_tokens_hash)
            else:
                write_checkpoint(self._best_checkpoint(number), {"state_dict": method.state_dict()})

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
        timer = Timer(settings.max_time)  # keeps counting after a resume
        callbacks = [checkpoints, timer, *self._callbacks(phase)]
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
            with advising_on_memory(self.run, "Training", self.data.batch_spec.costs):
                raise
        if not checkpoints.progress["finished"]:
            raise UserError(
                f"trainer.max_time={settings.max_time} is used up, because it includes the "
                f"{math.ceil(timer.time_elapsed()):,} s of training before this resume. Raise it above that."
            )
        self._record_cost(phase.name, timer.time_elapsed(), trainer.global_step / per_epoch)
        # These callbacks change the weights once more after the last validation.
        if any(isinstance(callback, WeightAveraging | StochasticWeightAveraging) for callback in callbacks):
            validator = make_trainer(settings, "Validating the average", Seq2Seq.configure_callbacks(method))
            (logged,) = validator.validate(method, self.data, verbose=False)
            checkpoints.keep_if_best(trainer.global_step, logged)
        checkpoints.stop_if_signalled()

    def _record_cost(self, part: str, seconds: float, epochs: float) -> None:
        """Add the cost of one part of training, such as a phase, to run.json."""
        cost = {"seconds": round(seconds, 1), "epochs": epochs, "devices": ranks.count()}
        parts = self.run.record.get("training", {}) | {part: cost}
        ranks.on_first(lambda: self.run.update(training=parts))

    def _monitor(self) -> Monitor:
        """Return the metric that selects the best checkpoint of the last phase."""
        name = self.settings.monitor
        if name in PAIR_MONITORS:
            pairs, patience = ValidationPairs.of(self.data), self.settings.patience
            if len(pairs.rows):
                key = validation_key(name, pairs.subset)
                return Monitor(name, key, PAIR_MONITORS[name], patience, pairs.can_choose)
            # Preference training may rightly raise the perplexity, so that must not select the checkpoint.
            return Monitor("perplexity", validation_key("perplexity"), False, patience, selects_best=False)
        higher_is_better = name != "perplexity" and bool(self.method.spec.metrics[name].higher_is_better)
        key = validation_key(name, self.data.validation_subset)
        return Monitor(name, key, higher_is_better, self.settings.patience, self.data.validation_chooses)

    def _loss_monitor(self, phase: Phase) -> Monitor:
        """Return the validation loss that selects the best checkpoint of an earlier phase."""
        key = validation_key(f"{phase.name}/loss")
        return Monitor(f"{phase.name} loss", key, False, self.settings.patience, self.data.validation_chooses)

    def _log_phase_start(self, phase: Phase, steps: int, per_epoch: int) -> None:
        parameters = sum(weight.numel() for weight in self.method.parameters() if weight.requires_grad)
        opening = "Training" if len(self.phases) == 1 else f"Phase {phase.name}: training"
        log.info(f"{opening} {parameters:,} parameters for {steps:,} steps ({per_epoch:,} per epoch).")
