"""The migration of an unfinished judge from release 0.4.0, whose folder has inputs.json but no run.json.

A judge is the learned coherence metric that `retort judge` trains.
"""

from retort.run.folder import RUN_FORMAT, RunFolder
from retort_core.files import read_json, write_json


def upgrade_unfinished_judge(folder: RunFolder) -> None:
    """Write a run.json that marks training as begun. No stage is finished, so a resume reruns prepare."""
    if (path := folder.path / "inputs.json").is_file() and not folder.record.exists():
        inputs = read_json(path)
        record = {
            "format": RUN_FORMAT,
            "stages": {},
            "language_model": inputs["language_model"],
            "judge_began_with": {"data.root.train": inputs["train_hash"]},
        }
        write_json(folder.record, record)
