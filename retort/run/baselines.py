"""The baselines (`copy`, `parrot`, `random` and `constant`) behind the same `System` interface as a model."""

from collections.abc import Sequence

from datamodules.queries import Query
from datamodules.settings import Task
from evaluation.scores import baselines
from lightning_modules.inference.reranker import Candidate
from retort.run.run import Run
from retort.run.system import System


class Baseline(System):
    """The baseline called `name`. It receives the same topic, act and emotion labels as the model."""

    settings = ("seed",)
    splits = ("train",)

    def __init__(self) -> None:
        self._training: dict[str, baselines.TrainingExamples] = {}  # by task, since a chat asks at every turn

    @property
    def needs(self) -> list[str]:  # type: ignore[override]
        """A baseline needs fit, if the run has a model: the tokenizer determines whether labels are used."""
        return ["fit"] if self.run.has_model else []

    def candidates(self, queries: Sequence[Query], n: int) -> list[list[Candidate]]:
        baseline, train = baselines.BASELINES[self.name], self.run.examples["train"]
        task_name = queries[0].task
        rows = train.rows_by_task()[Task.parse(task_name)]
        if task_name not in self._training:
            self._training[task_name] = baselines.TrainingExamples(
                list(map(train.utterances, rows)), list(map(train.response, rows))
            )
        contexts = [query.utterances for query in queries]
        # In a chat, where queries have no id, vary the seed so that each turn gets a new random reply.
        seed = self.run.config.seed + (queries[0].number if queries[0].id is None else 0)
        task = baselines.Task(self._training[task_name], contexts, seed)
        kinds = {kind for query in queries for kind in query.labels} if baseline.reads_labels else set()
        if not kinds:
            return [[Candidate(reply)] for reply in baseline.replies(task)]
        train_labels = [
            frozenset((kind, label) for kind in kinds if (label := train.labels(row)[kind]) is not None)
            for row in rows
        ]
        query_labels = [frozenset(query.labels.items()) for query in queries]
        return [
            [Candidate(reply)]
            for reply in baselines.labelled_replies(baseline, task, train_labels, query_labels)
        ]


def baseline_of(run: Run, name: str) -> Baseline:
    """Return one of the run's baselines, without importing any code that the run names."""
    baseline = Baseline()
    baseline.run, baseline.name = run, name
    return baseline
