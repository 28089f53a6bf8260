"""The leak audit of a learned metric: which of a run's test dialogues its own training data gives away."""

from pathlib import Path

from datamodules.audit.audited import AuditedCorpus
from datamodules.audit.other_sources import copies_of
from retort.run.run import Run


def seen_by_metric(run: Run, training_data: tuple[str, Path]) -> dict[str, str]:
    """Return `leaked` or `clean` for each test dialogue that is not novel to the metric.

    `training_data` is the hash of the metric's training split and the corpus file that holds it.
    """
    train_hash, file = training_data
    data = run.record["data"]
    if train_hash == data["hashes"]["train"]:  # the run's own audit covers it
        return {}
    if not file.is_file() or not run.folder.corpus.is_file():
        return dict.fromkeys(map(str, range(data["dialogues"]["test"])), "clean")
    splits, trained = run.corpus.splits, AuditedCorpus.load(file).splits["train"]
    copies, paraphrases = copies_of(trained, splits["train"], splits["test"], run.config.data.leak_threshold)
    return {str(number): "leaked" if number in copies else "clean" for number in sorted(copies | paraphrases)}
