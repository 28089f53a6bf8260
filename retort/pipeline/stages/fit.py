"""The stage that trains the model."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from retort.config.sources import source_files
from retort.config.targets import imported
from retort.config.values import Values
from retort.run.folder import RunFolder
from retort.run.run import Run
from retort.run.stage import Stage
from retort_core.errors import UserError
from retort_core.files import content_hash, file_hash, text_hash


class Fit(Stage):
    name = "fit"
    settings: tuple[str, ...] = (
        *("seed", "data", "model", "lora", "optim", "trainer", "callbacks", "decode", "metrics"),
        "exemplars.train",
    )
    splits = ("train", "valid")
    needs = ("prepare",)
    writes = ("checkpoints/best.ckpt", "checkpoints/companions/*.ckpt", "tokenizer/*", "logs/curves*.jsonl")
    revision = 2
    distributed = is_final = True

    def __init__(self, values: Values, trackers: Sequence[Any] = ()) -> None:
        self.trackers = trackers
        self.settings += ("exemplars",) * values["exemplars"]["train"]

    def file_hashes(self, run: Run) -> dict[str, str | None]:
        pretrained = run.config.model.pretrained
        revision = run.record.get("model_commit") or run.config.model.revision
        return {"model.pretrained": _weights_hash(pretrained, revision)} if pretrained else {}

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

        Training(run, self.trackers).fit(self)


def _weights_hash(pretrained: str, revision: str | None) -> str | None:
    """Of a run's, a folder's or a downloaded model's weights."""
    folder = Path(pretrained)
    if RunFolder(folder).record.is_file():
        return content_hash(RunFolder(folder).best_checkpoint)
    if not folder.is_dir():
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):  # which says that it is no Hub id
            config = try_to_load_from_cache(pretrained, "config.json", revision=revision)
            if isinstance(config, str):
                folder = Path(config).parent
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    return text_hash("".join(map(file_hash, files))) if files else None
