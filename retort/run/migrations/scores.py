"""The migration of a run's predictions and scores.

Formats 1 to 5 stored no score records (a system's statistics for each test dialogue) and no stage scores
(the scores that a stage adds, such as perplexity). This module rebuilds both from metrics.json, the stages'
results and predictions/counts/.
"""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from datamodules.audit.audited import AUDIT_REVISION
from evaluation.metric import Replies
from evaluation.predictions import Prediction, read_predictions, write_predictions
from evaluation.scores.baselines import BASELINES
from evaluation.scores.subsets import by_task
from evaluation.training_text import TrainingText
from retort.config.values import Values
from retort.run import diagnostics
from retort.run.baselines import baseline_of
from retort.run.fingerprint import Fingerprint
from retort.run.folder import RUN_FORMAT
from retort.run.publishing import Scores, StageScores, read_stage_scores
from retort.run.run import Run
from retort.run.score_record import ScoreRecord
from retort.run.scoring import RunScores, annotated, score_run, stored_records
from retort_core.errors import UserError
from retort_core.files import read_json, remove, text_hash, write_json

_OLD_BLEURT = {"title": "BLEURT", "higher_is_better": True, "tested": False, "is_mean": True}
# The ranges of the built-in learned metrics, which formats 1 to 4 did not record.
_VALUE_RANGES = {
    "evaluation.learned.bertscore.BertScore": [-100, 100],
    "evaluation.learned.coherence.Coherence": [0, 100],
    "evaluation.learned.llm_judge.LlmJudge": [0, 2],
}
# This part of a scoring signature names the first word tokeniser. It split words at combining marks, and
# kept a sequence of kana whole.
_OLD_TOKENISER = "|tok:words|"


def migrated_scores(run: Run) -> Values:
    """Return the content of metrics.json, rescored if the run's leak audit is outdated and can be redone."""
    if run.cached(_needs_new_audit) and run.cached(_predictions):
        return run.cached(_rescored).summary
    return run.cached(_stored_summary)


def migrated_predictions(run: Run, system: str) -> list[Prediction]:
    return run.cached(_predictions).get(system) or read_predictions(run.folder.predictions(system))


def migrated_labels(run: Run, predictions: list[Prediction]) -> list[dict[str, str]] | None:
    """Return each prediction's labels, such as its topic, or None if the run's folder does not have them.

    Up to release 0.5.0, predictions had no labels, so those runs' labels come from the stored corpus.
    """
    if any(not isinstance(row.labels, dict) for row in predictions):
        if not run.has_corpus:
            return None
        predictions = annotated(predictions, run)
    return [row.labels or {} for row in predictions]


def score_records(run: Run) -> dict[str, ScoreRecord]:
    """Return the run's score records, rebuilding them in memory if they are missing or outdated."""
    if not run.cached(_needs_new_audit) and (records := stored_records(run)):
        return records
    for system in run.cached(_stored_summary)["systems"].keys() - run.cached(_predictions).keys():
        migrated_predictions(run, system)  # raises an error that names the missing file
    return run.cached(_rescored).records


def stored_stage_scores(run: Run, predictions: dict[str, list[Prediction]]) -> dict[str, StageScores]:
    """Return the scores that each stage added when the run was last scored, or {} if it never was."""
    if run.folder.scores_by_stage.exists():
        return read_stage_scores(run.folder.scores_by_stage)
    return _stage_scores(run, run.cached(_stored_summary), predictions) if run.folder.metrics.exists() else {}


def write_scores(run: Run) -> None:
    """Store the migrated predictions, scores and records. Add a stage entry for each optional metric."""
    is_current = run.folder.read_record()["format"] == RUN_FORMAT and not run.cached(_needs_new_audit)
    if is_current or not (predictions := run.cached(_predictions)):
        return
    scores, folder = run.cached(_rescored), run.folder
    for system, rows in predictions.items() if run.cached(_needs_new_audit) else ():
        write_predictions(folder.predictions(system), rows)
    if "context" in run.stages and "context" in scores.summary:
        write_json(folder.result("context"), scores.summary["context"])
    for system in predictions:
        combined_entry = run.stages.pop(f"measure {system}", {})
        for name, description in scores.summary.get("metrics", {}).items():
            if (stage := f"measure {name} {system}") in scores.scores_by_stage and stage not in run.stages:
                write_json(folder.result(stage), asdict(scores.scores_by_stage[stage]), indent=None)
                run.stages[stage] = _measure_entry(run, name, system, description, combined_entry)
    scores.write(run)
    remove(_counts_file(run, "model").parent)


def _measure_entry(run: Run, name: str, system: str, description: Values, combined_entry: Values) -> Values:
    """Return the run.json entry of one metric's stage.

    `combined_entry` is the entry of the old stage that computed all optional metrics together.
    It is empty if the metric came from an old `retort measure`, which recorded no stage. The new entry then
    has revision 0, so that no other run reuses the result.
    """
    fingerprint = Fingerprint.of(
        run.values | {"metrics": {name: description.get("settings", {})}},
        [f"metrics.{name}", "data.tasks", "data.test_examples"],
        {f"metrics.{name}": text_hash(str(description["identity"]))},
        combined_entry.get("data"),
        {f"measure {name} {system}": combined_entry.get("revisions", {}).get(f"measure {system}", 0)},
    )
    return {"seconds": 0, "needs": [f"test {system}"], "rounding": {}} | fingerprint.to_json()


def _needs_new_audit(run: Run) -> bool:
    """Return whether the stored leak flags are outdated and can be recomputed."""
    saved = run.folder.read_record()
    return run.has_corpus and (saved["format"] < 5 or saved["data"].get("audit") != AUDIT_REVISION)


def _stored_summary(run: Run) -> Values:
    """Return the content of metrics.json, with each metric described in full."""
    summary = run.folder.read_scores()
    if model := summary.pop("bleurt_model", None):
        summary["metrics"] = {"bleurt": _OLD_BLEURT | {"identity": model}} | summary.get("metrics", {})
    for metric in summary.get("metrics", {}).values():
        target = metric.get("settings", {}).get("_target_")
        metric.setdefault("value_range", _VALUE_RANGES.get(target, [None, None]))
    return summary


def _predictions(run: Run) -> dict[str, list[Prediction]]:
    """Return the predictions that the folder has, with today's leak flags."""
    folder, summary = run.folder, run.cached(_stored_summary)
    stored = [system for system in summary["systems"] if folder.predictions(system).exists()]
    systems = {system: read_predictions(folder.predictions(system)) for system in stored}
    if not run.cached(_needs_new_audit):
        return systems
    systems = {system: annotated(rows, run) for system, rows in systems.items()}
    if _has_outdated_baselines(summary) and systems:
        systems |= {name: _baseline_predictions(run, name) for name in BASELINES}
    return systems


def _has_outdated_baselines(summary: Values) -> bool:
    """Return whether the baselines' replies date from the first word tokeniser, and so must be redone."""
    return _OLD_TOKENISER in summary["signature"] and any(name in summary["systems"] for name in BASELINES)


def _baseline_predictions(run: Run, name: str) -> list[Prediction]:
    baseline, replies = baseline_of(run, name), dict[int, str]()
    for queries in baseline.batched(run.queries("test")):
        replies |= {
            query.number: reply.text for query, reply in zip(queries, baseline.reply(queries), strict=True)
        }
    examples = enumerate(run.divided.described("test"))
    return [Prediction(**example, prediction=replies[number]) for number, example in examples]


def _rescored(run: Run) -> RunScores:
    summary, predictions, training = run.cached(_stored_summary), run.cached(_predictions), None
    if run.cached(_needs_new_audit):
        training = TrainingText(run.divided.training_text())
        if _has_outdated_baselines(summary):
            summary = summary | {"labelled_baselines": run.has_labelled_examples}
    return score_run(run, predictions, stored_stage_scores(run, predictions), summary, training)


def _stage_scores(
    run: Run, summary: Values, predictions: dict[str, list[Prediction]]
) -> dict[str, StageScores]:
    """Rebuild the scores that each stage would have added, for a run that did not store them by stage."""
    collected: dict[str, Scores] = {}

    def scores_of(stage: str) -> Scores:
        return collected.setdefault(stage, Scores(predictions))

    # This maps each system to the system whose perplexity it reports.
    scorers = {
        name: scorer for name, scorer in summary.get("perplexity_of", {}).items() if name in predictions
    }
    for scorer in dict.fromkeys(scorers.values()):
        stage, systems = f"perplexity {scorer}", [name for name in scorers if scorers[name] == scorer]
        if run.folder.result(stage).exists() and scorer in predictions:
            diagnostics.publish_likelihoods(
                run, scores_of(stage), scorer, systems, summary.get("reference_tokens")
            )
        else:  # a copy of a run may lack the perplexity stage's result file
            scores_of(stage).stage_scores.summary["perplexity_of"] = dict.fromkeys(systems, scorer)
            for system in systems:
                _copy_scores(scores_of(stage).stage_scores, summary, system, ["perplexity", "bits_per_byte"])
    if "context" in summary:
        diagnostics.publish_context_use(scores_of("context"), summary["context"])
    if "lengths" in summary:
        diagnostics.publish_lengths(scores_of("lengths"), summary["lengths"])
    diagnostics.publish_recall(run, scores_of("index"))
    for system, rows in predictions.items():
        path = _counts_file(run, system)
        counts = read_json(path) if path.exists() else {}
        for name, description in summary.get("metrics", {}).items():
            stage_scores = scores_of(f"measure {name} {system}").stage_scores
            stage_scores.describe(name, {"counts_replies": False} | description)
            _copy_scores(stage_scores, summary, system, [name])
            for task, replies in by_task(rows).items():
                if name in counts.get(task, ()):
                    sizes = list(map(len, Replies(replies).dialogues))
                    statistics = _statistics(path, counts[task], name, description, sizes)
                    stage_scores.about(system, task).statistics[name] = statistics
    return {stage: scores.stage_scores for stage, scores in collected.items()}


def _copy_scores(stage_scores: StageScores, summary: Values, system: str, names: list[str]) -> None:
    """Copy these metrics' scores from metrics.json, for use if they cannot be recomputed."""
    for task, subsets in summary["systems"].get(system, {}).items():
        stage_scores.about(system, task).scores = {
            subset: {name: scores[name] for name in ("n", *names) if name in scores}
            for subset, scores in subsets.items()
        }


def _counts_file(run: Run, system: str) -> Path:
    predictions = run.folder.predictions(system)
    return predictions.parent / "counts" / predictions.with_suffix(".json").name


def _statistics(path: Path, stored: Values, name: str, description: Values, sizes: list[int]) -> Values:
    """Pack one metric's stored sums for each dialogue or, since format 5, its values for each reply."""
    counts, values = np.array(stored[name], dtype=np.float64), stored.get(f"{name} values")
    if counts.ndim != 2 or len(counts) != len(sizes) or (values and list(map(len, values)) != sizes):
        raise UserError(f"{path} is damaged: it needs a row of {name} for each test dialogue.")
    if values:
        return {"values": values}
    return packed_sums(counts, sizes, description)


def packed_sums(counts: np.ndarray, sizes: list[int], description: Values) -> Values:
    """Convert a metric's sums, with a row per dialogue, to the layout of a score record.

    If the metric is a mean, also estimate each reply's value as its dialogue's mean, with a None for each
    unscored reply. A comparison needs these values to leave out unscored replies.
    """
    is_mean = description["is_mean"] and description.get("counts_replies", True) and counts.shape[1] == 2
    if not is_mean or not ((counts[:, 1] % 1 == 0) & (counts[:, 1] <= sizes)).all():
        return {"columns": counts.T.tolist()}
    values = [
        [total / graded if place < graded else None for place in range(size)]
        for (total, graded), size in zip(counts.tolist(), sizes, strict=True)
    ]
    return {"columns": counts.T.tolist(), "values": values}
