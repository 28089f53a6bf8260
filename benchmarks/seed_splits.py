"""How often `retort compare` stars a difference between seeds of one config, where there is none to find."""

from collections import Counter
from itertools import combinations
from pathlib import Path

import typer

from retort.reports.comparison import compare_runs
from retort.reports.findings import findings
from retort.reports.runs import open_results
from retort.run.results import Results


def false_alarms(runs: list[Results]) -> Counter[str]:
    """Over every way to split the runs into two equal halves with different names."""
    counts: Counter[str] = Counter()
    for others in combinations(runs[1:], len(runs) // 2):
        for run in runs:
            run.settings["model.name"] = "other" if run in others else "one"
        counts["splits"] += 1
        for group in compare_runs(runs):
            for row in (row for rows in group.tables.values() for row in rows if row.label == "other"):
                for score in row.scores.values():
                    if score.difference is not None:
                        counts["tests"] += 1
                        counts["starred"] += bool(score.mark)
                        counts["uncorrected p below 0.05"] += score.difference.p_value < 0.05
            for finding in findings(group):
                if finding.claim.startswith("other ") and "+" not in finding.claim:
                    counts["findings"] += 1
                    counts["findings of a difference"] += (
                        finding.claim != "other does not differ significantly from one"
                    )
    return counts


def main(runs: list[Path]) -> None:
    for name, count in false_alarms(open_results(runs)).items():
        print(f"{name}: {count}")


if __name__ == "__main__":
    typer.run(main)
