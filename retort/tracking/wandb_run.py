"""Logging to W&B: starting a run, and uploading its replies and its model."""

import json
import logging
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from conf.schema import Config
from retort.config.values import Values
from retort.run.folder import RunFolder
from retort.run.results import Results
from retort.tracking.curves import read_curves
from retort_core.errors import UserError
from retort_core.names import shortened

log = logging.getLogger(__name__)

_REPLIES_PER_TASK = 100
# W&B's server refuses longer names. For an offline run, that error would appear only at `wandb sync`.
_LONGEST_NAME, _LONGEST_JOB_TYPE = 128, 64


@contextmanager
def wandb_logger(folder: RunFolder, config: Config, values: Values) -> Iterator[WandbLogger]:
    import wandb

    try:
        logger = _start_wandb(folder, config, values)
    except wandb.Error as error:
        raise UserError(
            f"W&B did not start: {error} Check the logger.* keys, or set logger.offline=true."
        ) from error
    try:
        yield logger
    except BaseException:
        logger.experiment.finish(exit_code=1)
        raise
    logger.experiment.finish()


def _start_wandb(folder: RunFolder, config: Config, values: Values) -> WandbLogger:
    import wandb

    offline = config.logger.offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun")
    if not offline and not wandb.login(verify=False, prompt=False):
        offline = True
        log.info("No W&B login was found.")
    if offline:
        log.info("W&B runs offline. To upload: wandb sync %s/wandb/offline-run-*", folder.logs)
    # In a sweep, `wandb agent` has already created the run. Environment variables give its id and project.
    agent_run_id = os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None
    # An offline W&B run cannot be resumed: its step count would restart, and `wandb sync` would drop the
    # repeated steps. It gets a new id instead.
    record = folder.read_record()
    was_offline = record.get("wandb_offline", any(folder.logs.glob("wandb/offline-run-*")))
    earlier_id = None if offline or was_offline else record.get("wandb_id")
    run_id = agent_run_id or earlier_id or secrets.token_hex(4)
    folder.update_record(wandb_id=run_id, wandb_offline=offline)
    group = config.logger.group or config.experiment_name or f"{config.model.name}-{config.data.name}"
    run = wandb.init(
        project=None if agent_run_id else config.logger.project,
        entity=None if agent_run_id else config.logger.entity,
        id=None if agent_run_id else run_id,
        resume=None if offline or agent_run_id else "allow",
        mode="offline" if offline else None,
        dir=folder.logs,
        name=config.name and shortened(config.name, _LONGEST_NAME),
        group=shortened(group, _LONGEST_NAME),
        job_type=config.logger.job_type and shortened(config.logger.job_type, _LONGEST_JOB_TYPE),
        tags=[*config.data.tasks, f"seed={config.seed}"],
        config=values,
        # Console output may quote dialogues, which are uploaded only if logger.log_text allows it.
        settings=wandb.Settings(console="off", silent=True),
    )
    run.define_metric("*", step_metric="trainer/global_step")
    if not offline:
        log.info("W&B: %s", run.url)
    logger = WandbLogger(experiment=run)
    # If training resumes in a new W&B run, upload the curves so far. A run with `evaluates` in its record
    # only tests another run's model, so it skips this.
    if run_id != earlier_id and "evaluates" not in record:
        for point in (point for path in folder.all_curves for point in read_curves(path)):
            logger.log_metrics(point, step=int(point.pop("step")))
    return logger


def log_model(logger: WandbLogger, folder: RunFolder, sends_text: bool) -> None:
    """Upload the files needed to generate replies, except the kNN datastore. They hold no dialogues."""
    import wandb

    artifact = wandb.Artifact(f"model-{logger.experiment.id}", type="model")
    reranker_files = folder.reranker_tuning("*")
    files = [folder.config, folder.best_checkpoint, *folder.tokenizer.iterdir()]
    for path in [*files, *reranker_files.parent.glob(reranker_files.name)]:
        artifact.add_file(str(path), path.relative_to(folder.path).as_posix())
    record = folder.read_record()
    if not sends_text:
        record["data"]["notes"] = []  # the corpus reader's notes may quote the corpus
    with artifact.new_file(folder.record.name, encoding="utf-8") as stream:
        json.dump(record, stream)
    logger.experiment.log_artifact(artifact, aliases=["best"])


def log_replies(logger: WandbLogger, results: Results) -> None:
    """Upload a table of evenly spaced test examples of each task, with all replies but the baselines'."""
    names = results.trained_systems
    by_task: dict[str, list[list[Any]]] = {}
    for replies in zip(*map(results.predictions, names), strict=True):
        first = replies[0]
        context = "\n".join(
            f"(grounding) {message['content']}" if message["role"] == "system" else message["content"]
            for message in first.messages
        )
        example = [first.task, first.id, first.leaked, first.novel, context, first.reference]
        by_task.setdefault(first.task, []).append([*example, *(reply.prediction for reply in replies)])
    rows = [row for task in by_task.values() for row in task[:: math.ceil(len(task) / _REPLIES_PER_TASK)]]
    columns = ["task", "id", "leaked", "novel", "context", "reference", *names]
    logger.log_table(f"{results.split}/replies", columns=columns, data=rows)
