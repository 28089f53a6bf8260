"""Findings: one sentence for each standard question about a comparison, with the figures behind it.

An example is "kNN helps on novel examples". Leaked examples come from test dialogues that nearly copy
training data, and novel examples from dialogues that neither copy nor paraphrase it.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import zip_longest
from statistics import fmean, geometric_mean
from typing import NamedTuple

from datamodules.settings import SPLIT_TITLES
from evaluation.conversations.catalogue import CONVERSATION_METRICS, TURNS_TO_LOOP
from evaluation.scores.context_use import SUBSTANTIAL_RATIO, log_ratio_over_seeds
from evaluation.statistics.significance import FEWEST_DIALOGUES, SIGNIFICANT, Difference, holm
from retort.reports.comparison import DAGGER, Comparison
from retort.reports.display import examples_text, gap_text, score_text, subset_meanings
from retort.reports.entries import Entry
from retort.reports.headlines import RELEVANCE, headline_metrics, judged_subsets, shown_subsets
from retort.run.diagnostics import GOOD_RECALL


class Finding(NamedTuple):
    claim: str  # the sentence, such as "kNN helps on novel examples"
    figures: str = ""  # the numbers that support it
    single_seed: bool = False  # true if based on one training seed, which a dagger marks
    merit: float = 0  # how favourable the result is; merging tasks keeps the figures with the lowest merit
    tasks: str = ""  # the tasks in which the claim holds, in words
    baseline: str | None = None  # the baseline that the figures quote

    @property
    def scope(self) -> str:
        """The dagger and the tasks, which follow the claim."""
        return (DAGGER if self.single_seed else "") + (f" ({self.tasks})" if self.tasks else "")

    @property
    def ending(self) -> str:
        """All of the text that follows the claim."""
        return self.scope + (f": {self.figures}." if self.figures else ".")


class Gap(NamedTuple):
    """The difference in one metric between a table's row and the row that it is tested against."""

    title: str
    difference: Difference
    p_value: float
    direction: int  # 1 if higher is better, -1 if lower is better

    @property
    def sign(self) -> int:
        """The outcome: 1 if the row is significantly better, -1 if significantly worse, otherwise 0."""
        if self.p_value < SIGNIFICANT:
            return self.direction if self.difference.gap > 0 else -self.direction
        return 0

    @property
    def gain(self) -> float:
        return self.direction * self.difference.gap

    @property
    def standardised_gain(self) -> float:
        """The gain in units of its margin of error, which is comparable between metrics."""
        return self.gain / max(self.difference.margin, 1e-12)

    def text(self, label: str, flipped: bool = False) -> str:
        """Format the gap with its confidence interval. `flipped` gives it from the other row's side."""
        gap, *ends = (
            -value if flipped else value for value in (self.difference.gap, *self.difference.interval)
        )
        low, high = sorted(ends)
        caveat = ""
        if self.difference.is_reversible:
            caveat = ", but the ungraded replies could reverse it"
        elif not self.sign and (low > 0 or high < 0):
            caveat = ", but not significant after correcting for multiple tests"
        return f"{gap_text(gap)} {label} (95% CI {score_text(low)} to {score_text(high)}{caveat})"


def findings(comparison: Comparison) -> list[Finding]:
    """Return the findings about the system that the others are tested against, on the main subset."""
    subset = comparison.main_subset
    if comparison.is_testable(subset):
        about_systems = [*_against_baselines(comparison), *_copy_on_leaked(comparison)]
        for entry in (row for row in comparison.entries if row.is_trained and row is not comparison.against):
            about_systems.append(
                (_knn_effect if _adds_knn_to(entry, comparison.against) else _other_system)(comparison, entry)
            )
        about_systems += _perplexities(comparison)
    else:
        count = comparison.dialogues_in(subset)
        split = SPLIT_TITLES[comparison.split]
        kind = split if subset == "all" else f"{subset} {split}"
        claim = f"There are too few {kind} dialogues to compare the systems"
        about_systems = [
            Finding(claim, f"found {count}, but at least {FEWEST_DIALOGUES} are needed", merit=count)
        ]
    return [
        *about_systems,
        *_context_use(comparison),
        *_low_recall_indexes(comparison),
        *_wrong_language(comparison),
        *(finding for part in comparison.conversations for finding in _about_conversations(part)),
    ]


def findings_across_tasks(comparisons: Sequence[Comparison]) -> list[Finding]:
    """Return each claim once, with the tasks in which it holds and the least favourable figures."""
    by_claim: dict[tuple[str, bool], dict[str, Finding]] = {}
    # Take every task's first finding, then every second one, to keep answers to one question together.
    for nth_findings in zip_longest(*map(findings, comparisons)):
        for comparison, finding in zip(comparisons, nth_findings, strict=True):
            if finding is not None:
                by_claim.setdefault((finding.claim, finding.single_seed), {})[comparison.task] = finding
    tasks, merged = [comparison.task for comparison in comparisons], []
    for by_task in by_claim.values():
        task, worst = min(by_task.items(), key=lambda entry: entry[1].merit)
        differ = any(finding.figures != worst.figures for finding in by_task.values())
        figures = f"weakest result, in {task}: {worst.figures}" if differ else worst.figures
        merged.append(worst._replace(figures=figures, tasks=_named_tasks(by_task, tasks)))
    return merged


def _named_tasks(chosen: Collection[str], tasks: Sequence[str]) -> str:
    others = [task for task in tasks if task not in chosen]
    if not others:
        return "all tasks" if len(tasks) > 1 else ""
    if len(others) + 1 < len(chosen):
        return f"all tasks but {', '.join(others)}"
    return ", ".join(task for task in tasks if task in chosen)


def findings_title(comparison: Comparison) -> str:
    subset = comparison.main_subset
    if not comparison.is_testable(subset):
        return comparison.title
    return f"{comparison.title}, {examples_text(subset, comparison.sizes)}"


def findings_legend(comparisons: Sequence[Comparison], shown: Sequence[Finding]) -> dict[str, str]:
    """Return the meaning of each term and mark in the `shown` findings about `comparisons`."""
    legend = {}
    if any(finding.single_seed for finding in shown):
        legend[DAGGER] = "Based on one training seed. For three: python train.py -m seed=0,1,2"
    legend["F1-gain"] = "Word overlap with the reference above chance: relevance, not quality."
    subsets = {subset for comparison in comparisons for subset in shown_subsets(comparison)}
    if any(comparison.main_subset == "novel" for comparison in comparisons):
        subsets.add("novel")
    meanings = subset_meanings(comparisons[0].split)
    legend |= {name: f"{meaning.capitalize()}." for name, meaning in meanings.items() if name in subsets}
    if any(
        not comparison.named_subset
        and not comparison.is_testable("novel")
        and comparison.is_testable("clean")
        for comparison in comparisons
    ):
        legend["clean"] = (
            f"{meanings['clean'].capitalize()}. "
            "For findings on clean examples, run retort compare --subset clean."
        )
    return legend


def _gaps(
    comparison: Comparison, entry: Entry, cells: Sequence[tuple[str, str]]
) -> dict[tuple[str, str], Gap]:
    """Return the gap in each cell, which is a (subset, metric) pair.

    The p-values are already Holm-corrected across rows. Here they are corrected again, across the cells.
    """
    gaps = {}
    for subset, name in cells:
        score, metric = comparison.scores(subset)[entry].get(name), comparison.metrics[name]
        if score and score.difference and score.p_value is not None:
            gaps[subset, name] = Gap(
                metric.title, score.difference, score.p_value, 1 if metric.higher_is_better else -1
            )
    corrected = holm([gap.p_value for gap in gaps.values()])
    return {cell: gap._replace(p_value=p) for (cell, gap), p in zip(gaps.items(), corrected, strict=True)}


def _headline_gaps(comparison: Comparison, entry: Entry, metrics: Sequence[str]) -> dict[str, Gap]:
    """Return the row's gaps on the main subset, by metric."""
    gaps = _gaps(comparison, entry, [(comparison.main_subset, name) for name in metrics])
    return {name: gap for (_, name), gap in gaps.items()}


def _against_baselines(comparison: Comparison) -> Iterator[Finding]:
    """Yield a finding for each headline metric, which quotes the strongest baseline."""
    model = comparison.against
    where = f"in {comparison.setup_name}" if comparison.setup else f"on {comparison.main_subset} examples"
    # The `random` baseline never repeats itself, so losing to it in repetition or loops would say nothing.
    names = [
        name
        for name in headline_metrics(comparison)
        if not comparison.setup or name not in CONVERSATION_METRICS
    ]
    gaps = {entry: _headline_gaps(comparison, entry, names) for entry in model.baselines.values()}
    for name in names:
        column = [(entry, by_metric[name]) for entry, by_metric in gaps.items() if name in by_metric]
        if not column:
            continue
        # A gap is the baseline's score relative to the model's, so a sign of -1 means that the model wins.
        baseline, strongest = max(column, key=lambda pair: (pair[1].sign, pair[1].gain))
        verdict = {
            -1: "beats every baseline",
            0: "does not significantly beat the best baseline",
            1: "loses to a baseline",
        }[strongest.sign]
        yield Finding(
            f"{model.label} {verdict} in {strongest.title} {where}",
            strongest.text(f"against {baseline.label}", flipped=True),
            not strongest.difference.of_methods,
            -strongest.gain,
            baseline=baseline.system,
        )


def _copy_on_leaked(comparison: Comparison) -> Iterator[Finding]:
    """Yield a finding if the copy baseline beats the model on leaked examples."""
    if "leaked" not in judged_subsets(comparison)[1:]:
        return
    if entry := comparison.against.baselines.get("copy"):
        for gap in _gaps(comparison, entry, [("leaked", RELEVANCE)]).values():
            if gap.sign > 0:
                claim = f"The {entry.label} baseline beats {comparison.against.label} on leaked examples"
                yield Finding(
                    claim, gap.text(gap.title), not gap.difference.of_methods, gap.gain, baseline="copy"
                )


def _other_system(comparison: Comparison, entry: Entry) -> Finding:
    """Compare another trained system. Quote its clearest significant win and loss, if it has any."""
    by_metric = _headline_gaps(comparison, entry, headline_metrics(comparison))
    gaps = sorted(by_metric.values(), key=lambda gap: -abs(gap.standardised_gain))
    clearest = {sign: signed[0] for sign in (1, -1) if (signed := [gap for gap in gaps if gap.sign == sign])}
    row, other = entry.label, comparison.against.label
    if comparison.setup:  # lower is better in most scores of conversations, so "above" would mislead
        claim = {
            (): f"{row} does not differ significantly from {other} in {comparison.setup_name}",
            (1,): f"{row} does better than {other} in {comparison.setup_name}",
            (-1,): f"{row} does worse than {other} in {comparison.setup_name}",
            (1, -1): f"{row} does partly better and partly worse than {other} in {comparison.setup_name}",
        }[tuple(clearest)]
    else:
        claim = {
            (): f"{row} does not differ significantly from {other}",
            (1,): f"{row} scores above {other}",
            (-1,): f"{row} scores below {other}",
            (1, -1): f"{row} scores above {other} in some metrics and below in others",
        }[tuple(clearest)]
    single_seed = not gaps[0].difference.of_methods
    if single_seed and not entry.shares_checkpoints_with(comparison.against):
        claim = f"With these checkpoints, {claim}"
    quoted = list(clearest.values()) or gaps[:1]
    return Finding(claim, ", ".join(gap.text(gap.title) for gap in quoted), single_seed, quoted[-1].gain)


def _gaps_by_subset(comparison: Comparison, entry: Entry, metric: str) -> dict[str, Gap]:
    gaps = _gaps(comparison, entry, [(subset, metric) for subset in judged_subsets(comparison)])
    return {subset: gap for (subset, _), gap in gaps.items()}


def _adds_knn_to(entry: Entry, model: Entry) -> bool:
    folders = {run.path for run in model.runs}
    return (entry.system, model.system) == ("knn", "model") and any(run.path in folders for run in entry.runs)


def _knn_effect(comparison: Comparison, entry: Entry) -> Finding:
    subset, gaps = comparison.main_subset, _gaps_by_subset(comparison, entry, RELEVANCE)
    main = gaps[subset]
    helps_only_leaks = main.sign < 1 and "leaked" in gaps and gaps["leaked"].sign > 0
    if helps_only_leaks:
        verdict = "helps only on leaked examples" + (", and hurts on novel examples" if main.sign else "")
        figures = ", ".join(gap.text(f"{gap.title} on {name} examples") for name, gap in gaps.items())
    else:
        effect = {1: "helps", 0: "makes no significant difference", -1: "hurts"}[main.sign]
        verdict, figures = f"{effect} on {subset} examples", main.text(main.title)
    name = "kNN" if sum(row.system == "knn" for row in comparison.entries) == 1 else entry.label
    return Finding(f"{name} {verdict}", figures, not main.difference.of_methods, main.gain)


def _perplexities(comparison: Comparison) -> Iterator[Finding]:
    """Yield a finding on how kNN or exemplars change the perplexity of the same model."""
    for entry in (row for row in comparison.entries if row.system in ("knn", "model+exemplars")):
        if not entry.shares_checkpoints_with(comparison.against):
            continue
        gaps = _gaps_by_subset(comparison, entry, "perplexity")
        if main := gaps.get(comparison.main_subset):
            verdict = {1: "lowers", 0: "does not significantly change", -1: "raises"}[main.sign]
            figures = ", ".join(gap.text(f"on {name} examples") for name, gap in gaps.items())
            claim = f"{entry.label} {verdict} perplexity"
            yield Finding(claim, figures, not main.difference.of_methods, main.gain)


def _context_use(comparison: Comparison) -> Iterator[Finding]:
    """Yield a finding on whether shuffling the contexts raises the model's perplexity."""
    model = comparison.against
    uses = (results.diagnostics.get("context") for results in model.results)
    by_seed = {seed: use for seed, use in zip(model.seeds, uses, strict=True) if use}
    if not by_seed:
        return
    true, shuffled = (
        geometric_mean(use[name] for use in by_seed.values())
        for name in ("perplexity", "shuffled_perplexity")
    )
    figures = f"perplexity is {true:.1f} with the true contexts and {shuffled:.1f} with shuffled contexts"
    if (subset := next(iter(by_seed.values()))["subset"]) != comparison.main_subset:
        figures = f"on {subset} examples, {figures}"
    if (log_ratio := log_ratio_over_seeds(list(by_seed.values()))) is None:
        yield Finding(
            f"There are too few dialogues to test whether {model.label} uses the dialogue context",
            figures,
            merit=shuffled / true,
        )
        return
    low, high = (math.exp(min(end, 700)) for end in log_ratio.interval)  # the cap prevents an overflow
    if low <= 1:
        verdict = "shows no significant use of"
    else:
        verdict = "uses" if log_ratio.gap >= math.log(SUBSTANTIAL_RATIO) else "makes little use of"
    claim = f"{model.label} {verdict} the dialogue context"
    yield Finding(
        claim, f"{figures} (95% CI of the ratio {low:.2f} to {high:.2f})", not log_ratio.of_methods, low
    )


def _low_recall_indexes(comparison: Comparison) -> Iterator[Finding]:
    for entry in (row for row in comparison.entries if row.system == "knn"):
        indexes = [index for results in entry.results if (index := results.diagnostics.get("index"))]
        worst = min(indexes, key=lambda index: index["recall"], default=None)
        if worst and worst["recall"] < GOOD_RECALL:
            yield Finding(
                f"The index has low recall, which may lower the scores of {entry.label}",
                f"knn.index={worst['name']} finds {worst['recall']:.0%} of the nearest neighbours",
                merit=worst["recall"],
            )


def _about_conversations(comparison: Comparison) -> Iterator[Finding]:
    """Yield the findings of a comparison of conversations."""
    model = comparison.against
    looping = 100 - fmean(scores.by_turn[TURNS_TO_LOOP][-1] or 0 for scores in model.conversations)
    verdict = "loops in most of" if looping > 50 else "loops in some of" if looping else "never loops in"
    turns = comparison.scores(comparison.main_subset)[model][TURNS_TO_LOOP].value
    yield Finding(
        f"{model.label} {verdict} its {comparison.setup_name}",
        f"{looping:.3g}% of them loop, and the mean number of turns without a loop is {turns:.1f}"
        if looping
        else "",
        merit=-looping,
    )
    if not comparison.is_testable(comparison.main_subset):
        count = comparison.dialogues_in(comparison.main_subset)
        claim = f"There are too few {comparison.setup_name} to compare the systems"
        yield Finding(claim, f"found {count}, but at least {FEWEST_DIALOGUES} are needed", merit=count)
        return
    yield from _against_baselines(comparison)
    for entry in comparison.entries:
        if entry.is_trained and entry is not model:
            yield _other_system(comparison, entry)


def _wrong_language(comparison: Comparison) -> Iterator[Finding]:
    model = comparison.against
    percent = fmean(results.scores["all"].get("wrong_language", 0) for results in model.results)
    if percent >= 1:
        yield Finding(
            f"{model.label} gives replies in the wrong language",
            f"{percent:.0f}% of its replies",
            merit=-percent,
        )
