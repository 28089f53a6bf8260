"""Regenerate the studies' tables in docs/results.md, from the scores stored in docs/results/."""

import re
from dataclasses import replace
from pathlib import Path

from retort.reports.compact import compact_conversation_grids, compact_grids
from retort.reports.formats import markdown
from retort.run.origin import PRETRAINING_NOTE
from retort.studies.claims import Verdict
from retort.studies.report import Report
from retort.studies.runner import StudyRunner
from retort.studies.verdict_tables import shared_warnings

PAGE = Path(__file__).parents[1] / "docs" / "results.md"
SCORES_DIR = PAGE.with_suffix("")
BLOCK = re.compile(r"(<!-- tables of (\w+) -->\n).*?(<!-- end of tables -->)", re.DOTALL)


def without_pretraining_note(verdict: Verdict) -> Verdict:
    """Drop the warning about unknown pretraining data, which the page gives once for all studies."""
    return replace(verdict, warnings=tuple(text for text in verdict.warnings if PRETRAINING_NOTE not in text))


def tables(name: str) -> str:
    runner = StudyRunner(name, {}, SCORES_DIR / name, None)
    report = Report(runner.study, runner.runs, runner.kept(), runner.searches)
    report.verdicts = list(map(without_pretraining_note, report.verdicts))
    grids = [
        *report.claims,
        *compact_grids(report.comparisons, ["novel", "all"]),
        *compact_conversation_grids(report.comparisons),
        *report.search_tables,
        report.costs,
    ]
    # Drop the legends, since the page explains the tables once for all studies, but keep their warnings.
    warnings = shared_warnings(report.verdicts, report.comparisons)
    warnings.pop(PRETRAINING_NOTE, None)
    return markdown([replace(grid, legend="") for grid in grids], [*warnings.values(), *report.omissions])


def with_current_tables(page: str) -> str:
    return BLOCK.sub(lambda block: f"{block[1]}{tables(block[2])}{block[3]}", page)


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text("utf-8")), "utf-8")
