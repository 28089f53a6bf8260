"""The notes below a run's scores, which say what the scores leave out or why they may mislead."""

from collections.abc import Iterable, Mapping
from typing import cast

from datamodules.settings import SPLIT_TITLES
from evaluation.counts import unknown_words_note
from evaluation.statistics.per_dialogue import Means, Sums, ratio, statistic_from_json
from retort.config.values import Values
from retort.run.publishing import StageScores
from retort.run.run import Run
from retort.run.score_record import ScoreRecord
from retort.run.score_warnings import TUNED_ON_VALIDATION, is_scored_on_tuning_data


def score_notes(
    run: Run, records: Mapping[str, ScoreRecord], published: Iterable[StageScores], summary: Values
) -> list[str]:
    """Return the notes that a run's score records carry. `summary` is the content of metrics.json."""
    # The corpus's notes are left out. They may quote its files, and a score record holds no corpus text.
    notes = [note for note in run.notes if note not in run.record["data"]["notes"]]
    notes += [note for stage_scores in published for note in stage_scores.notes]
    if tuned := [system for system in records if is_scored_on_tuning_data(run, system)]:
        notes.append(f"{', '.join(tuned)}: {TUNED_ON_VALIDATION}")
    notes += ungraded_notes(records).values()
    if unknown := summary.get("unknown_words"):
        by_system = ", ".join(f"{count:,} from {system}" for system, count in unknown.items())
        notes.append(unknown_words_note(by_system))
    for name, metric in summary.get("metrics", {}).items():
        if seen := metric.get("seen"):
            notes.append(
                f"{name} may have been trained on {len(seen):,} of the {SPLIT_TITLES[run.evaluated_split]} "
                "dialogues, or on paraphrases of them. Its scores on novel examples exclude those dialogues."
            )
    return list(dict.fromkeys(notes))


def ungraded_notes(records: Mapping[str, ScoreRecord]) -> dict[str, str]:
    """Return a note for each metric that could not score some replies."""
    lacking: dict[str, list[str]] = {}
    for system, record in records.items():
        for name in (name for name, description in record.metrics.items() if description.counts_replies):
            graded = total = 0
            for results in record.tasks.values():
                if content := results.packed_statistics.get(name):
                    sums = cast(Sums, statistic_from_json(content, ratio))
                    graded += round(sums.counts[:, 1].sum())
                    total += sum(
                        map(len, sums.values) if isinstance(sums, Means) else results.dialogues.sizes
                    )
            if graded < total:
                lacking.setdefault(name, []).append(f"{total - graded:,} of {total:,} replies from {system}")
    return {
        name: f"{name} could not score {', '.join(counts)}. Its scores exclude those replies."
        for name, counts in lacking.items()
    }
