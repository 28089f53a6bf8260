"""Logging to TensorBoard or W&B, as the `logger` setting chooses.

Whatever that setting is, a run also writes its training curves to its own folder.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from lightning.pytorch.loggers import Logger, TensorBoardLogger

from lightning_modules.training import ranks
from retort.config.values import Values, flatten
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.run.results import Results
from retort.run.run import Run
from retort.tracking.privacy import PUBLIC_TEXT, has_public_text
from retort.tracking.wandb_run import log_model, log_replies, wandb_logger
from retort_core.errors import UserError

log = logging.getLogger(__name__)


@contextmanager
def run_trackers(run: Run) -> Iterator[list[Logger]]:
    """Yield the loggers for training. If the `with` block succeeds, log the run's results to them."""
    folder, config = run.folder, run.config
    if ranks.rank() == 0:
        run.update(**{PUBLIC_TEXT: has_public_text(run)})
    if config.logger.name == "csv" or ranks.rank() > 0:
        yield []
    elif config.logger.name == "tensorboard":
        board = _tensorboard(folder)
        yield [board]
        scores = _scores(Results(open_run(folder.path)))
        board.log_metrics({key: value for key, value in scores.items() if isinstance(value, int | float)})
        board.finalize("success")
    else:
        sends_text = _sends_text(run)
        with wandb_logger(folder, config, run.values) as logger:
            yield [logger]
            results = Results(open_run(folder.path))
            logger.experiment.summary.update(_scores(results))
            if sends_text:
                log_replies(logger, results)
            if config.logger.log_model and run.has_model:
                log_model(logger, folder, sends_text)


def _sends_text(run: Run) -> bool:
    if run.config.logger.log_text is not None:
        return run.config.logger.log_text
    if not (is_public := run.record[PUBLIC_TEXT]):
        log.info(
            "Dialogues and replies may be private, so they are not sent to W&B. "
            "To send them, set logger.log_text=true."
        )
    return is_public


def _tensorboard(folder: RunFolder) -> TensorBoardLogger:
    if find_spec("tensorboard") is None:
        raise UserError("logger=tensorboard needs one more library: pip install tensorboard")
    return TensorBoardLogger(folder.logs, name="tensorboard", version="", default_hp_metric=False)


def _scores(results: Results) -> Values:
    """Return all scores, under keys such as `test/model/...`.

    The keys under `context/` compare the model's perplexity given true and shuffled contexts.
    Every key of a validation score starts with `valid/`, so that no chart mixes the two splits.
    """
    scores: Values = {}
    context_prefix = "valid.context" if results.split == "valid" else "context"
    for system, record in results.records.items():
        for task, task_record in record.tasks.items():
            scores |= flatten(task_record.scores, f"{results.split}.{system}.{task}.")
    for task, task_record in results.records["model"].tasks.items():
        scores |= flatten(task_record.diagnostics.get("context", {}), f"{context_prefix}.{task}.")
    return {key.replace(".", "/"): value for key, value in scores.items()}
