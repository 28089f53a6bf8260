"""Each claim's answer: supported, contradicted, undecided, or beyond what its metric can rank."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

from evaluation.statistics.significance import (
    FEWEST_DIALOGUES,
    SIGNIFICANT,
    Difference,
    compare_estimates,
    estimate,
    holm,
)
from evaluation.statistics.tallies import Tally, Units
from retort.reports.comparison import Group
from retort.reports.display import p_value_text
from retort.reports.layout import Grid, Line
from retort.reports.methods import Method
from retort.run.reference_tokens import incomparable_likelihoods
from retort.studies.spec import Claim

SUPPORTED, CONTRADICTED, UNDECIDED, UNRANKED = "supported", "contradicted", "undecided", "unranked"
LEGEND = (
    "A gap is the first row's score minus the second's, with its confidence interval over test dialogues and "
    f"seeds. A verdict needs p < {SIGNIFICANT}, after Holm's correction for the claim's other tests on that "
    "subset. The interval is 95%, widened to match that correction."
)
_EQUIVALENCE_LEGEND = "Two rows are the same within a margin if their gap's 90% interval lies inside it."
_TRIVIAL_BASELINES = ("constant", "parrot")
_OTHER_TOKENS = {
    "perplexity": "The rows predict different tokens. Compare them in bits_per_byte.",
    "bits_per_byte": "The rows have room for different references.",
}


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
    bound: float | None = None  # of an undecided test: it rules out any larger gain, or larger difference
    advice: str = ""
    same_within: float | None = None


class _Test(NamedTuple):
    """One comparison of a claim. It has a `difference` if it can be decided."""

    verdict: Verdict
    difference: Difference | None = None
    higher_is_better: bool = True
    trivial_baseline: str | None = None  # one that does at least as well as both rows


class _Side(NamedTuple):
    group: Group
    method: Method

    def tallies(self, metric: str, units: Units) -> list[Tally]:
        """Return a tally for each run, or none unless all of the runs test this metric."""
        runs = self.group.counts[self.method]
        if not all(metric in run.tested for run in runs):
            return []
        return [run.tallies[metric].select(units) for run in runs]

    @property
    def examples(self) -> list[dict[str, Any]]:
        """Each run's record of the task's test examples."""
        kept: list[Any] = self.method.runs
        return [run.tasks[self.group.task] for run in kept]


def verdicts(claims: Sequence[Claim], groups: Sequence[Group], unfinished: Collection[str]) -> list[Verdict]:
    """`unfinished` rows decide nothing, since a look after each seed would find gaps that are not there."""
    found: list[Verdict] = []
    for number, claim in enumerate(claims, start=1):
        for subset in claim.subsets or ["novel"]:
            tests, to_come = list(_tests(number, claim, subset, groups)), 0
            for place, test in enumerate(tests):
                if waiting := [row for row in (claim.better, test.verdict.than) if row in unfinished]:
                    tests[place] = _Test(replace(test.verdict, advice=f"{waiting[0]} still lacks runs."))
                    to_come += 1
            p_values = [test.difference.p_value for test in tests if test.difference]
            corrected = iter(holm(p_values + [1.0] * to_come))
            found += [_decided(test, next(corrected)) if test.difference else test.verdict for test in tests]
    return found


def _decided(test: _Test, corrected_p: float) -> Verdict:
    assert test.difference is not None
    if test.verdict.same_within is None:
        verdict = _superiority(test.verdict, test.difference, corrected_p, test.higher_is_better)
    else:
        verdict = _equivalence(test.verdict, test.difference, test.verdict.same_within)
    if test.trivial_baseline:
        advice = f"This metric cannot rank them, since {test.trivial_baseline} does at least as well as both."
        return replace(verdict, verdict=UNRANKED, bound=None, advice=advice)
    return verdict


def _superiority(verdict: Verdict, difference: Difference, p: float, higher_is_better: bool) -> Verdict:
    """Test whether one row is better. The interval excludes zero just when the corrected `p` decides."""
    low, high = difference.interval_at(SIGNIFICANT * (difference.p_value / p if p else 1))
    if p < SIGNIFICANT:
        answer = SUPPORTED if (difference.gap > 0) == higher_is_better else CONTRADICTED
        return replace(verdict, verdict=answer, low=low, high=high, p=p)
    low, high = _with_missing_grades(difference, low, high)
    bound = high if higher_is_better else -low
    advice = f"Any gain is below {_figure(bound, high - low)}."
    if difference.is_reversible:
        advice = f"The ungraded replies could reverse it. {advice}"
    return replace(verdict, low=low, high=high, p=p, bound=bound, advice=advice)


def _equivalence(verdict: Verdict, difference: Difference, margin: float) -> Verdict:
    """Apply two one-sided tests, of whether the gap is above -`margin` and below `margin`."""
    low, high = _with_missing_grades(difference, *difference.interval_at(2 * SIGNIFICANT))
    verdict = replace(verdict, low=low, high=high, p=difference.p_beyond(margin - abs(difference.gap)))
    if -margin < low and high < margin:
        return replace(verdict, verdict=SUPPORTED)
    if low > margin or high < -margin:
        return replace(verdict, verdict=CONTRADICTED, p=difference.p_beyond(abs(difference.gap) - margin))
    bound = max(-low, high)
    advice = f"Any difference is below {_figure(bound, high - low)}."
    if difference.extremes and max(map(abs, difference.extremes)) >= margin:
        verdict, advice = replace(verdict, p=1.0), f"The ungraded replies could exceed the margin. {advice}"
    return replace(verdict, bound=bound, advice=advice)


def _with_missing_grades(difference: Difference, low: float, high: float) -> tuple[float, float]:
    """Widen an interval to hold every gap that the ungraded replies could lead to."""
    ends = (low, high, *(difference.extremes or ()))
    return min(ends), max(ends)


def _tests(number: int, claim: Claim, subset: str, groups: Sequence[Group]) -> Iterator[_Test]:
    rows = {
        (group.corpus, group.task, method.label): _Side(group, method)
        for group in groups
        for method in group.methods
    }
    for other, metric in product(claim.than, claim.metrics):
        blank = Verdict(number, claim.better, other, metric, subset=subset)
        blank = replace(blank, than_task=claim.than_task, same_within=claim.same_within)
        pairs = [
            (ours, rows[corpus, claim.than_task or task, other])
            for (corpus, task, name), ours in rows.items()
            if name == claim.better
            and claim.covers(corpus, task)
            and (corpus, claim.than_task or task, other) in rows
        ]
        if not pairs:
            yield _Test(replace(blank, advice="No finished run has both of these."))
        for ours, theirs in pairs:
            yield _test(replace(blank, corpus=ours.group.corpus, task=ours.group.task), subset, ours, theirs)


def _test(verdict: Verdict, subset: str, ours: _Side, theirs: _Side) -> _Test:
    def untestable(advice: str) -> _Test:
        return _Test(replace(verdict, advice=advice))

    name = verdict.metric
    if ours.examples[0]["responses"] != theirs.examples[0]["responses"]:
        return untestable("The two tasks have different responses, so they cannot be paired.")
    shared = {dialogue for unit in theirs.group.units(subset, name) for dialogue in unit}
    units = [both for unit in ours.group.units(subset, name) if (both := sorted(shared.intersection(unit)))]
    if len(units) < FEWEST_DIALOGUES:
        return untestable(f"Fewer than {FEWEST_DIALOGUES} test dialogues are {subset}.")
    if name in incomparable_likelihoods([*ours.examples, *theirs.examples]):
        return untestable(_OTHER_TOKENS[name])
    tallies = [side.tallies(name, units) for side in (ours, theirs)]
    if not all(tallies) or (metric := ours.group.metrics[name]).higher_is_better is None:
        return untestable("The rows do not both have this score, in a form that can be tested.")
    first, second = estimate(tallies[0], ours.method.seeds), estimate(tallies[1], theirs.method.seeds)
    is_paired = ours.method.shares_checkpoints(theirs.method)
    difference = compare_estimates(first, second, is_paired, metric.value_range) if first and second else None
    if difference is None:
        return untestable("Too few dialogues have this score.")
    verdict = replace(verdict, gap=difference.gap)
    if not difference.of_methods:
        return untestable("One seed says nothing of a method. Try 3.")
    trivial = (
        baseline
        for baseline in _TRIVIAL_BASELINES
        if baseline not in (verdict.better, verdict.than)
        and all(_does_as_well(baseline, side, name, units) for side in (ours, theirs))
    )
    return _Test(verdict, difference, metric.higher_is_better, next(trivial, None))


def _does_as_well(baseline: str, side: _Side, metric: str, units: Units) -> bool:
    """Say whether the baseline of that name equals or beats the row, on the row's task."""
    direction = 1 if side.group.metrics[metric].higher_is_better else -1
    score = fmean(run.score() for run in side.tallies(metric, units))
    return any(
        direction * round(run.score() - score, 12) >= 0
        for method in side.group.methods
        if method.system == baseline
        for run in _Side(side.group, method).tallies(metric, units)
    )


def _figure(value: float, width: float, sign: str = "") -> str:
    """Format an end of an interval of this width, with more decimals for a narrow one."""
    return f"{value:{sign}z.{4 if 0 < width < 0.05 else 2}f}"


def verdict_grid(found: Sequence[Verdict], groups: Sequence[Group]) -> Grid:
    titles = {name: metric.title for group in groups for name, metric in group.metrics.items()}
    lines = []
    for position, one in enumerate(found):
        other = f"{one.than} on {one.than_task}" if one.than_task else one.than
        relation = "beats" if one.same_within is None else f"is within {one.same_within:g} of"
        where = [one.corpus, one.task, one.subset] if len(groups) > 1 else [one.subset]
        cells = [
            f"{one.better} {relation} {other} in {titles.get(one.metric, one.metric)}",
            " ".join(filter(None, where)),
            _gap_text(one),
            p_value_text(one.p),
            f"{one.verdict.capitalize()}. {one.advice}".strip(),
        ]
        lines.append(Line(cells, starts_block=position > 0 and found[position - 1].claim != one.claim))
    legend = f"{LEGEND} {_EQUIVALENCE_LEGEND}" if any(one.same_within for one in found) else LEGEND
    return Grid(
        "Claims", ["Claim", "Examples", "Gap", "p", "Verdict"], lines, is_numeric=False, legend=legend
    )


def _gap_text(verdict: Verdict) -> str:
    if verdict.gap is None:
        return ""
    if verdict.low is None or verdict.high is None:
        return _figure(verdict.gap, 0, "+")
    ends = (verdict.gap, verdict.low, verdict.high)
    return "{} ({} to {})".format(*(_figure(end, verdict.high - verdict.low, "+") for end in ends))
