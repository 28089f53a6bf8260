"""The migration of a study's kept scores from formats 1 and 2, which predate score records.

Kept scores are the files in a study's `scores/` folder, from which its tables can be rebuilt without the
runs.
"""

import json
from dataclasses import asdict, replace

import numpy as np

from retort.config.values import Values
from retort.run.migrations.identities import fingerprint_of_identity
from retort.run.migrations.scores import packed_sums
from retort.run.score_record import RECORD_FORMAT, ScoreRecord


def migrated_record(kept: Values) -> ScoreRecord:
    """Return the score record in one run's file of kept scores, of any format."""
    if kept["format"] == RECORD_FORMAT:
        return ScoreRecord.from_json(kept)
    fingerprint = fingerprint_of_identity(kept["identity"], kept["format"])
    tasks = {
        task: _examples(examples) | _task_scores(kept["scored"][task], examples["sizes"], kept["metrics"])
        for task, examples in kept["tasks"].items()
    }
    unchanged = ("system", "signature", "metrics", "seed", "model", "notes", "cost", "baselines")
    record = ScoreRecord.from_json(
        {key: kept[key] for key in unchanged}
        | {"corpus": json.loads(fingerprint.settings["data.name"]), "tasks": tasks}
    )
    return replace(
        record,
        corpus_hash=fingerprint.files.get("data.root"),
        is_main=kept["is_fullest"],
        fingerprint=fingerprint,
        run_fingerprint=fingerprint,
    )


def migrated_baseline(kept: Values, name: str, model_record: ScoreRecord) -> ScoreRecord:
    """Return a baseline's record from a file of any format.

    An old file does not describe the test examples. They come from `model_record`, the record of a model that
    was tested with this baseline.
    """
    if kept["format"] == RECORD_FORMAT:
        return ScoreRecord.from_json(kept)
    metrics = {metric: asdict(description) for metric, description in model_record.metrics.items()}
    # Format 1 lacked `counts_replies`. Leaving that key out makes `_task_scores` convert the stored sums.
    described = (
        metrics
        if kept["format"] > 1
        else {metric: {"is_mean": metrics[metric]["is_mean"]} for metric in metrics}
    )
    tasks: Values = {
        task: vars(results)
        | _task_scores(kept["scored"][task], results.dialogues.sizes, described)
        | {"diagnostics": {}}
        for task, results in model_record.tasks.items()
    }
    shared = {key: getattr(model_record, key) for key in ("corpus", "signature", "corpus_hash")}
    return ScoreRecord.from_json(shared | {"system": name, "metrics": metrics, "tasks": tasks})


def _examples(old: Values) -> Values:
    """Convert the description of a task's examples.

    Format 1 lacked `groups` (of related dialogues) and `seen` (dialogues that a learned metric trained on).
    """
    dialogues = {
        "sizes": old["sizes"],
        "subsets": old["subsets"],
        "groups": old.get("groups", [None] * len(old["sizes"])),
        "seen": old.get("seen", {}),
    }
    tokens = {key: old[key] for key in ("tokens", "pieces", "scored") if key in old}
    return {key: old[key] for key in ("contexts", "responses", "published")} | {
        "dialogues": dialogues,
        "diagnostics": {"reference_tokens": tokens},
    }


def _task_scores(old: Values, sizes: list[int], metrics: Values) -> Values:
    """Convert one system's scores on a task. For an optional metric, format 1 kept only sums per dialogue."""
    statistics = []
    for entry in old["tallies"]:
        for name in entry["metrics"]:
            if "columns" in entry and name in metrics and "counts_replies" not in metrics[name]:
                counts = np.array(entry["columns"], dtype=np.float64).T
                statistics.append(packed_sums(counts, sizes, metrics[name]) | {"metrics": [name]})
            else:
                statistics.append(entry | {"metrics": [name]})
    return {"scores": old["scores"], "statistics": statistics}
