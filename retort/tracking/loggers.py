"""Where a run's curves and scores go: its own folder, and W&B if asked."""

import csv
import io
import json
import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, WandbLogger

from conf.schema import Config
from evaluation.predictions import read_predictions
from lightning_modules import ranks
from retort.config.typed import Values, flatten
from retort.run.folder import RunFolder
from retort.tracking.wandb_login import has_wandb_login
from retort_core.errors import UserError
from retort_core.files import read_json, write_text

log = logging.getLogger(__name__)

_REPLIES_PER_TASK = 100


class CurvesLogger(Logger):
    """Appends to `curves.jsonl` as the run goes, and ends fit with the same figures as `curves.csv`."""

    name, version = "curves", 0

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.records: list[dict[str, float]] | None = None

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The run's config.yaml holds them."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if ranks.rank() > 0:
            return
        if self.records is None:
            # A resumed run takes again the steps since its checkpoint.
            self.records = [record for record in self._written() if record["step"] < (step or 0)]
            write_text(self.path, "".join(json.dumps(record) + "\n" for record in self.records))
        self.records.append({"step": step or 0, **{name: float(value) for name, value in metrics.items()}})
        with suppress(OSError), self.path.open("a") as stream:  # `finalize` reports a full disk
            stream.write(json.dumps(self.records[-1]) + "\n")

    def _written(self) -> list[dict[str, float]]:
        # What follows the last line end was cut short by a crash.
        return (
            [json.loads(line) for line in self.path.read_text().split("\n")[:-1]]
            if self.path.exists()
            else []
        )

    def finalize(self, status: str) -> None:
        if self.records and status == "success":
            rows: dict[float, dict[str, float]] = {}
            for record in self.records:
                rows.setdefault(record["step"], {}).update(record)
            table = io.StringIO()
            writer = csv.DictWriter(table, list({name: None for row in rows.values() for name in row}))
            writer.writeheader()
            writer.writerows(rows.values())
            write_text(self.path.with_suffix(".csv"), table.getvalue())


@contextmanager
def run_loggers(folder: RunFolder, config: Config, values: Values) -> Iterator[list[Logger]]:
    """The loggers for fit. If the block ends well, W&B also gets the run's scores and replies."""
    curves = CurvesLogger(folder.curves)
    if config.logger.name != "wandb" or ranks.rank() > 0:
        yield [curves]
        return
    import wandb

    try:
        logger = _start_wandb(folder, config, values)
    except wandb.Error as error:
        raise UserError(
            f"W&B did not start: {error} Check the logger.* keys, or set logger.offline=true."
        ) from error
    try:
        yield [curves, logger]
        _log_results(logger, folder, config)
    except BaseException:
        logger.experiment.finish(exit_code=1)
        raise
    logger.experiment.finish()


def _start_wandb(folder: RunFolder, config: Config, values: Values) -> WandbLogger:
    import wandb

    offline = config.logger.offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun")
    if not offline and not has_wandb_login():
        offline = True
        log.info("No W&B login was found.")
    if offline:
        log.info("W&B runs offline. To upload: wandb sync %s/wandb/offline-run-*", folder.logs)
    # `wandb agent` has made the run already, and names it and its project in the environment.
    from_agent = os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None
    run_id = from_agent or folder.read_record().get("wandb_id") or secrets.token_hex(4)
    folder.update_record(wandb_id=run_id)
    run = wandb.init(
        project=None if from_agent else config.logger.project,
        entity=None if from_agent else config.logger.entity,
        id=None if from_agent else run_id,
        resume=None if offline or from_agent else "allow",
        mode="offline" if offline else None,
        dir=folder.logs,
        name=config.name,
        group=config.experiment_name or f"{config.model.name}-{config.data.name}",
        tags=[*config.data.tasks, f"seed={config.seed}"],
        config=values,
        # The console may quote dialogues, which logger.log_text=false promises to keep out.
        settings=wandb.Settings(console="off", silent=True),
    )
    run.define_metric("*", step_metric="trainer/global_step")
    if not offline:
        log.info("W&B: %s", run.url)
    return WandbLogger(experiment=run)


def _log_results(logger: WandbLogger, folder: RunFolder, config: Config) -> None:
    metrics = read_json(folder.metrics)
    systems = metrics["systems"]
    scores = flatten(systems, "test.") | flatten(metrics["context"], "context.")
    logger.experiment.summary.update({key.replace(".", "/"): value for key, value in scores.items()})
    if not config.logger.log_text:
        return
    names = [name for name in ("model", "knn") if name in systems]
    by_task: dict[str, list[list[Any]]] = {}
    for replies in zip(*(read_predictions(folder.predictions(name)) for name in names), strict=True):
        first = replies[0]
        example = [first.task, first.id, first.leaked, "\n".join(first.context), first.reference]
        by_task.setdefault(first.task, []).append([*example, *(reply.prediction for reply in replies)])
    rows = [row for own in by_task.values() for row in own[:: -(-len(own) // _REPLIES_PER_TASK)]]
    logger.log_table(
        "test/replies", columns=["task", "id", "leaked", "context", "reference", *names], data=rows
    )
