"""A judge's folder while it trains: what a resume needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from retort.config.values import Values
from retort.launch.locking import locked
from retort.run.folder import RunFolder
from retort.run.migrations import read_config
from retort_core.errors import UserError
from retort_core.files import read_json, remove, write_json, write_text


@dataclass(frozen=True)
class JudgeFolder:
    path: Path

    @property
    def _unfinished(self) -> Path:
        return self.path / "unfinished"

    @property
    def checkpoint(self) -> Path:
        """So deep that it is never taken for the judge's weights."""
        return self._unfinished / "checkpoints" / "last.ckpt"

    @property
    def is_whole(self) -> bool:
        return (self.path / "judge.json").exists()

    @property
    def has_begun(self) -> bool:
        return (self._unfinished / "config.yaml").exists()

    def saved(self) -> Values:
        return read_config(self._unfinished / "config.yaml")

    def began_with(self) -> Values:
        """Beside its settings: its `train_hash` and its `language_model`."""
        return read_json(self._unfinished / "inputs.json") if self.has_begun else {}

    @contextmanager
    def training(self, values: Values, train_hash: str, language_model: str) -> Iterator[None]:
        """Locks the folder. Once the block has saved the judge, what a resume needs goes."""
        self._unfinished.mkdir(exist_ok=True)
        with locked(RunFolder(self._unfinished)):
            self._begin(values, train_hash, language_model)
            yield
        remove(self._unfinished)

    def _begin(self, values: Values, train_hash: str, language_model: str) -> None:
        if self.checkpoint.exists() and self.began_with()["train_hash"] != train_hash:
            raise UserError(
                f"The training split has changed since the judge in {self.path} began. "
                "Restore it, or train a new judge."
            )
        inputs = {"train_hash": train_hash, "language_model": language_model}
        write_json(self._unfinished / "inputs.json", inputs)
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        write_text(self._unfinished / "config.yaml", text)
        # What is left of a save that was cut off.
        for path in (self.path / "encoder", self.path / "language_model", *self.path.glob("**/.*.partial")):
            remove(path)
