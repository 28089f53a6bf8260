"""The copies of its runs' score records that a study keeps in `scores/`, and makes its tables from.

A score record holds the statistics of one system (the model, the model with kNN, or a baseline) for each test
dialogue, without any text.
"""

from dataclasses import replace
from pathlib import Path

from retort.run.fingerprint import Fingerprint
from retort.run.migrations.kept_scores import migrated_baseline, migrated_record
from retort.run.results import Results
from retort.run.score_record import ScoreRecord, reading_compressed
from retort_core.errors import UserError


def keep_record(
    results: Results, system: str, path: Path, folder: Path | None, run_fingerprint: Fingerprint
) -> None:
    """Copy the system's record to `path`, and its baselines' records to the study's shared `folder`.

    If `folder` is None, the baselines are left out.
    """
    record = results.records[system]
    if folder is None:
        record = replace(record, baselines={})
    else:
        for name in missing_baselines(record, folder):
            results.records[name].write(folder / record.baselines[name])
    replace(record, run_fingerprint=run_fingerprint).write(path)


def keep_divergence(corpus: str, system: str, path: Path, run_fingerprint: Fingerprint) -> None:
    """Write a record with no scores, to mark a run of a hyperparameter search whose training diverged."""
    ScoreRecord(corpus, system, [], {}, tasks={}, run_fingerprint=run_fingerprint).write(path)


def read_kept(path: Path) -> ScoreRecord:
    with reading_compressed(path) as content:
        return migrated_record(content)


def missing_baselines(record: ScoreRecord, folder: Path) -> list[str]:
    return [name for name, file in record.baselines.items() if not (folder / file).exists()]


def kept_baselines(record: ScoreRecord, folder: Path) -> dict[str, ScoreRecord]:
    """Read the records of the baselines that used the same training data as `record`'s run, by name."""
    baselines = {}
    for name, file in record.baselines.items():
        if not (folder / file).exists():
            raise UserError(
                f"{folder / file} is missing. Copy the whole scores/ folder from the machine on which the "
                "study's rows ran."
            )
        with reading_compressed(folder / file) as content:
            baselines[name] = migrated_baseline(content, name, record)
    return baselines
