"""The stages that compute the optional metrics, which may be slow or cost money, and score conversations."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import cache, partial

from datamodules.audit.judges import JudgeData, subsets_changed_by_judge
from evaluation.conversations.catalogue import conversation_metrics, score_names
from evaluation.conversations.conversation import Conversation, read_conversations
from evaluation.conversations.metric import ConversationMetric, Conversations
from evaluation.metric import Metric, Seen
from evaluation.scores.subsets import DialogueCounts, TaskDialogues, by_task
from evaluation.statistics.per_dialogue import statistic_to_json
from evaluation.training_text import TrainingText
from retort.config.targets import imported
from retort.config.values import Values
from retort.run.folder import PEOPLE
from retort.run.publishing import STAGE_SCORES, Scores, StageScores
from retort.run.run import Run
from retort.run.score_record import ConversationScores, ConversationSetup, MetricDescription, short_hash
from retort.run.scoring import annotated
from retort.run.stage import Stage
from retort_core.files import text_hash

log = logging.getLogger(__name__)


def measure_stages(run: Run, systems: Iterable[str], metrics: Mapping[str, Metric]) -> Sequence[Stage]:
    """Return a stage for each system and configured metric. If none will run, `metrics` may be empty."""
    systems, scores = list(systems), conversation_scores(run.values)
    stages: list[Stage] = [
        Measure(name, system, metrics)
        for system in systems
        for name in run.values["metrics"]
        if scores.get(name) != name  # otherwise the metric scores only conversations
    ]
    has_people = run.has_conversations and run.values["conversations"]["openings"] is None
    for speaker in [*systems, PEOPLE] if has_people else systems:
        for metric in dict.fromkeys(scores.values()):
            names = [name for name in scores if scores[name] == metric]
            stages.append(MeasureConversations(metric, names, speaker, metrics))
    return stages


def conversation_scores(values: Values) -> dict[str, str | None]:
    """Return the `score_names` of a run's conversations, if it holds any."""
    if values["conversations"]["name"] == "none":
        return {}
    return score_names({name: imported(values, f"metrics.{name}") for name in values["metrics"]})


class _MeasuringStage(Stage):
    """A stage whose result is the scores that it publishes.

    Args:
        metric: The name of the configured metric that the stage computes, or None for built-in metrics.
        system: The system that is scored.
        metrics: The configured metrics by name.
    """

    def __init__(self, metric: str | None, system: str, metrics: Mapping[str, Metric]) -> None:
        self.metric, self.system, self.metrics = metric, system, metrics
        self.settings = [f"metrics.{metric}"] if metric else []

    def publish(self, run: Run, scores: Scores) -> None:
        scores.stage_scores = STAGE_SCORES.validate_python(run.result(self.name))


class Measure(_MeasuringStage):
    """Scores one system's replies under one metric."""

    splits = ("test", "references")
    revision = 2
    metric: str

    def __init__(self, metric: str, system: str, metrics: Mapping[str, Metric]) -> None:
        super().__init__(metric, system, metrics)
        self.name, self.needs = f"measure {metric} {system}", [f"test {system}"]

    def file_hashes(self, run: Run) -> dict[str, str | None]:
        hashes = super().file_hashes(run)
        if self.metric in self.metrics:
            hashes[f"metrics.{self.metric}"] = text_hash(str(self.metrics[self.metric].identity))
        return hashes

    def run(self, run: Run) -> Values:
        name, metric = self.metric, self.metrics[self.metric]
        log.info("Measuring %s for %s.", name, self.system)
        predictions = annotated(run.predictions(self.system), run)
        metric.prepare(predictions)
        seen = run.cached(_cached_seen_by_judge)(metric.judge_data) if metric.judge_data else None
        stage_scores = StageScores()
        for task, replies in by_task(predictions).items():
            counts = DialogueCounts.of(replies, {name: metric})
            if name in counts.statistics:
                task_scores = stage_scores.about(self.system, task)
                task_scores.statistics[name] = statistic_to_json(counts.statistics[name])
                task_scores.scores = counts.subset_scores(TaskDialogues.of(replies, {name: seen or {}}))
        description = asdict(MetricDescription.of(metric)) | {"settings": run.values["metrics"][name]}
        stage_scores.describe(name, description if seen is None else description | {"seen": seen})
        if isinstance(metric, ConversationMetric) and not metric.scores_replies():
            stage_scores.notes.append(f"{name} scores only conversations. Add conversations=self.")
        return asdict(stage_scores)


class MeasureConversations(_MeasuringStage):
    """Scores one system's conversations under one configured metric, or under all built-in metrics.

    `scores` holds the names of the scores that the stage computes.
    """

    def __init__(
        self, metric: str | None, scores: Sequence[str], system: str, metrics: Mapping[str, Metric]
    ) -> None:
        super().__init__(metric, system, metrics)
        self.name = f"measure {scores[0] if metric else 'built-in scores'} in conversations of {system}"
        self.needs, self.publishes, self.splits = [f"converse {system}"], scores, ("train",)

    def _scoring_metrics(self) -> dict[str, ConversationMetric]:
        configured = conversation_metrics(self.metrics)
        return {name: configured[name] for name in self.publishes}

    def file_hashes(self, run: Run) -> dict[str, str | None]:
        hashes = super().file_hashes(run)
        if self.metric in self.metrics:
            for name, metric in self._scoring_metrics().items():
                hashes[f"metrics.{self.metric}.{name}"] = text_hash(str(metric.identity))
        return hashes

    def run(self, run: Run) -> Values:
        if self.metric:
            log.info("Measuring %s for %s.", self.publishes[0], self.system)
        tasks: dict[str, list[Conversation]] = {}
        for conversation in read_conversations(run.folder.conversations(self.system)):
            tasks.setdefault(conversation.task, []).append(conversation)
        stage_scores, partner = StageScores(), run.result(self.needs[0])["partner"]
        judge_data = self.metrics[self.metric].judge_data if self.metric else None
        seen_dialogues = run.cached(_cached_seen_by_judge)(judge_data) if judge_data else {}
        for task, of_task in tasks.items():
            conversations = Conversations(of_task, run.cached(training_text))
            seen = {
                position: seen_dialogues[conversation.dialogue]
                for position, conversation in enumerate(conversations)
                if conversation.dialogue is not None and conversation.dialogue in seen_dialogues
            }
            scores = self._scores(conversations, _setup(conversations, partner), seen, stage_scores)
            stage_scores.about(self.system, task).conversations = scores
        return asdict(stage_scores)

    def _scores(
        self,
        conversations: Conversations,
        setup: ConversationSetup,
        seen: dict[int, str],
        stage_scores: StageScores,
    ) -> ConversationScores:
        """Score one task's conversations, and add the metrics' descriptions and notes to `stage_scores`.

        `seen` is like the result of `_seen_by_judge`, but its keys are the conversations' positions.
        """
        descriptions, values, by_turn, turn_titles = {}, {}, {}, {}
        for name, metric in self._scoring_metrics().items():
            if self.system == PEOPLE and metric.needs_equal_lengths:
                continue
            if not metric.applies_to_conversations(conversations):
                continue
            values[name], turn_means = metric.measure(conversations, not_plotted=seen)
            if turn_means:
                by_turn[name], turn_titles[name] = turn_means, metric.turn_title or metric.title
            # A metric may have another formula for single replies, but a score of conversations is a mean.
            description = asdict(MetricDescription.of(metric)) | {"is_mean": True}
            stage_scores.describe(name, description)
            descriptions[name] = MetricDescription.in_summary(description)
            if ungraded := values[name].count(None):
                stage_scores.notes.append(
                    f"{name} could not score {ungraded:,} of {self.system}'s {len(conversations):,} "
                    f"{conversations[0].task} conversations. Its score excludes those."
                )
            if seen:
                stage_scores.notes.append(
                    f"The judge of {name} may have been trained on the dialogues behind {len(seen):,} of the "
                    f"{len(conversations):,} {conversations[0].task} conversations, or on paraphrases of "
                    "them. Tables and plots exclude those conversations from that score."
                )
        seen_by_metric = dict.fromkeys(values, seen) if seen else {}
        return ConversationScores(setup, descriptions, values, by_turn, turn_titles, seen_by_metric)


def _setup(conversations: Conversations, partner: str | None) -> ConversationSetup:
    return ConversationSetup(
        count=len(conversations),
        turns=max(len(conversation.replies) for conversation in conversations),
        openings=short_hash(conversation.messages[: conversation.opening] for conversation in conversations),
        are_novel=all(conversation.dialogue is not None for conversation in conversations),
        partner=partner,
    )


def training_text(run: Run) -> TrainingText | None:
    """Return the training split's text, or None for a copy of a run that lacks its corpus."""
    return TrainingText(run.divided.training_text()) if run.has_corpus else None


def _cached_seen_by_judge(run: Run) -> Callable[[JudgeData], Seen]:
    """Return `_seen_by_judge` with a cache, since every system has the same test dialogues."""
    return cache(partial(_seen_by_judge, run))


def _seen_by_judge(run: Run, judge_data: JudgeData) -> Seen:
    """Find the test dialogues that a learned metric (a judge) may have been trained on.

    The result maps each such dialogue to its subset for this metric: `leaked` for a near copy of the
    judge's training data, or `clean` (and so not novel) for a paraphrase.
    """
    if run.has_corpus:
        return subsets_changed_by_judge(
            run.corpus, run.evaluated_split, judge_data, run.config.data.leak_threshold
        )
    # A copy of a run may lack its corpus. Then only the hashes of the judge's and the run's training data
    # can be compared. If they differ, no dialogue counts as novel.
    data = run.record["data"]
    if judge_data[0] == data["hashes"]["train"]:
        return {}
    return dict.fromkeys(map(str, range(data["dialogues"][run.evaluated_split])), "clean")
