"""The stage that trains the model."""

import json
from collections.abc import Sequence
from typing import Any

from lightning_modules.settings import LIKELIHOOD_MONITORS
from lightning_modules.training import ranks
from retort.config.sources import source_files
from retort.config.targets import imported, input_files, target_name
from retort.config.values import Values, is_under
from retort.pipeline.stages.prepare import training_data_keys
from retort.run.inputs import pretrained_hashes
from retort.run.publishing import Scores
from retort.run.run import Run
from retort.run.stage import Stage
from retort_core.errors import DivergenceError, UserError
from retort_core.files import content_hash, file_hash, text_hash
from retort_core.plugins import is_built_in


class Fit(Stage):
    name = "fit"
    splits = ("train", "valid")
    needs = ("prepare",)
    writes = ("checkpoints/best.ckpt", "checkpoints/companions/*.ckpt", "tokenizer/*", "logs/curves*.jsonl")
    revision = 2
    distributed = is_never_redone = True

    def __init__(self, values: Values, trackers: Sequence[Any] = ()) -> None:
        self.trackers = trackers  # Lightning loggers, such as W&B's

    def reads(self, values: Values) -> list[str]:
        """Return the settings that determine the model. Runs with equal values can share a checkpoint."""
        reads = ["seed", *training_data_keys(values), "model", "lora", "optim", "trainer", "callbacks"]
        # Exemplars are training examples that are retrieved and added to the model's input. If training uses
        # them, `file_hashes` covers the other `exemplars` settings.
        reads.append("exemplars.train")
        # Decoding and metrics can affect the weights if they select the checkpoint, or through user code.
        runs_user_code = not is_built_in(target_name(values, "model")) or values["callbacks"]
        if runs_user_code or values["trainer"]["monitor"] not in LIKELIHOOD_MONITORS:
            return [*reads, "decode", "metrics"]
        return [*reads, "decode.max_tokens"]  # validation replies then affect only the learning curves

    def tolerates(self, key: str, run: Run) -> bool:
        """Allow `retort eval` to test the trained model with other settings for replying and scoring."""
        is_for_replying = is_under(key, ("decode", "metrics", "exemplars", "trainer.precision"))
        return is_for_replying and key != "exemplars.train"

    def fixed_settings(self, values: Values) -> list[str]:
        return [*self.reads(values), "exemplars"] if values["exemplars"]["train"] else self.reads(values)

    def fixed_hashes(self, run: Run) -> dict[str, str | None]:
        """Hash the pretrained model. It must not change, since a LoRA resume reloads its frozen weights."""
        model = run.config.model
        return pretrained_hashes(model.pretrained, run.record.get("model_commit") or model.revision)

    def has_progress(self, run: Run) -> bool:
        return run.folder.last_checkpoint.exists()

    def file_hashes(self, run: Run) -> dict[str, str | None]:
        """Hash the input files, including user code. Code may change on a resume, unlike `fixed_hashes`."""
        values, hashes = run.values, super().file_hashes(run)
        # Hash the exemplars used in training under a separate label, since `retort eval` may use others.
        if values["exemplars"]["train"]:
            files = input_files(values, "exemplars")
            options = {
                key: value for key, value in values["exemplars"].items() if f"exemplars.{key}" not in files
            }
            content = [options, *map(content_hash, files.values())]
            hashes["exemplars.train"] = text_hash(json.dumps(content, sort_keys=True))
        return hashes

    def result_hash(self, run: Run) -> str:
        if (weights_hash := content_hash(run.folder.best_checkpoint)) is None:
            raise UserError(f"{run.folder.best_checkpoint} is missing.")
        # A custom generator's output depends on its code as well as its weights.
        code = source_files(imported(run.values, "model")) if run.has_own_generator else {}
        return "".join([weights_hash, *map(file_hash, code.values())])

    def check(self, run: Run) -> None:
        from retort.pipeline.stages.training import check_training

        check_training(run.values)

    def run(self, run: Run) -> None:
        from retort.pipeline.stages.training import Training

        try:
            Training(run, self.trackers).fit()
        except DivergenceError:
            # A hyperparameter search eliminates a diverged run, but retries a run that failed in another way.
            if ranks.rank() == 0:
                run.update(diverged=True)
            raise

    def publish(self, run: Run, scores: Scores) -> None:
        """Add the step and the validation scores of best.ckpt to metrics.json, if training recorded them."""
        if "validation" in run.record:
            scores.stage_scores.summary["validation"] = run.record["validation"]
