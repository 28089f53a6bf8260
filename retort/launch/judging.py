"""The job of `retort judge`, which trains the model behind the coherence metric.

That model is the judge, and it is saved in the folder `run_dir`. Training uses a temporary run in a
subfolder, which is deleted once the judge is saved.
"""

import logging
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from evaluation.judge.judge import RECORD
from retort.config.composition import GROUPS, compose_config
from retort.config.overrides import Overrides, require_keys, unquoted
from retort.config.values import Values
from retort.launch.locking import claimed, make_folder, undo_claim
from retort.launch.planning import Job, refuse_resume
from retort.pipeline.runner import Runner
from retort.pipeline.stages.judge import TrainJudge
from retort.pipeline.stages.prepare import Prepare
from retort.run.folder import RunFolder
from retort.run.migrations.judge import upgrade_unfinished_judge
from retort.run.migrations.resuming import without_repeated_groups
from retort.run.opening import open_run
from retort_core.errors import UserError, require
from retort_core.files import remove, remove_partial_files

log = logging.getLogger(__name__)

# These hyperparameters were chosen on DailyDialog's validation split.
_DEFAULTS = {
    "optim.lr": "1e-4",
    "optim.max_warmup_steps": "50",
    "data.batch_size": "128",
    "trainer.max_epochs": "1",
    "trainer.checkpoint_minutes": "5",
}
_TRAINER_KEYS = (
    *("accelerator", "precision", "max_epochs", "max_steps", "max_time", "checkpoint_minutes"),
    *("gradient_clip_val", "enable_progress_bar"),
)
_ACCEPTED_KEYS = (
    *("data", "optim", "name", "seed", "run_dir", "resume", "model.pretrained", "model.revision"),
    *(f"trainer.{key}" for key in _TRAINER_KEYS),
)
# A judge is identified by `weights_hash`, which covers the weights files in its folder and one level below.
# The training checkpoint, in unfinished/checkpoints/, is two levels below, and so is not hashed.
_RUN_SUBFOLDER = "unfinished"


@dataclass(frozen=True)
class JudgeJob:
    folder: Path
    values: Values

    @classmethod
    def planned(cls, overrides: Overrides, config_dir: Path | None) -> "JudgeJob":
        """Compose the settings. Create the judge's folder, unless the job resumes in an existing one."""
        require_keys(overrides, _ACCEPTED_KEYS, "judge")
        resumes = overrides.get("resume", "").lower() == "true"
        if resumes and "run_dir" not in overrides:
            raise UserError("Resume with both resume=true and run_dir=FOLDER on the command line.")
        defaults = _DEFAULTS | ({"trainer.max_epochs": "null"} if "trainer.max_steps" in overrides else {})
        folder = Path(unquoted(overrides.get("run_dir", ""))).expanduser()
        if resumes and (folder / _RUN_SUBFOLDER).is_dir():
            return cls(folder, _resumed_config(folder, defaults, overrides, config_dir))
        values = compose_config(defaults | overrides, config_dir)
        # A judge's batches are sized in examples, so data.batch_tokens cannot replace data.batch_size.
        require(values["data"]["batch_size"], "data.batch_size", "null", "set for a judge")
        if not (resumes and (folder / RECORD).exists()):
            folder = _new_folder(values | {"name": overrides.get("name", f"judge-{values['data']['name']}")})
        return cls(folder, values)

    def run(self, language_model: str | None) -> None:
        if (self.folder / RECORD).exists():
            log.info(
                "%s already holds a finished judge. To train another, choose a new run_dir.",
                self.folder,
            )
            return
        job = Job(self.values | {"run_dir": str(self.folder / _RUN_SUBFOLDER)})
        with ExitStack() as after_unlocking, claimed(job) as folder:
            remove_partial_files(self.folder)
            try:
                runner = Runner(open_run(folder.path), [Prepare(), TrainJudge(language_model)])
                runner.check()
                runner.execute()
            except UserError:
                if not folder.last_checkpoint.exists():
                    after_unlocking.callback(self._remove_run)
                elif job.earlier_stages is not None:  # a refused resume leaves the run as it was
                    folder.update_record(stages=job.earlier_stages)
                    undo_claim(job, folder)
                raise
        self._remove_run()

    def _remove_run(self) -> None:
        remove(self.folder / _RUN_SUBFOLDER)
        with suppress(OSError):  # the judge's folder is removed only if it is empty
            self.folder.rmdir()


def _resumed_config(
    folder: Path, defaults: Overrides, overrides: Overrides, config_dir: Path | None
) -> Values:
    upgrade_unfinished_judge(RunFolder(folder / _RUN_SUBFOLDER))
    run = open_run(folder / _RUN_SUBFOLDER)
    overrides = without_repeated_groups(run, overrides)
    # An override that selects a config group, such as data=demo, discards the saved settings of that group.
    # The judge's defaults must then be reapplied.
    values = compose_config(
        defaults | overrides if overrides.keys() & GROUPS else overrides, config_dir, run.saved
    )
    refuse_resume(run, values, [Prepare(), TrainJudge(None)], f"A resume cannot change the judge in {folder}")
    return values


def _new_folder(values: Values) -> Path:
    try:
        folder = make_folder(values)
        if any(folder.iterdir()):
            advice = ", or add resume=true" if (folder / _RUN_SUBFOLDER).is_dir() else ""
            raise UserError(f"{folder} is not empty. Choose another run_dir{advice}.")
        (folder / _RUN_SUBFOLDER).mkdir()
    except OSError as error:
        raise UserError(
            f"Cannot write in {values['run_dir'] or 'runs'}: {error.strerror}. Choose another run_dir."
        ) from error
    return folder
