"""The verdicts on a study's claims: supported, contradicted, undecided or unranked.

A claim says that one row (a named set of settings) beats another in a metric, or is within a margin of it. A
claim is unranked if a trivial baseline scores at least as well as both rows. Each corpus and task has its own
table of scores, and its own tests.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import NamedTuple

from evaluation.scores.baselines import BASELINES
from evaluation.statistics.significance import FEWEST_DIALOGUES, SIGNIFICANT, Difference, holm
from retort.reports.comparison import Comparison, unshared_likelihoods
from retort.reports.entries import Entry
from retort.studies.schema import Claim

SUPPORTED, CONTRADICTED, UNDECIDED, UNRANKED = "supported", "contradicted", "undecided", "unranked"
_TRIVIAL_BASELINES = ("constant", "parrot")
_INCOMPARABLE_LIKELIHOODS = {
    "perplexity": "The rows predict different tokens, so their perplexities are not comparable. "
    "Use bits_per_byte.",
    "bits_per_byte": "The rows truncate the references differently, so they are not comparable.",
}


@dataclass(frozen=True)
class Verdict:
    """The answer to one test of a claim. The fields are the columns of claims.csv.

    Attributes:
        claim: The claim's number, counted from 1.
        better: The row that is claimed to be better. `than` is the other row.
        than_task: The other row's task, if the claim compares two tasks.
        gap: The score of `better` minus the score of `than`.
        low: The lower end of the gap's interval, widened for Holm's correction. `high` is the upper end.
        p: The p-value after that correction.
        bound: For an undecided test, the largest gain that the interval allows. For a claim of equivalence,
            the largest difference in either direction.
        same_within: The margin, if the claim is that the two rows are equivalent.
        gap_low: The lower end of the uncorrected 95% interval, as in `retort compare`. `gap_high` is the
            upper end.
        warnings: The reasons to doubt the verdict, from the runs of both rows.
    """

    claim: int
    better: str
    than: str
    metric: str
    corpus: str
    task: str
    than_task: str | None
    subset: str
    verdict: str = UNDECIDED
    gap: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    bound: float | None = None
    advice: str = ""
    same_within: float | None = None
    gap_low: float | None = None
    gap_high: float | None = None
    p_uncorrected: float | None = None
    warnings: tuple[str, ...] = ()

    @property
    def sides(self) -> tuple["ClaimSide", "ClaimSide"]:
        other = ClaimSide(self.corpus, self.than_task or self.task, self.than)
        return ClaimSide(self.corpus, self.task, self.better), other

    @property
    def hypothesis(self) -> Hashable:
        """The hypothesis under test. A claim and its reverse have the same hypothesis."""
        return frozenset(self.sides), self.subset, self.metric, self.same_within


class ClaimSide(NamedTuple):
    """One side of a test: a row of the study, or a baseline, in one table."""

    corpus: str
    task: str
    name: str


class _Test(NamedTuple):
    """One test of a claim, before Holm's correction. `difference` is None if the test could not be run."""

    verdict: Verdict
    p_value: float | None = None  # None if the test is impossible; Holm's correction then ignores it
    difference: Difference | None = None
    higher_is_better: bool = True
    trivial_baseline: str | None = None  # a baseline that scores at least as well as both rows


def verdicts(
    claims: Sequence[Claim], comparisons: Sequence[Comparison], unfinished: Collection[ClaimSide] = ()
) -> list[Verdict]:
    """Answer each claim in each table that it covers.

    Args:
        claims: The study's claims. Splitting a claim in two, or merging two claims, changes no verdict.
        comparisons: The comparisons of the study's finished runs.
        unfinished: The rows with unfinished runs in each table. Their claims stay undecided, because
            testing again after each seed would inflate the rate of false positives.
    """
    tables = _Tables(comparisons, unfinished)
    tests = [
        tables.test(undecided)
        for number, claim in enumerate(claims, 1)
        for undecided in tables.undecided_verdicts(number, claim)
    ]
    corrected = _corrected_p_values(tests)
    return [
        _decided(test, corrected[test.verdict.hypothesis]) if test.difference else test.verdict
        for test in tests
    ]


class _Tables:
    """A study's comparisons, in which the sides of its claims are looked up."""

    def __init__(self, comparisons: Sequence[Comparison], unfinished: Collection[ClaimSide]) -> None:
        self.comparisons = {(compared.corpus, compared.task): compared for compared in comparisons}
        self.rows = {
            ClaimSide(*table, entry.label): entry
            for table, comparison in self.comparisons.items()
            for entry in comparison.entries
            if entry.is_trained
        }
        self.unfinished = unfinished
        self.joined = cache(Comparison.joined)

    def undecided_verdicts(self, number: int, claim: Claim) -> Iterator[Verdict]:
        """Yield an undecided verdict for each of the claim's tests, even if its runs are unfinished."""
        rows = [*self.rows, *self.unfinished]
        tables = dict.fromkeys((row.corpus, row.task) for row in rows)
        known = {*rows, *(ClaimSide(*table, name) for table in tables for name in BASELINES)}
        for subset, than, metric, (corpus, task) in product(
            claim.subsets or ["novel"], claim.than, claim.metrics, tables
        ):
            undecided = Verdict(number, claim.better, than, metric, corpus, task, claim.than_task, subset)
            if not claim.subsets and (of_conversations := self._conversations(undecided)):
                undecided = replace(undecided, subset=of_conversations.main_subset)
            if claim.covers(corpus, task) and known.issuperset(undecided.sides):
                yield replace(undecided, same_within=claim.same_within)

    def _conversations(self, verdict: Verdict) -> Comparison | None:
        """Return the comparison of conversations that has the claim's metric and all runs of both sides."""
        of_replies = self.comparisons.get((verdict.corpus, verdict.task))
        rows = [self.rows.get(side) for side in verdict.sides if side.name not in BASELINES]
        for comparison in of_replies.conversations if of_replies and all(rows) else ():
            runs = {(entry.task, entry.label): entry.runs for entry in comparison.entries}
            if verdict.metric in comparison.metrics and all(
                row and runs.get((row.task, row.label)) == row.runs for row in rows
            ):
                return comparison
        return None

    def test(self, verdict: Verdict) -> _Test:
        if of_conversations := self._conversations(verdict):
            return _Tables([of_conversations], self.unfinished).test(verdict)
        side, opponent = verdict.sides
        entry, other_entry = self._entry(side, opponent), self._entry(opponent, side)
        test = _Test(replace(verdict, advice="One side of this claim has no finished run."))
        if entry and other_entry:
            with_warnings = replace(verdict, warnings=warnings_of([entry, other_entry]))
            test = self._test(with_warnings, entry, other_entry)
        if waiting := next((candidate for candidate in verdict.sides if candidate in self.unfinished), None):
            # Count the pending test with p = 1, so that its absence cannot make other tests significant.
            return _Test(replace(test.verdict, advice=f"{waiting.name} has unfinished runs."), p_value=1.0)
        return test

    def _entry(self, side: ClaimSide, opponent: ClaimSide) -> Entry | None:
        """Return a side's scores. If the side is a baseline, take it from the opponent's runs."""
        if side.name not in BASELINES:
            return self.rows.get(side)
        if (comparison := self.comparisons.get((side.corpus, side.task))) is None:
            return None
        owner = self.rows.get(side._replace(name=opponent.name), comparison.against)
        return owner.baselines.get(side.name)

    def _test(self, verdict: Verdict, entry: Entry, other_entry: Entry) -> _Test:
        comparison = self.comparisons[verdict.corpus, entry.task]
        subset, name = verdict.subset, verdict.metric
        if entry.results[0].responses != other_entry.results[0].responses:
            advice = "The two tasks have different references, so a paired test is not possible."
            return _Test(replace(verdict, advice=advice))
        if comparison.setup and subset not in comparison.setup.subsets:
            advice = f"These conversations are only in the subset {comparison.main_subset}."
            return _Test(replace(verdict, advice=advice))
        if other_entry.task != entry.task:
            comparison = self.joined(comparison, self.comparisons[verdict.corpus, other_entry.task])
        difference = comparison.difference(entry, other_entry, subset, name)
        if difference is None or (higher_is_better := comparison.metrics[name].higher_is_better) is None:
            return _Test(
                replace(verdict, advice=_untestable_reason(comparison, [entry, other_entry], subset, name))
            )
        verdict = replace(verdict, gap=difference.gap)
        if not difference.of_methods:  # the test lacks the variation between seeds
            return _Test(replace(verdict, advice="A verdict needs at least 2 training seeds per row. Try 3."))
        margin = verdict.same_within
        p_value = difference.p_value if margin is None else _equivalence_p_value(difference, margin)
        trivial = (name for name in _TRIVIAL_BASELINES if self._is_as_good_as_both(name, verdict, comparison))
        return _Test(verdict, p_value, difference, higher_is_better, next(trivial, None))

    def _is_as_good_as_both(self, baseline: str, verdict: Verdict, comparison: Comparison) -> bool:
        """Return whether neither side beats `baseline`, as built from that side's training data."""
        if baseline in (verdict.better, verdict.than):
            return False
        direction = 1 if comparison.metrics[verdict.metric].higher_is_better else -1
        for side, opponent in (verdict.sides, verdict.sides[::-1]):
            owner = opponent if side.name in BASELINES else side
            entries = self._entry(side._replace(name=baseline), owner), self._entry(side, opponent)
            trivial, tested = (
                entry and comparison.estimates(entry, verdict.subset).get(verdict.metric) for entry in entries
            )
            if not (trivial and tested) or direction * round(trivial.score - tested.score, 12) < 0:
                return False
        return True


def warnings_of(entries: Sequence[Entry]) -> tuple[str, ...]:
    """Return each of the entries' warnings once, prefixed with the labels of the entries that have it."""
    labels: dict[str, set[str]] = {}
    for entry in entries:
        for warning in entry.warnings:
            labels.setdefault(warning, set()).add(entry.label)
    return tuple(f"{', '.join(sorted(names))}: {warning}" for warning, names in labels.items())


def _untestable_reason(comparison: Comparison, entries: Sequence[Entry], subset: str, metric: str) -> str:
    """Return the reason why two entries cannot be tested."""
    if comparison.setup and not comparison.is_testable(subset):
        return f"There are fewer than {FEWEST_DIALOGUES} conversations."
    if any(metric in part.metrics for part in comparison.conversations):
        return "Not all runs of both rows held conversations with the same openings, turns and partner."
    if not comparison.is_testable(subset, metric):
        return f"Fewer than {FEWEST_DIALOGUES} test dialogues are {subset}."
    if metric in unshared_likelihoods(entries):
        return _INCOMPARABLE_LIKELIHOODS[metric]
    is_measured = all(metric in results.packed_statistics for entry in entries for results in entry.results)
    described = comparison.metrics.get(metric)
    if is_measured and described and described.tested and described.higher_is_better is not None:
        return "Too few test dialogues have a score in this metric."
    return "This metric is missing from one of the rows, or has no significance test."


def _corrected_p_values(tests: Sequence[_Test]) -> dict[Hashable, float]:
    """Apply Holm's correction to the distinct hypotheses on each corpus, task and subset.

    A test that compares two tasks is in both tasks' families, and takes the larger corrected p-value.
    """
    families: dict[tuple[str, str, str], dict[Hashable, float]] = {}
    for verdict, p_value, *_ in tests:
        for side in verdict.sides if p_value is not None else ():
            family = families.setdefault((side.corpus, side.task, verdict.subset), {})
            # The p-values of a claim and its reverse may differ by rounding, so keep the larger.
            family[verdict.hypothesis] = max(p_value or 0, family.get(verdict.hypothesis, 0))
    corrected: dict[Hashable, float] = {}
    for family in families.values():
        for hypothesis, p_value in zip(family, holm(list(family.values())), strict=True):
            corrected[hypothesis] = max(p_value, corrected.get(hypothesis, 0))
    return corrected


def _decided(test: _Test, corrected_p: float) -> Verdict:
    assert test.difference is not None and test.p_value is not None
    gap_low, gap_high = test.difference.interval
    verdict = replace(
        test.verdict, p=corrected_p, gap_low=gap_low, gap_high=gap_high, p_uncorrected=test.p_value
    )
    # Lower the significance level by the factor by which Holm's correction raised p. The interval then
    # excludes the null hypothesis exactly when the corrected p-value rejects it.
    level = SIGNIFICANT * (test.p_value / corrected_p if corrected_p and test.p_value else 1)
    is_significant = corrected_p < SIGNIFICANT
    if verdict.same_within is None:
        verdict = _superiority(verdict, test.difference, level, is_significant, test.higher_is_better)
    else:
        verdict = _equivalence(verdict, test.difference, level, is_significant, verdict.same_within)
    if test.trivial_baseline:
        advice = (
            f"This metric cannot rank the rows, because the {test.trivial_baseline} baseline "
            "scores at least as well as both."
        )
        return replace(verdict, verdict=UNRANKED, bound=None, advice=advice)
    return verdict


def _superiority(
    verdict: Verdict, difference: Difference, level: float, is_significant: bool, higher_is_better: bool
) -> Verdict:
    """Fill in the verdict from the two-sided test of whether one row is better."""
    low, high = difference.interval_at(level)
    if is_significant:
        answer = SUPPORTED if (difference.gap > 0) == higher_is_better else CONTRADICTED
        return replace(verdict, verdict=answer, low=low, high=high)
    low, high = _with_missing_grades(difference, low, high)
    bound = high if higher_is_better else -low
    advice = f"The CI allows a gain of up to {number_text(bound, high - low)}."
    if difference.is_reversible:
        advice = f"The ungraded replies could reverse the gap. {advice}"
    return replace(verdict, low=low, high=high, bound=bound, advice=advice)


def _equivalence(
    verdict: Verdict, difference: Difference, level: float, is_significant: bool, margin: float
) -> Verdict:
    """Fill in the verdict from two one-sided tests of whether the gap is within ±`margin`."""
    low, high = _with_missing_grades(difference, *difference.interval_at(2 * level))
    if is_significant:
        answer = SUPPORTED if abs(difference.gap) < margin else CONTRADICTED
        return replace(verdict, verdict=answer, low=low, high=high)
    bound = max(-low, high)
    advice = f"The CI allows a difference of up to {number_text(bound, high - low)}."
    if _missing_grades_cross(difference, margin):
        advice = f"The ungraded replies could move the gap across the margin. {advice}"
    return replace(verdict, low=low, high=high, bound=bound, advice=advice)


def _equivalence_p_value(difference: Difference, margin: float) -> float:
    """Return the one-sided p-value for the gap against the nearer end of the margin."""
    if _missing_grades_cross(difference, margin):
        return 1.0
    return difference.p_beyond(abs(margin - abs(difference.gap)))


def _missing_grades_cross(difference: Difference, margin: float) -> bool:
    """Return whether replies that a metric left ungraded could move the gap across ±`margin`."""
    low, high = _with_missing_grades(difference, difference.gap, difference.gap)
    return difference.extremes is not None and any(low <= end <= high for end in (-margin, margin))


def _with_missing_grades(difference: Difference, low: float, high: float) -> tuple[float, float]:
    """Widen an interval to hold the gap under any scores for the replies that the metric left ungraded."""
    ends = (low, high, *(difference.extremes or ()))
    return min(ends), max(ends)


def number_text(value: float, width: float, sign: str = "") -> str:
    """Format a gap or an end of its interval, with more decimals if the interval's `width` is small."""
    return f"{value:{sign}z.{4 if 0 < width < 0.05 else 2}f}"
