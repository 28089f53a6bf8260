"""Comparisons of run folders. This module groups the runs into entries, and labels the entries.

An entry is a row of a table: one system (the model, the model with kNN, or a baseline) with all of its seeds.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from datamodules.settings import SPLIT_TITLES
from evaluation.scores.baselines import BASELINES
from evaluation.scores.subsets import SUBSETS
from evaluation.statistics.significance import FEWEST_DIALOGUES
from retort.config.targets import make_metrics
from retort.config.values import Values
from retort.reports.comparability import require_same_split
from retort.reports.comparison import Comparison, Score, TableRow
from retort.reports.comparison_builder import compare_entries
from retort.reports.entries import Entry, ScoredRun, add_baselines
from retort.reports.labels import (
    ALWAYS_SHOWN,
    add_details,
    affects_training_data,
    default_name,
    is_called,
    rename,
    setting_text,
)
from retort.reports.replies import load_matching_predictions, shared_examples
from retort.run.fingerprint import TRAINING_DATA
from retort.run.opening import open_run
from retort.run.results import REFERENCE, Results
from retort.run.score_record import ScoreRecord
from retort.run.scoring import rescored_with_references
from retort_core.errors import UserError
from retort_core.files import read_json


def open_results(paths: Iterable[Path], config_dir: Path | None = None) -> list[Results]:
    """Open each distinct finished run. With `config_dir`, also import the code of its custom metrics."""
    unique: dict[Path, Path] = {}
    for path in paths:
        unique.setdefault(path.expanduser().resolve(), path)
    runs = [Results(open_run(path)) for path in unique.values()]
    for results in runs if config_dir else ():
        described = results.metrics.get("metrics", {})
        # A metric that is a mean can be computed from the stored statistics, without its code.
        formulas = {name: metric["settings"] for name, metric in described.items() if not metric["is_mean"]}
        results.code = make_metrics(
            {"metrics": formulas, "config_dir": str(Path(config_dir or "").expanduser().resolve())}
        )
    return runs


def runs_by_table(runs: Sequence[Results]) -> dict[tuple[str, str], list[Results]]:
    """Return the runs that were tested on each corpus and task."""
    tables: dict[tuple[str, str], list[Results]] = {}
    for run in runs:
        for task in run.tasks:
            tables.setdefault((str(run.settings.get("data.name")), task), []).append(run)
    return tables


def compare_runs(
    runs: Sequence[Results],
    baseline: Path | str | None = None,
    subsets: Sequence[str] = SUBSETS,
    swept_key: str | None = None,
    names: Mapping[str, str] | None = None,
) -> list[Comparison]:
    """Compare finished runs on each corpus and task.

    Args:
        runs: The runs.
        baseline: The system that the others are tested against. It is a name such as `gpt + mbr`, or a run
            folder, which stands for that run's model. The default is the first run's model.
        subsets: The subsets that get a table.
        swept_key: A setting that every label shows.
        names: New names for entries. Each key is an entry's label, its current name or its run folder.
    """
    require_same_split({run.split: run.folder.path for run in runs})
    tables = runs_by_table(runs)
    entries = {table: find_entries(members, table[1], swept_key) for table, members in tables.items()}
    against = dict(zip(entries, _tested_against(list(entries.values()), baseline), strict=True))
    rename([entry for of_table in entries.values() for entry in of_table], names or {})
    code = {name: metric for run in runs for name, metric in run.code.items()}
    comparisons = []
    for table, members in tables.items():
        comparison = compare_entries(entries[table], against[table], code, subsets)
        _add_reference_rows(comparison, members)
        comparison.notes += _notes(comparison, members, subsets)
        if swept_key and comparison.split == "test":
            comparison.notes.append(
                f"These are test scores, so do not choose {swept_key} by them. To choose it, sweep with "
                "data.evaluate_on=valid, and compare those runs."
            )
        comparisons.append(comparison)
    return comparisons


def find_entries(runs: Sequence[Results], task: str, swept_key: str | None = None) -> list[Entry]:
    """Return one task's labelled entries: the trained ones in the order of their runs, then baselines."""
    scored = []
    for run, records in zip(runs, _records(runs, task), strict=True):
        untrained = {name: record for name, record in records.items() if name in BASELINES}
        scored += [ScoredRun(records[system], untrained, run.folder.path) for system in run.trained_systems]
    settings = {run.folder.path: run.settings for run in runs}

    trained = []
    for seeds in _group_seeds(scored):
        read = _settings_read(seeds[0].record, settings[seeds[0].path])
        trained.append(Entry(default_name(seeds[0].system, read), task, seeds, read))
    _name_by_study_rows(trained, runs)
    baselines = add_baselines(trained)
    for entry in baselines:
        entry.settings = _baseline_settings(entry.records[0], settings[entry.runs[0].path])

    entries = [*trained, *baselines]
    roots = {entry: setting_text(settings[entry.runs[0].path].get("data.root")) for entry in entries}
    add_details(trained, (swept_key, *ALWAYS_SHOWN) if swept_key else ALWAYS_SHOWN, roots)
    add_details(baselines, (), roots)
    return entries


def _name_by_study_rows(entries: Sequence[Entry], runs: Sequence[Results]) -> None:
    """If the runs belong to several rows of a study, give each row's name to the entry that it reports.

    Within a single row, the default names say more: they tell the model from the model with its add-ons.
    """
    rows: dict[tuple[Path, str], str] = {}
    for folder in (run.folder for run in runs if run.folder.study_stamp.is_file()):
        match read_json(folder.study_stamp):
            case {"row": str(row), "system": str(system)}:
                rows[folder.path, system] = row
    for entry in entries if len(set(rows.values())) > 1 else ():
        if names := {rows.get((run.path, run.system), "") for run in entry.runs} - {""}:
            entry.name = ", ".join(sorted(names))  # several rows may have the same settings


def _records(runs: Sequence[Results], task: str) -> list[Mapping[str, ScoreRecord]]:
    """Return each run's score records. If only some runs have extra references, rescore all with them."""
    results = [record.tasks[task] for run in runs for record in run.records.values()]
    if len({(result.contexts, result.responses) for result in results}) == 1:
        return [run.records for run in runs]
    examples = shared_examples(runs, task)  # raises an error if the examples themselves differ

    def rescored(run: Results, system: str) -> ScoreRecord:
        pairs = zip(load_matching_predictions(run, system, task, runs[0]), examples, strict=True)
        replies = [replace(reply, other_references=example.other_references) for reply, example in pairs]
        return rescored_with_references(run.records[system], replies)

    return [{system: rescored(run, system) for system in run.systems} for run in runs]


def _group_seeds(runs: Sequence[ScoredRun]) -> list[list[ScoredRun]]:
    """Group the runs whose fingerprints differ only in the seed. Groups are ordered by their first run."""
    groups: list[list[int]] = []
    # A run from an earlier release lacks some hashes, so it may match two groups. Sorting by path makes its
    # group independent of the order of `runs`.
    for position in sorted(range(len(runs)), key=lambda position: runs[position].path):
        record = runs[position].record
        for group in groups:
            if all(_differ_only_in_seed(record, runs[member].record) for member in group):
                group.append(position)
                break
        else:
            groups.append([position])
    return [[runs[position] for position in group] for group in sorted(groups, key=min)]


def _differ_only_in_seed(record: ScoreRecord, other: ScoreRecord) -> bool:
    return record.system == other.system and record.fingerprint.is_same_method(other.fingerprint)


def _settings_read(record: ScoreRecord, settings: Values) -> Values:
    """Return the settings that a score record depends on, with the paths taken from the run's `settings`."""
    read = record.fingerprint.method_settings()
    given = {key: value for key, value in settings.items() if key in read or f"{key}.hash" in read}
    return given | {key: value for key, value in read.items() if key not in given}


def _baseline_settings(record: ScoreRecord, settings: Values) -> Values:
    """Return the settings that a baseline's replies depend on, with the data's hash instead of its path."""
    data_settings = {
        key: value for key, value in settings.items() if affects_training_data(key) and key != "data.root"
    }
    return data_settings | {
        "data.labels": record.knows_labels,
        TRAINING_DATA: (record.training_data or "")[:8],
    }


def _tested_against(tables: Sequence[Sequence[Entry]], baseline: Path | str | None) -> list[Entry]:
    """Return the entry that the others are tested against in each table. By default it is the first entry.

    A table that lacks `baseline` uses the trained entry whose label sorts first.
    """
    if baseline is None:
        return [entries[0] for entries in tables]
    trained = [[entry for entry in entries if entry.is_trained] for entries in tables]
    named = [[entry for entry in entries if _is_named(entry, baseline)] for entries in trained]
    if not any(named):
        known = ", ".join(dict.fromkeys(entry.name for entries in trained for entry in entries))
        raise UserError(f"--baseline {baseline} is not a run folder or a system. The systems are: {known}.")
    if any(len(entries) > 1 for entries in named):
        raise UserError(
            f"The runs of {baseline} differ in more than their seed. Give --baseline one run's folder, "
            "or one row's full label."
        )
    return [
        min(chosen or entries, key=lambda entry: entry.label)
        for chosen, entries in zip(named, trained, strict=True)
    ]


def _is_named(entry: Entry, baseline: Path | str) -> bool:
    if isinstance(baseline, Path):
        folders = [run.path.resolve() for run in entry.runs]
        return entry.system == "model" and baseline.expanduser().resolve() in folders
    return is_called(entry, baseline)


def _add_reference_rows(comparison: Comparison, runs: Sequence[Results]) -> None:
    """Add a row for the reference responses to each table, with their Distinct-n scores and length.

    The figures come from the first run whose subset has as many examples as the table's.
    """
    for subset, rows in comparison.tables.items():
        stored = (run.scores(REFERENCE, comparison.task).get(subset, {}) for run in runs)
        if figures := next(
            (candidate for candidate in stored if candidate.get("n") == comparison.sizes[subset]), None
        ):
            scores = {name: Score(value) for name, value in figures.items() if name in comparison.metrics}
            rows.insert(len(comparison.entries), TableRow(REFERENCE, "reference", scores))


def _notes(comparison: Comparison, runs: Sequence[Results], subsets: Sequence[str]) -> list[str]:
    names: dict[str, list[str]] = {}
    for run in runs:
        run_name = run.name_among(runs)
        for note in dict.fromkeys(run.notes):
            names.setdefault(note, []).append(run_name)
    notes = [
        note if len(run_names) == len(runs) else f"{', '.join(run_names)}: {note}"
        for note, run_names in names.items()
    ]
    notes += [
        f"{metric.title} has a custom formula. To get its confidence intervals, pass --config-dir."
        for entry in comparison.entries
        for name, metric in entry.records[0].metrics.items()
        if metric.tested and not metric.is_mean and name not in comparison.code
    ]
    if any(run.settings.get("data.references") for run in runs):
        examples = shared_examples(runs, comparison.task)
        if several := sum(bool(row.other_references) for row in examples):
            notes.append(
                f"{several:,} of the {len(examples):,} {comparison.task} examples have several references, "
                "and every system's BLEU and F1 use them all."
            )
    if not all(map(comparison.is_testable, comparison.tables)):
        notes.append(
            f"A subset with fewer than {FEWEST_DIALOGUES} dialogues gets no confidence intervals or tests."
        )
    if subsets and not comparison.tables:
        notes.append(f"{comparison.title} has no {subsets[0]} {SPLIT_TITLES[comparison.split]} examples.")
    return list(dict.fromkeys(notes))
