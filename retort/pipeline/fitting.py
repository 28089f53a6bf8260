"""The fit stage: a method, its callbacks and a Trainer, put together from the config."""

import logging

import torch
from lightning.pytorch.loggers import Logger

from conf.schema import Config
from datamodules.datamodule import DialogueData
from lightning_modules import ranks
from lightning_modules.backbones.starting_point import starting_backbone
from lightning_modules.callbacks.checkpoints import Checkpoints
from lightning_modules.callbacks.curves import TrainingCurves
from lightning_modules.callbacks.scores import ValidationScores
from lightning_modules.seq2seq import Seq2Seq
from retort.config.typed import Target
from retort.pipeline.trainers import make_trainer
from retort.run.folder import RunFolder
from retort_core.errors import UserError

log = logging.getLogger(__name__)


def fit(folder: RunFolder, config: Config, target: Target, data: DialogueData, loggers: list[Logger]) -> None:
    settings = config.trainer
    torch.manual_seed(config.seed)
    method = target(starting_backbone(config.model, data.tokenizer), config.optim)
    if not isinstance(method, Seq2Seq):
        raise UserError(f"model._target_={config.model._target_} is not a subclass of Seq2Seq.")
    method.gradient_clip_val, method.seed = settings.gradient_clip_val, config.seed
    data.views = method.views
    data.validation_subset = data.usable_subset(settings.monitor_subset, "trainer.monitor_subset")

    per_epoch = len(data.sampler)
    steps = min(filter(None, (settings.max_steps, (settings.max_epochs or 0) * per_epoch)))
    parameters = sum(parameter.numel() for parameter in method.parameters())
    log.info(
        "Training %s parameters for %s steps, %s to an epoch.",
        *(f"{n:,}" for n in (parameters, steps, per_epoch)),
    )
    if config.optim.warmup_steps >= steps:
        log.info("Fit ends within optim.warmup_steps=%d, below the full rate.", config.optim.warmup_steps)

    scores = ValidationScores(data, config.decode, settings.val_replies)
    checkpoints = Checkpoints(
        folder.best_checkpoint,
        folder.last_checkpoint,
        scores,
        settings.monitor,
        settings.patience,
        settings.checkpoint_minutes,
    )
    trainer = make_trainer(
        settings,
        "Training",
        [TrainingCurves(settings.log_every_n_steps), scores, checkpoints],
        logger=loggers,
        max_steps=steps,
        max_epochs=-1,
        max_time=settings.max_time,
        val_check_interval=settings.val_check_interval or per_epoch,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        log_every_n_steps=settings.log_every_n_steps,
    )
    data.pass_costs = method.backbone.pass_costs(trainer.strategy.root_device)
    resumes = ranks.on_first(lambda: _can_resume(folder))
    trainer.fit(method, data, ckpt_path=folder.last_checkpoint if resumes else None)
    if not checkpoints.progress["finished"]:
        raise UserError(
            f"trainer.max_time={settings.max_time} counts the time before this resume too. Raise it."
        )


def _can_resume(folder: RunFolder) -> bool:
    best = folder.best_checkpoint
    if best.exists() and not folder.last_checkpoint.exists():
        kept = best.rename(best.with_name(f"best-{int(best.stat().st_mtime)}.ckpt"))
        log.warning("There is no last.ckpt, so training starts again. The earlier best is kept as %s.", kept)
    return folder.last_checkpoint.exists()
