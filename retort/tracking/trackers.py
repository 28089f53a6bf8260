"""The logger that `logger=` chooses, besides the curves that every run keeps."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from lightning.pytorch.loggers import Logger, TensorBoardLogger

from lightning_modules.training import ranks
from retort.config.values import Values, flatten
from retort.run.folder import RunFolder
from retort.run.run import Run
from retort.tracking.privacy import PUBLIC_TEXT, has_public_text
from retort.tracking.wandb_run import log_model, log_replies, wandb_logger
from retort_core.errors import UserError
from retort_core.files import read_json

log = logging.getLogger(__name__)


@contextmanager
def run_trackers(run: Run) -> Iterator[list[Logger]]:
    """The loggers for fit. If the block ends well, they also get the run's results."""
    folder, config = run.folder, run.config
    if ranks.rank() == 0:
        run.update(**{PUBLIC_TEXT: has_public_text(run)})
    if config.logger.name == "csv" or ranks.rank() > 0:
        yield []
    elif config.logger.name == "tensorboard":
        board = _tensorboard(folder)
        yield [board]
        board.log_metrics(
            {key: value for key, value in _scores(folder).items() if isinstance(value, int | float)}
        )
        board.finalize("success")
    else:
        sends_text = _sends_text(run)
        with wandb_logger(folder, config, run.values) as logger:
            yield [logger]
            logger.experiment.summary.update(_scores(folder))
            if sends_text:
                log_replies(logger, folder)
            if config.logger.log_model:
                log_model(logger, folder, sends_text)


def _sends_text(run: Run) -> bool:
    if run.config.logger.log_text is not None:
        return run.config.logger.log_text
    if not (is_public := run.record[PUBLIC_TEXT]):
        log.info("W&B gets no dialogues or replies, which may be private. logger.log_text=true sends them.")
    return is_public


def _tensorboard(folder: RunFolder) -> TensorBoardLogger:
    if find_spec("tensorboard") is None:
        raise UserError("logger=tensorboard needs one more library: pip install tensorboard")
    return TensorBoardLogger(folder.logs, name="tensorboard", version="", default_hp_metric=False)


def _scores(folder: RunFolder) -> Values:
    metrics = read_json(folder.metrics)
    scores = flatten(metrics["systems"], "test.") | flatten(metrics["context"], "context.")
    return {key.replace(".", "/"): value for key, value in scores.items()}
