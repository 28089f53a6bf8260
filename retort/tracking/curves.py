"""The logger that writes training curves into the run folder."""

import csv
import io
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from lightning_modules.training import ranks
from retort_core.files import write_text


def read_curves(path: Path) -> list[dict[str, float]]:
    # Any text after the last newline was cut off by a crash.
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class CurvesLogger(Logger):
    """A logger that appends to `curves.jsonl` during training, and writes `curves.csv` at the end."""

    name, version = "curves", 0

    def __init__(self, path: Path, resumed_step: int | None = None) -> None:
        super().__init__()
        self.path, self.last_kept_step = path, -1 if resumed_step is None else resumed_step
        self.records: list[dict[str, float]] | None = None

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing, because the run's config.yaml already holds the hyperparameters."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if ranks.rank() > 0:
            return
        if self.records is None:
            # A resumed run repeats the steps since its checkpoint, so drop their old records.
            self.records = [
                record for record in read_curves(self.path) if record["step"] <= self.last_kept_step
            ]
            write_text(self.path, "".join(json.dumps(record) + "\n" for record in self.records))
        self.records.append({"step": step or 0, **{name: float(value) for name, value in metrics.items()}})
        # A full disk does not stop training here. `finalize` raises the error when it writes the CSV.
        with suppress(OSError), self.path.open("a") as stream:
            stream.write(json.dumps(self.records[-1]) + "\n")

    def finalize(self, status: str) -> None:
        if self.records and status == "success":
            rows: dict[float, dict[str, float]] = {}
            for record in self.records:
                rows.setdefault(record["step"], {}).update(record)
            table = io.StringIO()
            writer = csv.DictWriter(table, list({name: None for row in rows.values() for name in row}))
            writer.writeheader()
            writer.writerows(rows.values())
            write_text(self.path.with_suffix(".csv"), table.getvalue())
