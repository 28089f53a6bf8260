"""The stage that trains the model."""

import json
from collections.abc import Sequence
from typing import Any

from retort.config.sources import source_files
from retort.config.targets import imported, input_files, target_name
from retort.config.values import Values, is_under
from retort.pipeline.stages.prepare import training_data_keys
from retort.run.inputs import pretrained_hashes
from retort.run.run import Run
from retort.run.stage import Stage
from retort_core.errors import UserError
from retort_core.files import content_hash, file_hash, text_hash
from retort_core.plugins import is_built_in


class Fit(Stage):
    name = "fit"
    splits = ("train", "valid")
    needs = ("prepare",)
    writes = ("checkpoints/best.ckpt", "checkpoints/companions/*.ckpt", "tokenizer/*", "logs/curves*.jsonl")
    revision = 2
    distributed = is_final = True

    def __init__(self, values: Values, trackers: Sequence[Any] = ()) -> None:
        self.trackers = trackers

    def reads(self, values: Values) -> list[str]:
        """Return the settings that decide the model. Runs in which they are equal share one."""
        reads = ["seed", *training_data_keys(values), "model", "lora", "optim", "trainer", "callbacks"]
        reads.append("exemplars.train")  # `file_hashes` covers the other keys of its group
        runs_user_code = not is_built_in(target_name(values, "model")) or values["callbacks"]
        if runs_user_code or values["trainer"]["monitor"] != "perplexity":
            return [*reads, "decode", "metrics"]
        return [*reads, "decode.max_tokens"]  # validation's replies then only draw curves

    def tolerates(self, key: str, run: Run) -> bool:
        """An eval takes the trained model as it is, and tests it under other values of these settings."""
        is_for_replying = is_under(key, ("decode", "metrics", "exemplars", "trainer.precision"))
        return is_for_replying and key != "exemplars.train"

    def fixed_settings(self, values: Values) -> list[str]:
        return [*self.reads(values), "exemplars"] if values["exemplars"]["train"] else self.reads(values)

    def fixed_hashes(self, run: Run) -> dict[str, str | None]:
        """A resume gets LoRA's frozen weights from the base model, so that must stay the same."""
        model = run.config.model
        return pretrained_hashes(model.pretrained, run.record.get("model_commit") or model.revision)

    def has_progress(self, run: Run) -> bool:
        return run.folder.last_checkpoint.exists()

    def file_hashes(self, run: Run) -> dict[str, str | None]:
        """The user's code counts too. Unlike the base model, it may be mended before a resume."""
        values, hashes = run.values, super().file_hashes(run)
        if values["exemplars"]["train"]:  # under a label of its own, since an eval may test with others
            files = input_files(values, "exemplars")
            options = {
                key: value for key, value in values["exemplars"].items() if f"exemplars.{key}" not in files
            }
            content = [options, *map(content_hash, files.values())]
            hashes["exemplars.train"] = text_hash(json.dumps(content, sort_keys=True))
        return hashes

    def result_hash(self, run: Run) -> str:
        if (found := content_hash(run.folder.best_checkpoint)) is None:
            raise UserError(f"{run.folder.best_checkpoint} is missing.")
        # A generator of the user's own is its weights and its code.
        code = source_files(imported(run.values, "model")) if run.has_own_generator else {}
        return "".join([found, *map(file_hash, code.values())])

    def check(self, run: Run) -> None:
        from retort.pipeline.stages.training import check_training

        check_training(run.values)

    def run(self, run: Run) -> None:
        from retort.pipeline.stages.training import Training

        Training(run, self.trackers).fit()
