"""Writing each system's predictions and scores to the run folder, the baselines' among them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from datamodules.divided import DividedCorpus
from datamodules.examples import Examples
from evaluation.baselines import BASELINES, Labels, Task, labelled_replies
from evaluation.catalogue import METRICS
from evaluation.metric import Metric
from evaluation.predictions import Prediction, read_predictions, write_predictions
from evaluation.protocols import is_first_rule, signature
from evaluation.significance import DialogueCounts
from evaluation.subsets import count_predictions, describe_references, score_subsets
from evaluation.training_text import TrainingText
from retort.config.values import Values
from retort.run.extra_metrics import describe_metric, write_counts
from retort.run.folder import SCORES_FORMAT, RunFolder
from retort_core.files import read_versioned_json, remove, write_json

Counts = Mapping[str, DialogueCounts]  # by task


def has_labelled_baselines(divided: DividedCorpus) -> bool:
    test = divided.examples["test"]
    return any(_labels(test, range(len(test)), divided.told_labels("test")))


def baseline_predictions(
    divided: DividedCorpus, system: str, seed: int, reads_labels: bool = True
) -> list[Prediction]:
    """A baseline is told the labels that the model is told, if the model reads any."""
    train, test, replies = divided.examples["train"], divided.examples["test"], []
    baseline = BASELINES[system]
    kinds = divided.told_labels("test") if reads_labels and baseline.reads_labels else []
    for name, rows in test.rows_by_task().items():
        known = train.rows_by_task()[name]
        task = Task(
            list(map(train.past, known)), list(map(train.response, known)), list(map(test.past, rows)), seed
        )
        if kinds:
            replies += labelled_replies(
                baseline, task, _labels(train, known, kinds), _labels(test, rows, kinds)
            )
        else:
            replies += baseline.replies(task)
    return predictions_of(divided, replies)


def _labels(examples: Examples, rows: Iterable[int], kinds: Collection[str]) -> list[Labels]:
    return [
        frozenset(
            (kind, own) for kind, own in examples.labels(row).items() if kind in kinds and own is not None
        )
        for row in rows
    ]


def predictions_of(divided: DividedCorpus, replies: list[str]) -> list[Prediction]:
    """From a reply to each test example."""
    return [
        Prediction(**own, prediction=reply)
        for own, reply in zip(divided.described("test"), replies, strict=True)
    ]


def with_novel_flags(predictions: list[Prediction], divided: DividedCorpus) -> list[Prediction]:
    novel = divided.corpus.in_subset("test", "novel")
    return [replace(row, novel=bool(novel[int(row.dialogue)])) for row in predictions]


@dataclass(frozen=True)
class Scoring:
    folder: RunFolder
    metrics: Mapping[str, Metric]
    extra: Values  # the settings of those that are not in every run

    def add_system(self, system: str, predictions: list[Prediction], counts: Counts) -> None:
        write_predictions(self.folder.predictions(system), predictions)
        self._measure_again()
        remove(self.folder.counts(system))
        content: Values = (
            self._content() if self.folder.metrics.exists() else {"format": SCORES_FORMAT, "systems": {}}
        )
        content["systems"][system] = score_subsets(predictions, counts)
        self._write(content | _described(predictions), {system: counts})

    def _measure_again(self) -> None:
        """The systems scored so far, if a metric's model or formula has changed since."""
        content = self._content() if self.folder.metrics.exists() else {}
        stored = content.get("metrics", {})
        changed = {
            name: self.metrics[name]
            for name, own in self.extra.items()
            if name in stored
            and stored[name]["identity"] != describe_metric(self.metrics[name], own)["identity"]
        }
        if changed:
            systems = {name: read_predictions(self.folder.predictions(name)) for name in content["systems"]}
            counts = {name: count_predictions(rows, None, changed) for name, rows in systems.items()}
            replace(self, extra={name: self.extra[name] for name in changed}).add_extra_scores(
                systems, counts
            )

    def score(self, systems: Mapping[str, list[Prediction]], divided: DividedCorpus) -> None:
        training = TrainingText(divided.training_text())
        for system, predictions in systems.items():
            self.add_system(system, predictions, count_predictions(predictions, training, self.metrics))

    def add_baselines(self, divided: DividedCorpus, seed: int, reads_labels: bool = True) -> None:
        self.score(
            {name: baseline_predictions(divided, name, seed, reads_labels) for name in BASELINES}, divided
        )
        labelled = reads_labels and has_labelled_baselines(divided)
        write_json(self.folder.metrics, self._content() | {"labelled_baselines": labelled})

    def add_context_use(self, by_task: Mapping[str, Any]) -> None:
        write_json(self.folder.metrics, self._content() | {"context": by_task})

    def add_extra_scores(self, systems: Mapping[str, list[Prediction]], counts: Mapping[str, Counts]) -> None:
        """To a finished run. Earlier scores of the same names go, from the tasks without new ones too."""
        content = self._content()
        for system, predictions in systems.items():
            for task, subsets in score_subsets(predictions, counts[system]).items():
                for subset, scores in subsets.items():
                    stored = content["systems"][system][task]
                    stored[subset] = {
                        name: own for name, own in stored[subset].items() if name not in self.extra
                    } | scores
        self._write(content, counts)

    @property
    def is_from_first_release(self) -> bool:
        return self.folder.metrics.exists() and is_first_rule(self._content()["signature"])

    def bring_up_to_date(self, divided: DividedCorpus, seed: int) -> None:
        """Score again what the first release scored, so that one file never holds both rules' scores."""
        content, training = self._content(), TrainingText(divided.training_text())
        paths = {
            name: path for name in content["systems"] if (path := self.folder.predictions(name)).exists()
        }
        systems = {name: with_novel_flags(read_predictions(path), divided) for name, path in paths.items()}
        earlier, content["systems"] = content["systems"], {}
        if systems.keys() & BASELINES:
            systems |= {name: baseline_predictions(divided, name, seed) for name in BASELINES}
            content["labelled_baselines"] = has_labelled_baselines(divided)
        for system, predictions in systems.items():
            write_predictions(self.folder.predictions(system), predictions)
            stored = earlier.get(system, {})
            content["systems"][system] = {
                task: {subset: stored.get(task, {}).get(subset, {}) | own for subset, own in subsets.items()}
                for task, subsets in score_subsets(
                    predictions, count_predictions(predictions, training, METRICS)
                ).items()
            }
            content |= _described(predictions)
        write_json(self.folder.metrics, content)

    def _content(self) -> Values:
        return read_versioned_json(self.folder.metrics, SCORES_FORMAT)

    def _write(self, content: Values, counts: Mapping[str, Counts]) -> None:
        if self.extra:
            described = {name: describe_metric(self.metrics[name], own) for name, own in self.extra.items()}
            content["metrics"] = content.get("metrics", {}) | described
            for system, own in counts.items():
                write_counts(self.folder, system, own, self.extra)
        if "bleurt" in self.extra:
            content["bleurt_model"] = self.metrics["bleurt"].identity
        write_json(self.folder.metrics, content)


def _described(predictions: list[Prediction]) -> Values:
    most = max(len(row.references) for row in predictions)
    return {"signature": signature(references=most), "references": describe_references(predictions)}
