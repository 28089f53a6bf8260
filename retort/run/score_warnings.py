"""The warnings that a system's score record carries, which a study shows beside its verdicts."""

from datamodules.audit.audited import LOST_DATA_NOTE
from datamodules.settings import SPLIT_TITLES
from evaluation.predictions import Prediction
from evaluation.scores.subsets import by_task
from retort.run.origin import PRETRAINING_NOTE
from retort.run.run import Run
from retort.run.score_record import ScoreWarning
from retort.run.system import uses_run_model

# A system gets a warning if it gives at most 10 distinct replies, or at most 1 per 100 examples.
_FEW_REPLIES, _FEW_REPLIES_SHARE = 10, 0.01
TUNED_ON_VALIDATION = (
    "Hyperparameters were tuned on these same validation examples, so the scores are optimistic beside those "
    "of an untuned system."
)


def is_scored_on_tuning_data(run: Run, system: str) -> bool:
    """Return whether the system is scored on the validation split, which also tuned its kNN or reranker."""
    is_tuned = any(stage.partition(" ")[0] == "tune" for stage in run.stage_and_needs(f"test {system}"))
    return is_tuned and run.evaluated_split == "valid"


def validation_warnings(run: Run, system: str) -> list[ScoreWarning]:
    """Warn that scores on the validation split are optimistic, since choices were made on that split."""
    if run.evaluated_split != "valid":
        return []
    warnings = [ScoreWarning("validation", "These are validation scores, and not test scores.")]
    if is_scored_on_tuning_data(run, system):
        warnings.append(ScoreWarning("tuning", TUNED_ON_VALIDATION))
    return warnings


def data_warnings(run: Run, system: str) -> list[ScoreWarning]:
    """Warn if some of the model's training data was unavailable, and so was not checked for leaks."""
    notes = run.record["data"]["notes"] if uses_run_model(system) else []
    return [ScoreWarning("pretraining", note) for note in (PRETRAINING_NOTE, LOST_DATA_NOTE) if note in notes]


def repetition_warnings(predictions: list[Prediction], split: str) -> list[ScoreWarning]:
    """Warn if a system gives only a few distinct replies, since its scores then vary widely by seed."""
    warnings = []
    for task, rows in by_task(predictions).items():
        distinct = len({row.prediction for row in rows})
        is_few = distinct <= max(_FEW_REPLIES, _FEW_REPLIES_SHARE * len(rows))
        # There is no warning if the references themselves are about as repetitive.
        if is_few and 2 * distinct <= len({row.reference for row in rows}):
            replies = "the same reply" if distinct == 1 else f"only {distinct:,} distinct replies"
            text = f"The system gives {replies} to {len(rows):,} {SPLIT_TITLES[split]} examples."
            warnings.append(ScoreWarning("repetition", text, task))
    return warnings
