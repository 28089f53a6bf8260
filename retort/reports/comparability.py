"""The checks that score records must pass before they share a table.

A score record holds one system's statistics for each test dialogue. An entry is a row of the table. Its seeds
are its runs, which should differ only in their training seed.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

from retort.reports.entries import Entry, ScoredRun
from retort.run.fingerprint import Fingerprint
from retort.run.score_record import MetricDescription
from retort_core.errors import UserError


def require_comparable(entries: Sequence[Entry]) -> None:
    """Refuse records that were tested or scored differently, and seeds that were trained differently."""
    runs = [run for entry in entries for run in entry.runs]
    require_same_split({run.record.split: run.path for run in runs})
    for run in runs:
        _require_same_signature(runs[0], run)
        _require_same_examples(runs[0], run, entries[0].task)
    require_same_metrics([(run.path, run.record.metrics) for run in runs])
    for entry in entries:
        require_same_training_data(entry.runs, f"they are not seeds of {entry.label}")
        _require_same_files(entry)


def require_same_split(run_by_split: Mapping[str, Path]) -> None:
    """Refuse a mix of validation and test scores. `run_by_split` has one run for each evaluated split."""
    if len(run_by_split) > 1:
        raise UserError(
            f"{run_by_split['valid']} has validation scores and {run_by_split['test']} has test scores, so "
            "they cannot be compared. Give one of them to `retort eval` with the other's data.evaluate_on."
        )


def require_same_training_data(runs: Sequence[ScoredRun], consequence: str) -> None:
    """Refuse runs that should have trained on the same data, but did not. The error ends in `consequence`."""
    for run, other in combinations(runs, 2):
        first, second = run.record, other.record
        # Score records from release 0.4.0 have only the hash of the whole corpus.
        if first.training_data and second.training_data:
            hashes = {first.training_data, second.training_data}
        else:
            hashes = set(filter(None, [first.corpus_hash, second.corpus_hash]))
        if len(hashes) > 1:
            raise UserError(
                f"{run.path} and {other.path} come from different training data, so {consequence}. "
                "Delete the one that is out of date, and run it again."
            )


def _require_same_files(entry: Entry) -> None:
    """Refuse seeds that read files with different content, such as different pretrained weights."""
    for first, second in combinations(entry.runs, 2):
        files, other_files = (Fingerprint(files=run.record.fingerprint.files) for run in (first, second))
        if not files.is_same_method(other_files):
            raise UserError(
                f"{first.path} and {second.path} differ in {', '.join(files.differences(other_files))}, so "
                f"they are not seeds of {entry.label}. Delete the one that is out of date, and run it again."
            )


def _require_same_signature(run: ScoredRun, other: ScoredRun) -> None:
    """Refuse records whose signatures differ. As in sacreBLEU, a signature says how scores were computed."""
    first, second = run.record.signature, other.record.signature
    if first != second:
        raise UserError(
            f"{run.path} and {other.path} were scored differently: their signatures have "
            f"{_parts_only_in(first, second)} against {_parts_only_in(second, first)}. "
            "Test one of them again with `retort eval`."
        )


def _parts_only_in(signature: Sequence[str], other: Sequence[str]) -> str:
    return "|".join(part for part in signature if part not in other) or "nothing"


def _require_same_examples(run: ScoredRun, other: ScoredRun, task: str) -> None:
    first, second = run.record.tasks[task], other.record.tasks[task]
    if (first.contexts, first.responses) != (second.contexts, second.responses):
        raise UserError(
            f"{run.path} and {other.path} were tested on different examples of {run.record.corpus} {task}, "
            "so they cannot be compared. Use the same test split, or give one run a different data.name."
        )


def require_same_metrics(runs: Sequence[tuple[Path, Mapping[str, MetricDescription]]]) -> None:
    """Refuse metrics that share a name but differ in their model or settings. Each run has its path."""
    first_seen: dict[str, tuple[Path, str | None]] = {}
    for path, metrics in runs:
        for name, description in metrics.items():
            other_path, identity = first_seen.setdefault(name, (path, description.identity))
            if description.identity != identity:
                raise UserError(
                    f"{description.title} comes from different models or settings in {other_path} and in "
                    f"{path}. Run `retort measure` again on both runs."
                )
