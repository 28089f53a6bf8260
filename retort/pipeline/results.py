"""Each system's predictions and scores in the run folder, the reference baselines among them."""

from collections.abc import Mapping
from typing import Any

from datamodules.datamodule import DialogueData
from evaluation.baselines import copy_replies, parrot_replies, random_replies
from evaluation.metrics import signature
from evaluation.predictions import Prediction, write_predictions
from evaluation.subsets import describe_references, score_predictions
from lightning_modules.callbacks.scores import as_predictions
from retort.run.folder import FORMAT, RunFolder
from retort_core.files import read_versioned_json, write_json


def record_system(
    folder: RunFolder, system: str, predictions: list[Prediction], scores: Mapping[str, Any]
) -> None:
    write_predictions(folder.predictions(system), predictions)
    if folder.metrics.exists():
        metrics = read_versioned_json(folder.metrics, FORMAT)
    else:
        references = describe_references(predictions)
        metrics = {"format": FORMAT, "signature": signature(), "systems": {}, "references": references}
    metrics["systems"][system] = scores
    write_json(folder.metrics, metrics)


def record_context_use(folder: RunFolder, by_task: Mapping[str, Any]) -> None:
    write_json(folder.metrics, read_versioned_json(folder.metrics, FORMAT) | {"context": by_task})


def record_baselines(folder: RunFolder, data: DialogueData) -> None:
    train, test = data.examples["train"], data.examples["test"]
    replies: dict[str, list[tuple[int, str]]] = {"copy": [], "parrot": [], "random": []}
    for task, rows in test.rows_by_task().items():
        train_rows = train.rows_by_task()[task]
        responses, contexts = [train.response(row) for row in train_rows], [test.past(row) for row in rows]
        of_task = {
            "copy": copy_replies([train.past(row) for row in train_rows], responses, contexts),
            "parrot": parrot_replies(contexts),
            "random": random_replies(responses, len(rows), data.seed),
        }
        for system, texts in of_task.items():
            replies[system] += zip(rows.tolist(), texts, strict=True)
    for system, pairs in replies.items():
        predictions = as_predictions(data, "test", pairs)
        record_system(folder, system, predictions, score_predictions(predictions, data.training_responses))
