"""`retort judge`."""

import logging
import shlex
from typing import Annotated

import typer

from retort.commands.train import ConfigDir, Settings
from retort.environment import importing_libraries
from retort_core.errors import INTERRUPTED

log = logging.getLogger(__name__)


def judge(
    settings: Settings = None,
    language_model: Annotated[
        str | None,
        typer.Option(
            help="A causal language model that the judge uses beside its encoder, or none. "
            "Default: SmolLM2 if the encoder is the default one for English, and otherwise none."
        ),
    ] = None,
    config_dir: ConfigDir = None,
) -> None:
    """Train the judge model for metrics=coherence on a corpus's training set.

    Example: retort judge data=dailydialog run_dir=judges/dailydialog
    """
    with importing_libraries():
        from lightning_modules.callbacks.checkpoints import Interrupted
        from retort.config.overrides import parse_overrides
        from retort.launch.judging import JudgeJob
        from retort.messages import quiet_libraries

    quiet_libraries()
    job = JudgeJob.planned(parse_overrides(settings or []), config_dir)
    folder = shlex.quote(str(job.folder))
    try:
        job.run(language_model)
    except Interrupted:
        log.info("Stopped. To continue: retort judge resume=true run_dir=%s", folder)
        raise typer.Exit(INTERRUPTED) from None
    log.info("To use it: retort measure RUN metrics=coherence metrics.coherence.judge=%s", folder)
