"""How a stage adds ("publishes") its scores to metrics.json and to the score records.

A score record holds one system's statistics for each test dialogue. Tables and significance tests are
computed from it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from numbers import Real
from pathlib import Path

from pydantic import TypeAdapter

from evaluation.metric import Metric
from evaluation.predictions import Prediction
from evaluation.scores.catalogue import METRICS
from evaluation.scores.perplexity import LIKELIHOODS
from evaluation.statistics.per_dialogue import Means, statistic_to_json
from retort.config.values import Values
from retort.run.score_record import (
    RECORD_FORMAT,
    MetricDescription,
    OptionalConversationScores,
    ScoreWarning,
    SubsetScores,
    reading_compressed,
    short_hash,
    write_compressed,
)
from retort_core.errors import UserError, require, require_choice


@dataclass
class SystemTaskScores:
    """The scores that one stage publishes for one system on one task.

    Attributes:
        statistics: The statistics for each dialogue, by metric, as `statistic_to_json` returns them.
        scores: The final scores by subset and metric. They are used when recomputing a score from
            `statistics` would need custom code that is not loaded.
        diagnostics: Numbers that get no column in a table.
        conversations: The scores of the system's whole conversations.
    """

    statistics: dict[str, Values] = field(default_factory=dict)
    scores: SubsetScores = field(default_factory=dict)
    diagnostics: Values = field(default_factory=dict)
    conversations: OptionalConversationScores = None


@dataclass
class StageScores:
    """Everything that one stage publishes.

    Attributes:
        summary: Entries for metrics.json. The entry `metrics` describes each new metric.
        systems: The statistics by system and task.
        warnings: The warnings, by system.
        notes: Sentences for a reader of the run's scores.
    """

    summary: Values = field(default_factory=dict)
    systems: dict[str, dict[str, SystemTaskScores]] = field(default_factory=dict)
    warnings: dict[str, list[ScoreWarning]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def about(self, system: str, task: str) -> SystemTaskScores:
        """Return the entry for this system and task, creating it if necessary."""
        return self.systems.setdefault(system, {}).setdefault(task, SystemTaskScores())

    def describe(self, metric: str, description: Values) -> None:
        """Record a metric's title, direction and other properties for metrics.json."""
        self.summary.setdefault("metrics", {})[metric] = description


STAGE_SCORES = TypeAdapter(StageScores)
_BY_STAGE = TypeAdapter(dict[str, StageScores])


class Scores:
    """The collector that `Stage.publish` adds its scores and warnings to.

    Attributes:
        predictions: Each system's `Prediction` for each test example, baselines included.
    """

    def __init__(self, predictions: Mapping[str, list[Prediction]]) -> None:
        self.predictions, self.stage_scores = predictions, StageScores()

    def add(
        self,
        name: str,
        system: str,
        values: Sequence[float | None],
        rows: Sequence[int] | None = None,
        *,
        title: str | None = None,
        higher_is_better: bool | None = True,
        value_range: tuple[float, float] = (-math.inf, math.inf),
    ) -> None:
        """Publish a score. Tables show the mean of `values` in each task and subset.

        Args:
            name: The score's name in metrics.json, in `--metrics` and in a study's claims.
            system: The system that was scored, such as `model` or `copy`.
            values: A finite number for each test example, or None for an example that could not be scored.
            rows: The indices of the test examples that `values` covers, if it covers only a sample. All
                systems need the same sample. To score a whole dialogue, list one of its examples.
            title: The column heading in tables. The default is `name`.
            higher_is_better: Whether a higher score is better. Use None for a descriptive statistic.
            value_range: The lowest and the highest possible value.
        """
        is_valid_name = name.isidentifier() and name not in (*METRICS, *LIKELIHOODS, "n")
        require(is_valid_name, "A published score's name", name, "an identifier that no built-in score uses")
        require_choice(f"The system of the score {name}", system, self.predictions)
        examples = self.predictions[system]
        rows = range(len(examples)) if rows is None else list(map(int, rows))
        by_row = _checked_values(name, values, rows, len(examples), value_range)

        metric = Metric()
        metric.title = title or name
        metric.higher_is_better, metric.value_range = higher_is_better, value_range
        # Two scores are compared only if their `identity` is equal, so both must use the same sample.
        metric.identity = f"the sample {short_hash(sorted(rows))}" if len(rows) < len(examples) else None
        description = asdict(MetricDescription.of(metric))
        if self.stage_scores.summary.get("metrics", {}).get(name, description) != description:
            raise UserError(f"The score {name} needs the same rows and options for every system.")
        self.stage_scores.describe(name, description)

        tasks: dict[str, dict[str, list[float | None]]] = {}
        for row, example in enumerate(examples):
            dialogue_values = tasks.setdefault(example.task, {}).setdefault(example.dialogue, [])
            if row in by_row:
                dialogue_values.append(by_row[row])
        for task, dialogues in tasks.items():
            if any(dialogues.values()):
                statistics = statistic_to_json(Means.of(list(dialogues.values())))
                self.stage_scores.about(system, task).statistics[name] = statistics

    def warn(self, kind: str, system: str, text: str, task: str | None = None) -> None:
        """Publish a warning about a system. A study shows it beside the verdicts on that system's claims.

        Args:
            kind: A short name for this kind of warning.
            system: The system that the warning is about.
            text: A sentence for the reader. Score records store it, so it should not quote any dialogue.
            task: The task that the warning is about. The default is every task.
        """
        require_choice(f"The system of the warning {kind}", system, self.predictions)
        self.stage_scores.warnings.setdefault(system, []).append(ScoreWarning(kind, text, task))


def _checked_values(
    name: str,
    values: Sequence[float | None],
    rows: Sequence[int],
    examples: int,
    value_range: tuple[float, float],
) -> dict[int, float | None]:
    """Validate a score's values, and return them by example number."""
    if len(set(rows).intersection(range(examples))) != len(rows):
        raise UserError(f"The rows of the score {name} must be distinct numbers from 0 to {examples - 1}.")
    require(len(values) == len(rows), f"The number of values of {name}", len(values), f"{len(rows):,}")
    lowest, highest = value_range
    for value in values:
        is_number = isinstance(value, Real) and math.isfinite(value) and lowest <= float(value) <= highest
        rule = f"None or a finite number from {lowest} to {highest}"
        require(value is None or is_number, f"Each value of {name}", value, rule)
    return dict(zip(rows, values, strict=True))


def write_stage_scores(path: Path, scores_by_stage: dict[str, StageScores]) -> None:
    """Store each stage's scores, so that the run can be rescored without the stages' code."""
    write_compressed(
        path, b'{"format":%d,"stages":%b}' % (RECORD_FORMAT, _BY_STAGE.dump_json(scores_by_stage))
    )


def read_stage_scores(path: Path) -> dict[str, StageScores]:
    with reading_compressed(path) as content:
        return _BY_STAGE.validate_python(content["stages"])
