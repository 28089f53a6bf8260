"""The verdicts on a study's claims, formatted as the report's table and as claims.csv."""

from collections.abc import Sequence
from dataclasses import asdict, fields

from evaluation.spreadsheets import csv_text
from evaluation.statistics.significance import SIGNIFICANT
from retort.reports.comparison import Comparison, with_conversations
from retort.reports.display import p_value_text, subset_definition
from retort.reports.entries import Entry
from retort.reports.layout import Grid, Line, sentences
from retort.studies.claims import Verdict, number_text

_LEGEND = (
    "A gap is the first row's score minus the second row's score. Its 95% confidence interval (CI) includes "
    "the variation between test dialogues and between training seeds. A claim is supported or contradicted "
    f"only if p < {SIGNIFICANT}. Each p-value and CI is Holm-corrected for all of the study's tests on the "
    "same task and subset."
)
_EQUIVALENCE_LEGEND = (
    "A claim that two rows are within a margin shows a 90% CI, and is supported if the CI is inside the "
    "margin."
)


def shared_warnings(answers: Sequence[Verdict], comparisons: Sequence[Comparison]) -> dict[str, str]:
    """Return the warnings that every row or every verdict would repeat, each with its sentence."""
    if len(answers) < 2:
        return {}
    rows = [entry for comparison in comparisons for entry in comparison.entries if entry.is_trained]
    of_rows = {text: f"Warning for every row: {text}" for text in _common_warnings(rows)}
    of_verdicts = (text for text in _common_warnings(answers) if not text.endswith(tuple(of_rows)))
    return of_rows | {text: f"Warning for {text}" for text in of_verdicts}


def _common_warnings(items: Sequence[Entry] | Sequence[Verdict]) -> list[str]:
    texts = items[0].warnings if items else ()
    return [text for text in texts if all(text in item.warnings for item in items)]


def verdict_grid(answers: Sequence[Verdict], comparisons: Sequence[Comparison]) -> Grid:
    """Return the table of verdicts. A warning about every row or verdict stands once, in the legend."""
    shared = shared_warnings(answers, comparisons)
    titles = {
        name: metric.title
        for part in with_conversations(comparisons)
        for name, metric in part.metrics.items()
    }
    has_several_tables = (
        len(comparisons) > 1 or len({(verdict.corpus, verdict.task) for verdict in answers}) > 1
    )
    lines = []
    for position, verdict in enumerate(answers):
        other = f"{verdict.than} on {verdict.than_task}" if verdict.than_task else verdict.than
        relation = "beats" if verdict.same_within is None else f"is within {verdict.same_within:g} of"
        warnings = (f"Warning for {text}" for text in verdict.warnings if not text.endswith(tuple(shared)))
        cells = [
            f"{verdict.better} {relation} {other} in {titles.get(verdict.metric, verdict.metric)}",
            f"{verdict.corpus} {verdict.task} {verdict.subset}" if has_several_tables else verdict.subset,
            _gap_text(verdict),
            p_value_text(verdict.p),
            " ".join(filter(None, [f"{verdict.verdict.capitalize()}.", verdict.advice, *warnings])),
        ]
        lines.append(Line(cells, starts_block=position > 0 and answers[position - 1].claim != verdict.claim))
    split = comparisons[0].split if comparisons else "test"
    legend = sentences(
        *shared.values(),
        _LEGEND,
        _EQUIVALENCE_LEGEND if any(verdict.same_within for verdict in answers) else "",
        *(
            subset_definition(subset, split)
            for subset in dict.fromkeys(verdict.subset for verdict in answers)
        ),
    )
    return Grid(
        "Claims", ["Claim", "Examples", "Gap (CI)", "p", "Verdict"], lines, is_numeric=False, legend=legend
    )


def claims_csv(answers: Sequence[Verdict]) -> str:
    lines = (asdict(verdict) | {"warnings": " ".join(verdict.warnings)} for verdict in answers)
    return csv_text([[column.name for column in fields(Verdict)], *(list(line.values()) for line in lines)])


def _gap_text(verdict: Verdict) -> str:
    if verdict.gap is None:
        return ""
    if verdict.low is None or verdict.high is None:
        return number_text(verdict.gap, 0, "+")
    ends = (verdict.gap, verdict.low, verdict.high)
    return "{} ({} to {})".format(*(number_text(end, verdict.high - verdict.low, "+") for end in ends))
