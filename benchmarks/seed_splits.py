"""Measure the false positive rate of `retort compare`, by comparing seeds of the same config."""

from collections import Counter
from itertools import combinations
from pathlib import Path

import typer

from retort.reports.comparison import Comparison
from retort.reports.comparison_builder import compare_entries
from retort.reports.entries import Entry, add_baselines
from retort.reports.findings import findings
from retort.reports.labels import system_name
from retort.reports.runs import find_entries, open_results, runs_by_table
from retort.run.results import Results


def false_alarms(runs: list[Results]) -> Counter[str]:
    """Count the tests and the false positives over every split of the runs into two equal halves.

    The runs differ only in their seeds, so every significant ("starred") difference is a false positive.
    """
    tables = [find_entries(members, task) for (_, task), members in runs_by_table(runs).items()]
    counts: Counter[str] = Counter()
    for other_folders in combinations([run.folder.path for run in runs[1:]], len(runs) // 2):
        counts["splits"] += 1
        for comparison in (compare_halves(entries, other_folders) for entries in tables):
            for row in (row for rows in comparison.tables.values() for row in rows if row.label == "other"):
                for score in row.scores.values():
                    if score.difference is not None:
                        counts["tests"] += 1
                        counts["starred"] += bool(score.mark)
                        counts["uncorrected p below 0.05"] += score.difference.p_value < 0.05
            for finding in findings(comparison):
                # Skip the findings about add-ons, such as `other + knn`.
                if finding.claim.startswith("other ") and "+" not in finding.claim:
                    counts["findings"] += 1
                    counts["findings of a difference"] += (
                        finding.claim != "other does not differ significantly from one"
                    )
    return counts


def compare_halves(entries: list[Entry], other_folders: tuple[Path, ...]) -> Comparison:
    """Compare the runs in `other_folders`, labelled `other`, with the remaining runs, labelled `one`."""
    halves = []
    for name in ("one", "other"):
        for system in dict.fromkeys(entry.system for entry in entries if entry.is_trained):
            runs = [run for entry in entries if entry.system == system for run in entry.runs]
            half = [run for run in runs if (run.path in other_folders) == (name == "other")]
            halves.append(Entry(system_name(system, name), entries[0].task, half))
    return compare_entries([*halves, *add_baselines(halves)], halves[0], {})


def main(runs: list[Path]) -> None:
    for name, count in false_alarms(open_results(runs)).items():
        print(f"{name}: {count}")


if __name__ == "__main__":
    typer.run(main)
