"""Overlap between evaluation dialogues and a judge's training data. It affects only that judge's scores.

A judge is a model that is trained to score replies. A dialogue is leaked if it is a near copy of training
data, clean if it is not, and novel if it is clean and not a paraphrase either.
"""

from pathlib import Path

import numpy as np

from datamodules.audit.audited import AuditedCorpus
from datamodules.dialogue import Dialogue

JudgeData = tuple[str, Path]  # the hash of a judge's training split, and the file that holds its text


def save_training_text(train: list[Dialogue], path: Path) -> None:
    """Store the utterances that a judge trains on, without labels, personas or any other fields."""
    AuditedCorpus({"train": [Dialogue(dialogue.utterances) for dialogue in train]}, {}, []).save(path)


def subsets_changed_by_judge(
    corpus: AuditedCorpus, split: str, judge_data: JudgeData, threshold: float
) -> dict[str, str]:
    """Return the dialogues whose subset changes when the judge's training data counts as training data.

    The keys are dialogue indices, and the values are the new subsets. A near copy of that data becomes
    `leaked`. A paraphrase is no longer novel, so it becomes `clean`.

    If the judge's training data differs from the run's and its file is missing, no dialogue stays novel.
    """
    train_hash, file = judge_data
    if train_hash == corpus.hashes["train"]:
        return {}
    was_novel, was_clean = corpus.in_subset(split, "novel"), corpus.in_subset(split, "clean")
    if not file.is_file():
        return {str(number): "clean" for number in np.flatnonzero(was_novel)}
    audited = corpus.with_earlier(AuditedCorpus.load(file).splits["train"], threshold)
    not_novel = np.flatnonzero(was_novel & ~audited.in_subset(split, "novel"))
    leaked = np.flatnonzero(was_clean & audited.in_subset(split, "leaked"))
    return {str(number): "clean" for number in not_novel} | {str(number): "leaked" for number in leaked}
