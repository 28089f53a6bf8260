"""Writing each system's predictions and scores to the run folder, the baselines' among them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datamodules.datamodule import DialogueData
from evaluation.baselines import BASELINES, Task
from evaluation.metric import Metric
from evaluation.metrics import signature
from evaluation.predictions import Prediction, write_predictions
from evaluation.significance import DialogueCounts
from evaluation.subsets import count_predictions, describe_references, score_subsets
from lightning_modules.callbacks.scores import as_predictions
from retort.config.values import Values
from retort.run.extra_metrics import describe_metric, write_counts
from retort.run.folder import SCORES_FORMAT, RunFolder
from retort_core.files import read_versioned_json, write_json


@dataclass(frozen=True)
class Results:
    folder: RunFolder
    metrics: Mapping[str, Metric]
    extra: Values  # the config's `metrics` group

    def add_system(
        self, system: str, predictions: list[Prediction], counts: Mapping[str, DialogueCounts]
    ) -> None:
        write_predictions(self.folder.predictions(system), predictions)
        if self.folder.metrics.exists():
            content = read_versioned_json(self.folder.metrics, SCORES_FORMAT)
        else:
            references = describe_references(predictions)
            content = {
                "format": SCORES_FORMAT,
                "signature": signature(),
                "systems": {},
                "references": references,
            }
        if self.extra:
            content["metrics"] = {
                name: describe_metric(self.metrics[name], own) for name, own in self.extra.items()
            }
            write_counts(self.folder, system, counts, self.extra)
        content["systems"][system] = score_subsets(predictions, counts)
        write_json(self.folder.metrics, content)

    def add_context_use(self, by_task: Mapping[str, Any]) -> None:
        path = self.folder.metrics
        write_json(path, read_versioned_json(path, SCORES_FORMAT) | {"context": by_task})

    def add_baselines(self, data: DialogueData) -> None:
        train, test = data.examples["train"], data.examples["test"]
        replies: dict[str, list[tuple[int, str]]] = {name: [] for name in BASELINES}
        for name, rows in test.rows_by_task().items():
            known = train.rows_by_task()[name]
            task = Task(
                list(map(train.past, known)),
                list(map(train.response, known)),
                list(map(test.past, rows)),
                data.seed,
            )
            for system, baseline in BASELINES.items():
                replies[system] += zip(rows.tolist(), baseline.replies(task), strict=True)
        for system, pairs in replies.items():
            predictions = as_predictions(data, "test", pairs)
            self.add_system(
                system, predictions, count_predictions(predictions, data.training_responses, self.metrics)
            )
