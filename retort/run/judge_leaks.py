"""The leak audit of a learned metric: which of a run's test dialogues its own training data gives away."""

from datamodules.audit.judges import JudgeData, seen_by_judge
from retort.run.run import Run


def seen_by_metric(run: Run, judge_data: JudgeData) -> dict[str, str]:
    """Return `leaked` or `clean` for each test dialogue whose subset the metric's training data changes."""
    if run.folder.corpus.is_file():
        return seen_by_judge(run.corpus, "test", judge_data, run.config.data.leak_threshold)
    # A copy of a run may lack its corpus, which leaves only the hashes to compare.
    data = run.record["data"]
    if judge_data[0] == data["hashes"]["train"]:
        return {}
    return dict.fromkeys(map(str, range(data["dialogues"]["test"])), "clean")
