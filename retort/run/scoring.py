"""Computing metrics.json and the score records from the predictions.

A score record holds one system's statistics for each test dialogue. Besides the built-in metrics, it holds
the scores that stages add ("publish"), such as perplexity.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

from evaluation.counts import count_with_unknown_words
from evaluation.predictions import Prediction
from evaluation.protocols import lasting_parts, signature
from evaluation.scores.baselines import BASELINES
from evaluation.scores.catalogue import METRICS
from evaluation.scores.published import ExperimentalSetup
from evaluation.scores.subsets import DialogueCounts, TaskDialogues, by_task, describe_references
from evaluation.statistics.per_dialogue import statistic_to_json
from evaluation.training_text import TrainingText
from retort.config.values import Values, merged
from retort.run.fingerprint import Fingerprint
from retort.run.folder import PEOPLE, REFERENCE_STAGE, SCORES_FORMAT
from retort.run.parents import with_parents
from retort.run.publishing import StageScores, SystemTaskScores, write_stage_scores
from retort.run.run import Run
from retort.run.score_notes import score_notes
from retort.run.score_record import ConversationScores, MetricDescription, ScoreRecord, TaskRecord, short_hash
from retort.run.score_warnings import data_warnings, repetition_warnings, validation_warnings
from retort.run.system import main_system
from retort_core.errors import UserError
from retort_core.files import content_hash, write_json


@dataclass(frozen=True)
class RunScores:
    """All the scores of a run.

    Attributes:
        summary: The content of metrics.json.
        records: The score record of each system.
        scores_by_stage: The scores published by each stage, by the stage's name.
    """

    summary: Values
    records: dict[str, ScoreRecord]
    scores_by_stage: dict[str, StageScores]

    def write(self, run: Run) -> None:
        folder = run.folder
        write_stage_scores(folder.scores_by_stage, self.scores_by_stage)
        write_json(folder.metrics, self.summary)
        # A record stores the hash of metrics.json, so that `stored_records` can tell when it is outdated.
        # Baseline records are shared between runs and store no hash, so they must be written first. After an
        # interruption, another record then still has the old hash, which marks the whole set as outdated.
        for system in self.records.keys() & BASELINES:
            self.records[system].write(folder.score_record(system))
        source = content_hash(folder.metrics)
        for system in self.records.keys() - BASELINES:
            replace(self.records[system], source=source).write(folder.score_record(system))


def stored_records(run: Run) -> dict[str, ScoreRecord] | None:
    """Return the records in the run's folder, unless one is missing or metrics.json has changed since."""
    files = {system: run.folder.score_record(system) for system in run.folder.read_scores()["systems"]}
    if not all(map(Path.is_file, files.values())):
        return None
    records = {system: ScoreRecord.read(file) for system, file in files.items()}
    sources = {record.source for system, record in records.items() if system not in BASELINES}
    return records if sources == {content_hash(run.folder.metrics)} else None


def score_run(
    run: Run,
    predictions: Mapping[str, list[Prediction]],
    scores_by_stage: dict[str, StageScores],
    previous_summary: Values,
    training: TrainingText | None,
) -> RunScores:
    """Score each system under the built-in metrics, and add the scores published by stages.

    Args:
        run: The run.
        predictions: Each system's predictions.
        scores_by_stage: The scores published by each stage.
        previous_summary: The content of metrics.json so far. Its scores are kept if the corpus is missing.
        training: The training text, or None if the corpus is missing.
    """
    published = list(scores_by_stage.values())
    summary = _summary(
        run.evaluated_split, predictions, published, previous_summary, has_corpus=training is not None
    )
    records = {}
    for system, rows in predictions.items():
        tasks = {}
        for task, replies in by_task(rows).items():
            parts = [
                stage_scores.systems[system][task]
                for stage_scores in published
                if task in stage_scores.systems.get(system, ())
            ]
            if training is None:
                parts.append(
                    _previous_built_in_scores(previous_summary["systems"].get(system, {}).get(task, {}))
                )
            tasks[task] = replace(
                _task_record(run, replies, parts, summary, training),
                conversations=_conversation_scores(published, system, task),
            )
        records[system] = _with_subset_scores(_system_record(run, system, tasks, summary))
    summary["systems"] = {
        system: {task: results.scores for task, results in record.tasks.items()}
        for system, record in records.items()
    }
    for task, results in records["model"].tasks.items():
        if results.conversations:
            for subset in summary["references"][task].keys() & results.conversations.setup.subsets:
                summary["references"][task][subset] |= results.conversations.people.get(subset, {})

    notes = score_notes(run, records, published, summary)
    model_hash = content_hash(run.folder.best_checkpoint) or _replies_hash(next(iter(records.values())))
    baselines = {name: records[name].shared_file for name in BASELINES if name in records}
    for system in records.keys() - BASELINES:
        records[system] = replace(
            records[system],
            earlier_data=run.record["data"]["hashes"].get("earlier"),
            is_main=system == main_system(records),
            seed=run.seed,
            model=model_hash,
            source=content_hash(run.folder.metrics),
            fingerprint=_system_fingerprint(run, system),
            notes=notes,
            warnings=[
                *validation_warnings(run, system),
                *data_warnings(run, system),
                *(warning for stage_scores in published for warning in stage_scores.warnings.get(system, ())),
                *repetition_warnings(predictions[system], run.evaluated_split),
            ],
            cost=_cost(run, system),
            baselines=baselines,
        )
    return RunScores(summary, records, scores_by_stage)


def _summary(
    split: str,
    predictions: Mapping[str, list[Prediction]],
    published: list[StageScores],
    previous: Values,
    has_corpus: bool,
) -> Values:
    """Return the content of metrics.json, except for the systems' scores."""
    summary: Values = reduce(
        merged, [stage_scores.summary for stage_scores in published], {"format": SCORES_FORMAT}
    )
    if split != "test":
        summary["split"] = split
    if "labelled_baselines" in previous:
        summary["labelled_baselines"] = previous["labelled_baselines"]
    examples = next(iter(predictions.values()))
    summary["signature"] = signature(references=max(len(row.references) for row in examples), split=split)
    if not has_corpus and lasting_parts(previous["signature"]) != lasting_parts(summary["signature"]):
        summary["signature"] = previous["signature"]  # the signature of the scores that are kept
    for system, rows in predictions.items():
        if count := count_with_unknown_words(row.prediction for row in rows):
            summary.setdefault("unknown_words", {})[system] = count
    return summary | {"references": describe_references(examples)}


def rescored_with_references(record: ScoreRecord, predictions: Iterable[Prediction]) -> ScoreRecord:
    """Return the record, rescored against the references that `predictions` carry.

    `predictions` must hold the replies that the record was computed from. Only the extra references differ.
    Tasks that have no reply in `predictions` keep their scores.
    """
    tasks = {}
    for task, replies in by_task(predictions).items():
        statistics = record.tasks[task].packed_statistics | _packed(DialogueCounts.of(replies))
        tasks[task] = replace(
            record.tasks[task],
            responses=_references_hash(replies),
            statistics=_without_duplicates(statistics),
        )
    return _with_subset_scores(replace(record, tasks=record.tasks | tasks))


def annotated(predictions: list[Prediction], run: Run) -> list[Prediction]:
    """Give predictions the corpus's current leak flags, extra references, chat roles, groups and labels."""
    if not run.has_corpus:
        return predictions
    keys = ("leaked", "novel", "other_references", "messages", "group", "labels")
    examples = {(example["task"], example["id"]): example for example in run.divided.described("test")}
    if missing := [row for row in predictions if (row.task, row.id) not in examples]:
        raise UserError(
            f"The run is damaged: it has a reply to {missing[0].id} of {missing[0].task}, "
            "which is not a test example."
        )
    return [replace(row, **{key: examples[row.task, row.id][key] for key in keys}) for row in predictions]


def _previous_built_in_scores(previous: Values) -> SystemTaskScores:
    """Return the previous built-in scores, since some cannot be recomputed without the training text."""
    return SystemTaskScores(
        scores={
            subset: {name: score for name, score in scores.items() if name == "n" or name in METRICS}
            for subset, scores in previous.items()
        }
    )


def _task_record(
    run: Run,
    replies: list[Prediction],
    published: list[SystemTaskScores],
    summary: Values,
    training: TrainingText | None,
) -> TaskRecord:
    """Return a task's statistics and stages' scores. `_with_subset_scores` adds the other scores."""
    # `seen` lists the test dialogues that a learned metric may have been trained on.
    seen = {name: metric["seen"] for name, metric in summary.get("metrics", {}).items() if metric.get("seen")}
    dialogues = TaskDialogues.of(replies, seen)
    statistics = _packed(DialogueCounts.of(replies, METRICS, training))
    diagnostics: Values = {"distinct_replies": len({row.prediction for row in replies})}
    scores: Values = {}
    for part in published:
        if duplicates := statistics.keys() & part.statistics:
            raise UserError(f"Two stages publish the score {min(duplicates)} for one system. Rename one.")
        statistics |= part.statistics
        diagnostics |= part.diagnostics
        for subset, given in part.scores.items():
            # A newer leak audit may have moved dialogues between subsets, which outdates a stored score.
            if given.get("n") == dialogues.examples_in(subset):
                scores[subset] = scores.get(subset, {}) | given
    return TaskRecord(
        short_hash(row.context for row in replies),
        _references_hash(replies),
        dialogues,
        _setup_for_papers(run, len(replies)),
        scores,
        _without_duplicates(statistics),
        diagnostics,
    )


def _conversation_scores(published: list[StageScores], system: str, task: str) -> ConversationScores | None:
    """Merge what the stages have published about one system's conversations on one task."""

    def parts(speaker: str) -> list[ConversationScores]:
        of_task = (stage_scores.systems.get(speaker, {}).get(task) for stage_scores in published)
        return [scores.conversations for scores in of_task if scores and scores.conversations]

    if not (of_system := parts(system)):
        return None
    return ConversationScores(
        of_system[0].setup,
        metrics={name: metric for part in of_system for name, metric in part.metrics.items()},
        values={name: values for part in of_system for name, values in part.values.items()},
        by_turn={name: means for part in of_system for name, means in part.by_turn.items()},
        turn_titles={name: title for part in of_system for name, title in part.turn_titles.items()},
        seen={name: seen for part in of_system for name, seen in part.seen.items()},
        people={
            subset: {name: mean for part in parts(PEOPLE) for name, mean in part.means(subset).items()}
            for subset in of_system[0].setup.subsets
        },
    )


def _packed(counts: DialogueCounts) -> dict[str, Values]:
    return {name: statistic_to_json(statistic) for name, statistic in counts.statistics.items()}


def _without_duplicates(statistics: Mapping[str, Values]) -> list[Values]:
    """Store equal statistics once, since BLEU and F1 are formulas over the same counts."""
    distinct: list[Values] = []
    for content in statistics.values():
        if content not in distinct:
            distinct.append(content)
    return [
        content | {"metrics": [name for name in statistics if statistics[name] == content]}
        for content in distinct
    ]


def _references_hash(examples: Iterable[Prediction]) -> str:
    return short_hash((row.id, row.references) for row in examples)


def _replies_hash(record: ScoreRecord) -> str:
    return short_hash(results.replies for results in record.tasks.values())


def _setup_for_papers(run: Run, examples: int) -> ExperimentalSetup | None:
    """Describe the test setup, for finding comparable figures in papers. Return None if it is nonstandard."""
    settings, data = run.values["data"], run.record["data"]
    if run.evaluated_split != "test":
        return None
    if settings["limit"] or settings["dedupe"] or settings["test_examples"] or data.get("added_dialogues"):
        return None
    return ExperimentalSetup(
        settings["name"], settings["tasks"], settings["turns"], data["dialogues"]["test"], examples
    )


def _system_record(run: Run, system: str, tasks: dict[str, TaskRecord], summary: Values) -> ScoreRecord:
    """Return a system's basic record. `score_run` adds the seed, cost and so on, except for baselines."""
    measured = {name for results in tasks.values() for name in results.packed_statistics}
    measured.update(name for results in tasks.values() for name in results.scores.get("all", ()))
    metrics = {}
    for results in tasks.values():
        if results.conversations and (duplicates := measured.intersection(results.conversations.metrics)):
            raise UserError(f"A score of replies and one of conversations are both named {min(duplicates)}.")
    for name, description in summary.get("metrics", {}).items():
        if name in measured:
            metrics[name] = MetricDescription.in_summary(description)
    reads_labels = system in BASELINES and BASELINES[system].reads_labels
    return ScoreRecord(
        run.values["data"]["name"],
        system,
        lasting_parts(summary["signature"]),
        metrics,
        tasks,
        corpus_hash=Fingerprint.recorded(run.record).files.get("data.root"),
        training_data=run.record["data"]["hashes"]["train"],
        knows_labels=reads_labels and summary.get("labelled_baselines", False),
    )


def _with_subset_scores(record: ScoreRecord) -> ScoreRecord:
    """Compute each subset's scores from the statistics. A score without statistics is kept unchanged."""
    order, tasks = ["n", *record.described({})], {}
    for task, results in record.tasks.items():
        scores = {}
        for subset, counted in record.counts(task, {}).subset_scores(results.dialogues).items():
            all_scores = results.scores.get(subset, {}) | counted
            scores[subset] = {name: all_scores[name] for name in order if name in all_scores}
            if results.conversations and subset in results.conversations.setup.subsets:
                scores[subset] |= results.conversations.means(subset)
        tasks[task] = replace(results, scores=scores)
    return replace(record, tasks=tasks)


def _system_fingerprint(run: Run, system: str) -> Fingerprint:
    recorded = with_parents(Fingerprint.recorded(run.record, f"test {system}"), run.folder)
    if "fixed_cuts" not in run.record:
        return recorded
    # The saved key `fixed_cuts` means that the model was trained with an earlier release's rule for
    # truncating ("cutting") inputs at fixed lengths. No setting shows that, so the key is added to the
    # fingerprint. Otherwise the run would be pooled with newer runs as another seed.
    return Fingerprint.merged([recorded, Fingerprint.of({"fixed_cuts": True}, ["fixed_cuts"])])


def _cost(run: Run, system: str) -> dict[str, int | float]:
    """Return the run's time and disk use. `training` and `replying` also count cached stages' seconds."""
    seconds = {name: entry.get("seconds", 0) for name, entry in run.stages.items()}
    phases = run.record.get("training", {}).values()
    needed = run.stage_and_needs(f"test {system}") - {"prepare", "fit"}
    parts = [part for part in run.folder.contents if part != run.folder.logs]  # logs are still growing
    files = [path for part in parts for path in (part, *part.rglob("*")) if path.is_file()]
    return {
        "training": sum(phase["seconds"] for phase in phases),
        "epochs": sum(phase["epochs"] for phase in phases),
        "devices": max((phase["devices"] for phase in phases), default=1),
        "replying": sum(seconds.get(name, 0) for name in sorted(needed)),
        "after_training": sum(seconds[name] for name in seconds if name not in ("fit", REFERENCE_STAGE)),
        "bytes": sum(path.stat().st_size for path in files),
    }
