"""The paths of the files in a run's folder."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retort_core.errors import UserError
from retort_core.files import read_versioned_json, write_json

# The current format versions of run.json and metrics.json.
RUN_FORMAT = 6
SCORES_FORMAT = 1
PEOPLE = "people"  # stands in for a system's name, for the conversations that the corpus's speakers held
REFERENCE_STAGE = "reference model"  # scores preference pairs with the model that training starts from


def _checked_name(name: str) -> str:
    """Check that a name read from the run's files cannot point outside the run's folder, and return it."""
    if not re.fullmatch(r"[\w*+-][\w +-]*", name):
        raise UserError(f"The run is damaged: {name!r} is not a valid system, stage or language name.")
    return name


@dataclass(frozen=True)
class RunFolder:
    """A run's folder. `record` is its run.json, which lists the finished stages and their inputs."""

    path: Path

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """Open the folder of an existing run."""
        folder = cls(path.expanduser())
        if not folder.record.is_file():
            raise UserError(f"{path} is not a run folder: it has no run.json.")
        folder.refuse_outward_links()
        return folder

    def refuse_outward_links(self) -> None:
        """Refuse symbolic links that may point outside the run.

        A run from someone else could use such a link to copy the user's files into a new run or a report.
        """
        run_paths = [
            path
            for part in self.contents
            for path in (part, *part.glob("*" if part == self.logs else "**/*"))
        ]
        for path in filter(Path.is_symlink, run_paths):
            # Links to folders are always refused: glob does not enter them, so they could hide other links.
            if path.is_dir() or not path.resolve().is_relative_to(self.path.resolve()):
                raise UserError(
                    f"{path} is a link to {path.resolve()}, which may lead outside the run. If you trust it, "
                    "use a copy of the run from `cp -rL`."
                )

    def read_record(self) -> dict[str, Any]:
        record = read_versioned_json(self.record, RUN_FORMAT)
        if not isinstance(record.get("stages"), dict):
            raise UserError(f"{self.record} is damaged: it has no stages. Restore it, or start a new run.")
        return record

    def read_scores(self) -> dict[str, Any]:
        if not self.metrics.is_file():
            raise UserError(f"{self.path} has no metrics.json: the run has not finished its tests.")
        content = read_versioned_json(self.metrics, SCORES_FORMAT)
        if not content.get("systems") or "signature" not in content:
            raise UserError(f"{self.metrics} is damaged: it lacks systems or a signature.")
        return content

    def update_record(self, **entries: Any) -> None:
        write_json(self.record, self.read_record() | entries)

    @property
    def contents(self) -> list[Path]:
        """The top-level files and folders that a run writes."""
        files = [self.config, self.record, self.corpus, self.metrics, self.report]
        folders = [self.tokenizer, self.best_checkpoint.parent, self.datastores, self.scores, self.logs]
        parents = [path.parent for path in (self.predictions("any"), self.conversations("any"))]
        return [*files, *folders, *parents, self.output("any").parent]

    def output(self, stage: str) -> Path:
        """Return the folder for a stage's files."""
        return self.path / "stages" / _checked_name(stage)

    def result(self, stage: str) -> Path:
        """Return the file that holds the value that a stage returned."""
        return self.output(stage) / "result.json"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def study_stamp(self) -> Path:
        """The file that a study adds to its runs. It holds the expected fingerprint and the row's name."""
        return self.path / "study.json"

    @property
    def failure(self) -> Path:
        """A marker file that exists while a process other than rank 0 reports a UserError."""
        return self.logs / ".failure"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def corpus(self) -> Path:
        return self.path / "corpus.jsonl.gz"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def best_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "best.ckpt"

    @property
    def last_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def reference_log_probabilities(self) -> Path:
        """The file in which the stage `REFERENCE_STAGE` stores its result for fit."""
        return self.output(REFERENCE_STAGE) / "log_probabilities.pt"

    def phase_checkpoint(self, number: int) -> Path:
        """Return the best checkpoint of a training phase other than the last. `number` counts from 0."""
        return self.path / "checkpoints" / f"phase-{number + 1}.ckpt"

    @property
    def callback_checkpoints(self) -> Path:
        return self.path / "checkpoints" / "callbacks"

    def companion(self, name: str) -> Path:
        """Return the checkpoint of an auxiliary model, such as HDLD's backward model."""
        return self.path / "checkpoints" / "companions" / f"{name}.ckpt"

    def reranker_tuning(self, system: str) -> Path:
        """Return the file of the tuned hyperparameters of a system's reranker."""
        return self.path / "checkpoints" / f"{_checked_name(system)}.json"

    @property
    def scores(self) -> Path:
        return self.path / "scores"

    def score_record(self, system: str) -> Path:
        """Return the file of a system's statistics for each test dialogue."""
        return self.scores / f"{_checked_name(system)}.json.gz"

    @property
    def scores_by_stage(self) -> Path:
        """The file of the scores that stages add to the built-in metrics, such as perplexity."""
        return self.scores / "stages" / "published.json.gz"

    @property
    def datastores(self) -> Path:
        return self.path / "datastore"

    def datastore(self, language: str) -> Path:
        return self.datastores / _checked_name(language)

    def tuning(self, language: str) -> Path:
        """Return the file of the tuned kNN hyperparameters for a language's datastore."""
        return self.datastore(language) / "tuning.json"

    def predictions(self, system: str) -> Path:
        return self.path / "predictions" / f"{_checked_name(system)}.jsonl"

    def conversations(self, system: str) -> Path:
        return self.path / "conversations" / f"{_checked_name(system)}.jsonl"

    def pairs(self, task: str) -> Path:
        """Return the file of a task's preference pairs, which a run with `pairs.count` writes."""
        return self.output("pairs") / f"{_checked_name(task)}.jsonl"

    @property
    def pair_cache(self) -> Path:
        """The folder of the candidates that have been ranked for preference pairs so far."""
        return self.output("pair cache")

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def curves(self) -> Path:
        """The training and validation curves of the last training phase."""
        return self.logs / "curves.jsonl"

    def phase_curves(self, number: int) -> Path:
        return self.logs / f"curves-phase-{number + 1}.jsonl"

    @property
    def all_curves(self) -> list[Path]:
        return sorted(self.logs.glob("curves*.jsonl"))

    @property
    def evidence(self) -> Path:
        """The kNN neighbours of a few test replies, for the report."""
        return self.logs / "evidence.json"

    @property
    def embeddings(self) -> Path:
        return self.logs / "embeddings.json"
