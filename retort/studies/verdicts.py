"""Each claim's answer: supported, contradicted or undecided."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from evaluation.power import MOST_SEEDS, seeds_to_decide
from evaluation.significance import FEWEST_DIALOGUES, SIGNIFICANT, Difference, Estimate, holm
from evaluation.subsets import dialogue_positions
from retort.reports.comparison import Group
from retort.reports.display import gap_text, p_value_text
from retort.reports.layout import Grid, Line
from retort.reports.methods import Method
from retort.studies.definition import Claim

SUPPORTED, CONTRADICTED, UNDECIDED = "supported", "contradicted", "undecided"
LEGEND = (
    "A gap is the first row's score minus the second's, with its 95% interval over test dialogues and seeds. "
    f"A verdict needs p < {SIGNIFICANT}, after Holm's correction for the claim's other tests on that "
    "subset. The seeds that would decide a test give it an 80% chance by itself, "
    "if the gap is as large as it looks."
)


@dataclass(frozen=True)
class Verdict:
    claim: int  # counted from 1
    better: str
    than: str
    metric: str
    corpus: str | None = None
    task: str | None = None
    than_task: str | None = None
    subset: str | None = None
    verdict: str = UNDECIDED
    gap: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    seeds: int | None = None  # that would decide it
    advice: str = ""


def verdicts(claims: Sequence[Claim], groups: Sequence[Group], unfinished: Collection[str]) -> list[Verdict]:
    """`unfinished` rows decide nothing, since a look after each seed would find gaps that are not there."""
    found: list[Verdict] = []
    for number, claim in enumerate(claims, start=1):
        for subset in claim.subsets or [""]:
            tests = list(_tests(number, claim, subset, groups))
            waiting = [test for test in tests if test.better in unfinished or test.than in unfinished]
            ready = [test for test in tests if test not in waiting]
            answers = _corrected(ready, len(waiting))
            found += [_waiting(test, unfinished) if test in waiting else next(answers) for test in tests]
    return found


def _waiting(test: Verdict, unfinished: Collection[str]) -> Verdict:
    row = test.better if test.better in unfinished else test.than
    return replace(test, verdict=UNDECIDED, p=None, seeds=None, advice=f"{row} still lacks runs.")


def _corrected(tests: list[Verdict], to_come: int) -> Iterator[Verdict]:
    corrected = iter(holm([test.p for test in tests if test.p is not None] + [1.0] * to_come))
    for test in tests:
        if test.p is None:
            yield test
        elif (p := next(corrected)) < SIGNIFICANT:
            yield replace(test, p=p, seeds=None, advice="")
        else:
            yield replace(test, p=p, verdict=UNDECIDED)


def _tests(number: int, claim: Claim, subset: str, groups: Sequence[Group]) -> Iterator[Verdict]:
    """Each has the verdict that its gap's sign gives, if it has a p-value."""
    rows = {
        (group.corpus, group.task, method.label): (group, method)
        for group in groups
        for method in group.methods
    }
    for other, metric in product(claim.than, claim.metrics):
        blank = Verdict(number, claim.better, other, metric, than_task=claim.than_task)
        pairs = [
            (ours, rows[corpus, claim.than_task or task, other])
            for (corpus, task, name), ours in rows.items()
            if name == claim.better
            and claim.covers(corpus, task)
            and (corpus, claim.than_task or task, other) in rows
        ]
        if not pairs:
            yield replace(
                blank,
                subset=subset or None,
                advice="No finished run has both of these.",
            )
        for ours, theirs in pairs:
            group = ours[0]
            chosen = subset or "novel"
            yield _test(
                replace(blank, corpus=group.corpus, task=group.task, subset=chosen), chosen, ours, theirs
            )


def _test(test: Verdict, subset: str, *sides: tuple[Group, Method]) -> Verdict:
    (group, ours), (_, theirs) = sides
    kept: list[Any] = [(method.runs[0], one.task) for one, method in sides]
    if len({run.tasks[task]["responses"] for run, task in kept}) > 1:
        return replace(test, advice="The two tasks have different responses, so they cannot be paired.")
    first, second = (dialogue_positions(one.examples, one.examples_of(subset)) for one, _ in sides)
    if len(positions := sorted(set(first) & set(second))) < FEWEST_DIALOGUES:
        return replace(test, advice=f"Fewer than {FEWEST_DIALOGUES} test dialogues are {subset}.")
    counts = [one.counts[method] for one, method in sides]
    other_tokens = test.metric == "perplexity" and len({run.tasks[task]["tokens"] for run, task in kept}) > 1
    is_tested = all(test.metric in run.tested for runs in counts for run in runs)
    if other_tokens or not is_tested or (rises := group.metrics[test.metric].higher_is_better) is None:
        return replace(test, advice="The rows do not both have this score, in a form that can be tested.")
    tallies = [[run.tallies[test.metric].select(positions) for run in runs] for runs in counts]
    estimates = [
        Estimate.of(runs, len(positions), one.seeds)
        for runs, one in zip(tallies, (ours, theirs), strict=True)
    ]
    is_paired = ours.shares_checkpoints(theirs)
    difference: Difference = estimates[0].minus(estimates[1], is_paired)
    if math.isnan(difference.p_value):
        return replace(test, advice="Too few dialogues have this score.")
    test = replace(test, gap=difference.gap, low=difference.interval[0], high=difference.interval[1])
    if not difference.of_methods:
        return replace(test, seeds=3, advice="One seed says nothing of a method. Try 3.")
    seeds = seeds_to_decide(tallies[0], tallies[1], len(positions), is_paired)
    return replace(
        test,
        verdict=SUPPORTED if (difference.gap > 0) == rises else CONTRADICTED,
        p=difference.p_value,
        seeds=seeds,
        advice=f"About {seeds} seeds would decide it."
        if seeds
        else f"Not even {MOST_SEEDS} seeds would decide it.",
    )


def verdict_grid(found: Sequence[Verdict], groups: Sequence[Group]) -> Grid:
    titles = {name: metric.title for group in groups for name, metric in group.metrics.items()}
    lines = []
    for position, one in enumerate(found):
        other = f"{one.than} on {one.than_task}" if one.than_task else one.than
        where = [*[one.corpus, one.task] * (len(groups) > 1), one.subset]
        gap = (
            ""
            if one.gap is None
            else "{} ({} to {})".format(*(gap_text(end or 0) for end in (one.gap, one.low, one.high)))
        )
        cells = [
            f"{one.better} beats {other} in {titles.get(one.metric, one.metric)}",
            " ".join(filter(None, where)),
        ]
        cells += [gap, p_value_text(one.p), f"{one.verdict.capitalize()}. {one.advice}".strip()]
        lines.append(Line(cells, starts_block=position > 0 and found[position - 1].claim != one.claim))
    return Grid(
        "Claims", ["Claim", "Examples", "Gap", "p", "Verdict"], lines, is_numeric=False, legend=LEGEND
    )
