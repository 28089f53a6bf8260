"""The migration of metrics.json and the predictions, for a run whose leak flags are outdated."""

from evaluation.predictions import Prediction, read_predictions, write_predictions
from evaluation.scores.baselines import BASELINES
from retort.config.values import Values
from retort.run.baselines import baseline_of
from retort.run.run import Run
from retort.run.scoring import annotated, replies_of, scored
from retort_core.files import write_json

_FIRST_BLEURT = {"title": "BLEURT", "higher_is_better": True, "tested": False, "is_mean": True}
# The ranges of the built-in learned metrics, which formats 1 to 4 did not record.
_VALUE_RANGES = {
    "evaluation.learned.bertscore.BertScore": [-100, 100],
    "evaluation.learned.coherence.Coherence": [0, 100],
    "evaluation.learned.llm_judge.LlmJudge": [0, 2],
}
_FIRST_TOKENS = "|tok:words|"  # which cut words at combining marks, and kept a run of kana whole


def migrated_scores(run: Run) -> Values:
    return run.cached(_rescored)[1]


def migrated_predictions(run: Run, system: str) -> list[Prediction]:
    return run.cached(_rescored)[0].get(system) or read_predictions(run.folder.predictions(system))


def write_scores(run: Run) -> None:
    """Store the migrated scores and predictions."""
    folder, (systems, scores) = run.folder, run.cached(_rescored)
    for system, rows in systems.items():
        write_predictions(folder.predictions(system), rows)
    if "context" in run.stages and "context" in scores:
        write_json(folder.result("context"), scores["context"])
    write_json(folder.metrics, scores)


def _rescored(run: Run) -> tuple[dict[str, list[Prediction]], Values]:
    """Return each system's predictions with today's leak flags, and the scores that follow from them."""
    folder, scores = run.folder, run.folder.read_scores()
    if model := scores.pop("bleurt_model", None):
        scores["metrics"] = {"bleurt": _FIRST_BLEURT | {"identity": model}} | scores.get("metrics", {})
    for metric in scores.get("metrics", {}).values():
        if value_range := _VALUE_RANGES.get(metric.get("settings", {}).get("_target_")):
            metric.setdefault("value_range", value_range)
    stored = [system for system in scores["systems"] if folder.predictions(system).exists()]
    if not run.has_corpus or not stored:
        return {}, scores
    systems = {name: annotated(read_predictions(folder.predictions(name)), run.divided) for name in stored}
    if _FIRST_TOKENS in scores["signature"] and systems.keys() & BASELINES:
        systems |= {name: replies_of(baseline_of(run, name)) for name in BASELINES}
        scores["labelled_baselines"] = run.has_labelled_examples
    return systems, scored(run, systems, scores, {})
