"""`retort judge`."""

import logging
import shlex
from contextlib import suppress
from tempfile import TemporaryFile

from retort.commands.train import ConfigDir, Settings
from retort.environment import importing_libraries
from retort_core.errors import UserError, require

log = logging.getLogger(__name__)

# Chosen on DailyDialog's validation split.
_DEFAULTS = {
    "optim.lr": "1e-4",
    "optim.max_warmup_steps": "50",
    "data.batch_size": "128",
    "trainer.max_epochs": "1",
}
_TRAINER_KEYS = (
    "accelerator",
    "precision",
    "max_epochs",
    "max_steps",
    "max_time",
    "gradient_clip_val",
    "enable_progress_bar",
)
_KEYS = (
    "data",
    "optim",
    "name",
    "seed",
    "run_dir",
    "model.pretrained",
    *(f"trainer.{key}" for key in _TRAINER_KEYS),
)


def judge(settings: Settings = None, config_dir: ConfigDir = None) -> None:
    """Train the judge that metrics=coherence needs, on the training split of the configured data.

    For example: judge data=dailydialog run_dir=judges/dailydialog
    """
    from retort.config.composition import compose_config
    from retort.config.overrides import parse_overrides, require_keys
    from retort.jobs.claims import make_folder

    overrides = parse_overrides(settings or [])
    require_keys(overrides, _KEYS, "judge")
    defaults = _DEFAULTS | ({"trainer.max_epochs": "null"} if "trainer.max_steps" in overrides else {})
    values = compose_config(defaults | overrides, config_dir)
    require(values["data"]["batch_size"], "data.batch_size", "null", "set for a judge")
    try:
        folder = make_folder(values | {"name": overrides.get("name", f"judge-{values['data']['name']}")})
        if any(folder.iterdir()):
            raise UserError(f"{folder} is not empty. Choose another run_dir.")
        TemporaryFile(dir=folder).close()  # now, and not after the training
    except OSError as error:
        raise UserError(
            f"Cannot write in {values['run_dir'] or 'runs'}: {error.strerror}. Choose another run_dir."
        ) from error

    with importing_libraries():
        from retort.jobs.judging import train_judge
        from retort.messages import quiet_libraries

    quiet_libraries()
    try:
        train_judge(values, folder)
    finally:
        with suppress(OSError):  # it goes only if it is empty
            folder.rmdir()
    log.info(
        "To use it: retort measure RUN metrics=coherence metrics.coherence.judge=%s", shlex.quote(str(folder))
    )
