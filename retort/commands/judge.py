"""`retort judge`."""

import logging
import shlex
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated

import typer

from retort.commands.train import ConfigDir, Settings
from retort.config.values import Values, is_under
from retort.environment import importing_libraries
from retort_core.errors import INTERRUPTED, UserError, require

log = logging.getLogger(__name__)

# Chosen on DailyDialog's validation split.
_DEFAULTS = {
    "optim.lr": "1e-4",
    "optim.max_warmup_steps": "50",
    "data.batch_size": "128",
    "trainer.max_epochs": "1",
    "trainer.checkpoint_minutes": "5",
}
_TRAINER_KEYS = (
    "accelerator",
    "precision",
    "max_epochs",
    "max_steps",
    "max_time",
    "checkpoint_minutes",
    "gradient_clip_val",
    "enable_progress_bar",
)
_KEYS = (
    "data",
    "optim",
    "name",
    "seed",
    "run_dir",
    "resume",
    "model.pretrained",
    *(f"trainer.{key}" for key in _TRAINER_KEYS),
)


def judge(
    settings: Settings = None,
    language_model: Annotated[
        str | None,
        typer.Option(help="The judge's causal model, or none. Default: SmolLM2 with the English encoder."),
    ] = None,
    config_dir: ConfigDir = None,
) -> None:
    """Train the judge that metrics=coherence needs, on the training split of the configured data.

    For example: judge data=dailydialog run_dir=judges/dailydialog
    """
    from retort.config.overrides import parse_overrides, require_keys
    from retort.launch.judge_folder import JudgeFolder
    from retort.launch.locking import make_folder

    overrides = parse_overrides(settings or [])
    require_keys(overrides, _KEYS, "judge")
    values, resumes = _config(overrides, config_dir)
    try:
        path = make_folder(values | {"name": overrides.get("name", f"judge-{values['data']['name']}")})
        if not resumes and any(path.iterdir()):
            advice = ", or add resume=true" * JudgeFolder(path).has_begun
            raise UserError(f"{path} is not empty. Choose another run_dir{advice}.")
        TemporaryFile(dir=path).close()  # now, and not after the training
    except OSError as error:
        raise UserError(
            f"Cannot write in {values['run_dir'] or 'runs'}: {error.strerror}. Choose another run_dir."
        ) from error

    with importing_libraries():
        from lightning_modules.callbacks.checkpoints import Interrupted
        from retort.launch.judging import train_judge
        from retort.messages import quiet_libraries

    quiet_libraries()
    try:
        if JudgeFolder(path).is_whole:
            log.info("%s holds a finished judge, which stays as it is. Train another in a new run_dir.", path)
        else:
            train_judge(values, JudgeFolder(path), language_model)
    except Interrupted:
        log.info("Stopped. To continue: retort judge resume=true run_dir=%s", shlex.quote(str(path)))
        raise typer.Exit(INTERRUPTED) from None
    finally:
        with suppress(OSError):  # it goes only if it is empty
            path.rmdir()
    log.info(
        "To use it: retort measure RUN metrics=coherence metrics.coherence.judge=%s", shlex.quote(str(path))
    )


def _config(overrides: dict[str, str], config_dir: Path | None) -> tuple[Values, bool]:
    """The settings, and whether they are those of a judge that has begun or ended."""
    from retort.config.composition import GROUPS, compose_config
    from retort.config.overrides import unquoted
    from retort.launch.judge_folder import JudgeFolder
    from retort.launch.planning import RESUMABLE
    from retort.run.reopening import refuse_changes

    defaults = _DEFAULTS | ({"trainer.max_epochs": "null"} if "trainer.max_steps" in overrides else {})
    folder = JudgeFolder(Path(unquoted(overrides.get("run_dir", ""))).expanduser())
    resumes = overrides.get("resume", "").lower() == "true"
    if resumes and "run_dir" not in overrides:
        raise UserError("Resume with both resume=true and run_dir=FOLDER on the command line.")
    if resumes and folder.has_begun:
        # Choosing a group again resets its keys, and so needs the judge's defaults again.
        typed, saved = defaults | overrides if overrides.keys() & GROUPS else overrides, folder.saved()
        values = compose_config(typed, config_dir, saved)
        reason = f"A resume cannot change the judge in {folder.path}"
        refuse_changes(saved, values, lambda key: is_under(key, RESUMABLE), reason)
    else:
        values = compose_config(defaults | overrides, config_dir)
    require(values["data"]["batch_size"], "data.batch_size", "null", "set for a judge")
    return values, resumes and (folder.has_begun or folder.is_whole)
