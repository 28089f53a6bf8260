"""The searches in a study's report: each one's winner and cost, and each candidate's validation score.

A row of a study is a named set of settings, and may have a grid of hyperparameters. Its search scores each
candidate (one combination from the grid) on the validation split.
"""

from collections.abc import Sequence

from evaluation.spreadsheets import csv_text
from retort.config.values import Values
from retort.reports.display import duration_text, score_text
from retort.reports.layout import Grid, Line
from retort.studies.search import Search, SearchCandidate

_LEGEND = (
    "Candidates are ranked by their mean score on novel validation examples, which neither copy nor "
    "paraphrase training data. Only the winner is tested. Time is what the search's finished runs took to "
    "train and to validate. A model that several candidates share counts once."
)
_CSV_COLUMNS = ["row", "variant", "candidate", "metric", "score", "rank", "status", "seconds"]


def search_summary(search: Search) -> Values:
    """Describe a search, for `--json` and for the report's tables.

    `trainings` and `seconds` are the models trained and the time spent so far. `problem` says why the
    candidates cannot be ranked, if they cannot. Each candidate's `status` is `winner`, `ranked`, `unranked`
    (if there is a `problem`), `diverged` or `unfinished`.
    """
    ranking = search.ranking
    ranks = {candidate: rank for rank, candidate in enumerate(ranking.scores, start=1)}
    candidates = [
        {
            "settings": candidate.settings,
            "score": ranking.scores.get(candidate),
            "rank": ranks.get(candidate),
            "status": _status(search, candidate),
            "seconds": _cost(search, [candidate])["seconds"],
        }
        for candidate in search.candidates
    ]
    return {
        "row": search.row.name,
        "variant": search.variant,
        "by": search.row.ranked_by,
        "seeds": [run.values["seed"] for run in search.candidates[0].runs],
        "winner": ranking.winner.settings if ranking.winner else None,
        **_cost(search, search.candidates),
        "candidates": candidates,
        "warnings": search.warnings(),
        "problem": ranking.problem or None,
    }


def _status(search: Search, candidate: SearchCandidate) -> str:
    ranking = search.ranking
    if candidate not in ranking.records:
        return "unfinished"
    if not all(record.tasks for record in ranking.records[candidate]):
        return "diverged"
    if candidate is ranking.winner:
        return "winner"
    return "unranked" if ranking.problem else "ranked"


def _cost(search: Search, candidates: Sequence[SearchCandidate]) -> Values:
    """Return the number of models that the finished candidates trained, and the seconds that they took."""
    training_seconds, other_seconds = {}, 0.0
    for candidate in candidates:
        for run, record in zip(candidate.runs, search.ranking.records.get(candidate, ()), strict=False):
            other_seconds += record.cost.get("after_training", 0)
            if run.fit:
                training_seconds[run.fit] = record.cost.get("training", 0)
    seconds = sum(training_seconds.values()) + other_seconds
    return {"trainings": len(training_seconds), "seconds": round(seconds, 1)}


def unfinished_note(search: Search) -> str | None:
    """Return a sentence that says why the search has no winner, or None if it has one."""
    ranking = search.ranking
    if ranking.problem:
        return f"The search of {search.title} cannot choose a winner. {ranking.problem}"
    total = len(search.candidates)
    if left := total - len(ranking.records):
        return f"The search of {search.title} has not finished {left} of its {total} candidates."
    return None


def winners_grid(searches: Sequence[Search]) -> Grid:
    """Return the table of each search's winner and cost."""
    lines = []
    for search in searches:
        summary, winner = search_summary(search), search.ranking.winner
        cells = [
            search.title,
            winner.title if winner else "none yet",
            f"{_metric_title(search)} {score_text(search.ranking.scores[winner])}" if winner else "",
            str(len(search.candidates)),
            ", ".join(map(str, summary["seeds"])),
            str(summary["trainings"]),
            duration_text(summary["seconds"]),
        ]
        lines.append(Line(cells))
    header = ["Row", "Winner", "Validation", "Candidates", "On seed", "Trainings", "Time"]
    return Grid("Searches", header, lines, is_numeric=False, legend=_LEGEND)


def candidates_grid(search: Search) -> Grid:
    """Return the table of one search's candidates, in the order of its grid. The winner is bold."""
    lines = []
    for candidate, described in zip(search.candidates, search_summary(search)["candidates"], strict=True):
        cells = [
            candidate.title,
            score_text(described["score"]) or described["status"],
            str(described["rank"] or ""),
            duration_text(described["seconds"]) if described["seconds"] else "",
        ]
        lines.append(Line(cells, bold=[0, 1] if described["status"] == "winner" else []))
    header = ["Candidate", f"Validation {_metric_title(search)}", "Rank", "Time"]
    return Grid(f"The search of {search.title}", header, lines)


def _metric_title(search: Search) -> str:
    return search.ranking.metric.title if search.ranking.metric else search.row.ranked_by


def searches_csv(searches: Sequence[Search]) -> str:
    """Return a CSV with a line for each candidate."""
    lines: list[Sequence[str | float | None]] = [_CSV_COLUMNS]
    for search in searches:
        for candidate, described in zip(search.candidates, search_summary(search)["candidates"], strict=True):
            figures = [described[key] for key in ("score", "rank", "status", "seconds")]
            lines.append([search.row.name, search.variant, candidate.title, search.row.ranked_by, *figures])
    return csv_text(lines)
