"""The steps of `retort agreement`: reading human ratings, correlating metrics with them, and the tables.

A set is a named group of rated replies or of rated conversations. Each set is correlated separately.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datamodules.example_files import Record
from evaluation.conversations.catalogue import conversation_metrics
from evaluation.conversations.metric import ConversationMetric
from evaluation.metric import Metric
from evaluation.ratings import scoring
from evaluation.ratings.agreement import RATERS, Correlation, Rated, agreement, predictions
from evaluation.ratings.conversation_agreement import MeanOverTurns, RatedConversation, conversation_agreement
from evaluation.ratings.live_folder import GradedConversation, LiveFolder
from evaluation.ratings.sheets import Key
from retort.reports.display import score_text
from retort.reports.layout import Grid, Line
from retort.reports.rated_conversations import holds_conversations, rated_conversations
from retort.reports.rated_replies import rated_replies, rated_sheets
from retort.reports.rating_records import read_rating_records
from retort_core.errors import UserError


@dataclass(frozen=True)
class SetAgreement:
    """How well each metric agrees with one set's ratings. The mappings' keys are the metrics' names."""

    name: str
    size: int
    unit: str  # what was rated: `replies` or `conversations`
    titles: Mapping[str, str]
    correlations: Mapping[str, Correlation]
    per_system: Mapping[str, Correlation] = field(default_factory=dict)

    def as_json(self) -> dict[str, dict[str, Any]]:
        results = {name: correlation._asdict() for name, correlation in self.correlations.items()}
        for name, correlation in self.per_system.items():
            results[name] |= {f"system_{key}": value for key, value in correlation._asdict().items()}
        return results

    def grids(self) -> list[Grid]:
        grids = [self._grid(f"{self.name}, {self.size:,} rated {self.unit}", self.unit, self.correlations)]
        if self.per_system:
            grids.append(self._grid(f"{self.name}, means per system", "systems", self.per_system))
        return grids

    def _grid(self, title: str, unit: str, correlations: Mapping[str, Correlation]) -> Grid:
        lines = [
            Line(
                [
                    self.titles.get(name, "One rater against the others"),
                    score_text(correlation.spearman) or "none",
                    "" if correlation.low is None else f"{correlation.low:z.2f} to {correlation.high:z.2f}",
                    f"{correlation.n:,}",
                ],
                starts_block=name == RATERS,
            )
            for name, correlation in correlations.items()
        ]
        return Grid(title, ["Metric", "Spearman", "95% CI", unit.capitalize()], lines)


@dataclass(frozen=True)
class RatedReplies:
    sets: dict[str, list[Rated]]

    def agreement(self, metrics: Mapping[str, Metric], requested: Collection[str]) -> list[SetAgreement]:
        """Correlate the metrics with each set. Each `requested` metric must score at least one reply."""
        rows = [row for rated in self.sets.values() for row in predictions(rated)]
        for metric in metrics.values():
            metric.prepare(rows)
        results = [
            SetAgreement(name, len(rated), "replies", _titles(metrics), agreement(rated, metrics))
            for name, rated in self.sets.items()
        ]
        for name in requested:
            _require_scores(results, [name], [row.task for row in rows])
        return results


@dataclass(frozen=True)
class RatedConversations:
    sets: dict[str, list[RatedConversation]]

    def agreement(self, metrics: Mapping[str, Metric], requested: Collection[str]) -> list[SetAgreement]:
        """Correlate the metrics with each set. Each `requested` metric must score at least one conversation.

        A metric of single replies is averaged over the system's turns, unless it is `costly`.
        """
        scores = conversation_metrics(metrics)
        for name, metric in metrics.items():
            if not metric.costly:
                scores.setdefault(name, MeanOverTurns(metric))
            elif not isinstance(metric, ConversationMetric):
                raise UserError(f"{name} is costly, so it is not run on each turn of a conversation.")
        conversations = [item.conversation for rated in self.sets.values() for item in rated]
        for metric in metrics.values():
            if isinstance(metric, ConversationMetric):
                metric.prepare_with_conversations([], conversations)
        titles = _titles(scores)
        results = [
            SetAgreement(name, len(rated), "conversations", titles, *conversation_agreement(rated, scores))
            for name, rated in self.sets.items()
        ]
        tasks = [conversation.task for conversation in conversations]
        for name in requested:
            score_names = [name]
            if isinstance(metric := metrics[name], ConversationMetric):
                score_names.append(metric.conversation_name(name))
            _require_scores(results, score_names, tasks)
        return results


def read_human_ratings(
    path: Path, task: str | None, named: Mapping[str, str]
) -> RatedReplies | RatedConversations:
    """Read a file of records, a folder of filled-in sheets, or the folder of `retort serve --rate`.

    Args:
        path: The file or folder.
        task: The languages of the rated text, such as `de-de`, in place of any recorded or guessed task.
        named: The user's names for a file's fields, by the fields' default names.
    """
    if path.is_dir():
        if named:
            raise UserError(f"--{min(named)} names a field in a file of records, but {path} is a folder.")
        return _read_folder(path, task)
    records = read_rating_records(path, named)
    if holds_conversations(records, named):
        return RatedConversations(rated_conversations(records, task, named))
    return RatedReplies(rated_replies(records, task, named))


def _read_folder(folder: Path, task: str | None) -> RatedReplies | RatedConversations:
    if (live := LiveFolder(folder)).setup_file.is_file():
        if not (file := folder / GradedConversation.file_name).is_file():
            raise UserError(f"{folder} holds no graded conversations.")
        return read_human_ratings(file, task or live.read_setup().task, {})
    key, sheets = Key.in_folder(folder), scoring.sheets_in(folder)
    if key.rates_conversations:
        records = [(str(folder), Record(record)) for record in scoring.rated_conversations(key, sheets)]
        return RatedConversations(rated_conversations(records, task, {}))
    return RatedReplies(rated_sheets(key, sheets, task))


def _titles(metrics: Mapping[str, Metric]) -> dict[str, str]:
    return {name: metric.title for name, metric in metrics.items()}


def _require_scores(results: list[SetAgreement], names: list[str], tasks: list[str]) -> None:
    """Refuse a metric that scored nothing.

    `names` holds the metric's name in the config, and then the name of its score of conversations, if any.
    """
    if not any(name in result.correlations for name in names for result in results):
        raise UserError(
            f"{names[0]} scores none of these {', '.join(dict.fromkeys(tasks))} {results[0].unit}. It may "
            "need references or another language (--task), or it may score only a whole corpus."
        )
