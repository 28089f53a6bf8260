"""The migration of a judge that release 0.4.0 left unfinished. It had inputs.json in place of run.json."""

from retort.run.folder import RUN_FORMAT, RunFolder
from retort_core.files import read_json, write_json


def upgrade_unfinished_judge(folder: RunFolder) -> None:
    """Write the record of a run whose judge stage has begun. The resume then prepares the corpus."""
    if (path := folder.path / "inputs.json").is_file() and not folder.record.exists():
        inputs = read_json(path)
        record = {
            "format": RUN_FORMAT,
            "stages": {},
            "language_model": inputs["language_model"],
            "judge_began_with": {"data.root.train": inputs["train_hash"]},
        }
        write_json(folder.record, record)
