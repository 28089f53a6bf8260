"""What a comparison shows: one sentence for each question, with the gap that decides it."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import zip_longest
from statistics import fmean, geometric_mean
from typing import NamedTuple

from evaluation.catalogue import METRICS
from evaluation.context_use import log_ratio_over_seeds
from evaluation.significance import FEWEST_DIALOGUES, SIGNIFICANT, Difference, holm
from retort.reports.comparison import DAGGER, Group
from retort.reports.display import gap_text, score_text
from retort.reports.layout import MORE_SEEDS
from retort.reports.methods import Method

_HEADLINE_METRICS = ("bleu1", "bleu2", "bleu4")  # and those that the runs have added
_KNN_METRIC = "bleu4"  # which kNN-Chat's paper leads with
_GOOD_RECALL = 0.9


class Finding(NamedTuple):
    claim: str
    figures: str = ""
    of_checkpoints: bool = False  # so another seed may undo it
    merit: float = 0  # of the same claim in several tasks, the one with the least is quoted
    tasks: str = ""  # those of a run's tasks that it holds for, in words

    @property
    def ending(self) -> str:
        """What follows the claim."""
        scope = DAGGER * self.of_checkpoints + (f" ({self.tasks})" if self.tasks else "")
        return scope + (f": {self.figures}." if self.figures else ".")


class Gap(NamedTuple):
    """A row's lead over the row that it is tested against, in one score."""

    title: str
    difference: Difference
    p_value: float
    direction: int  # 1 if higher is better, and else -1

    @property
    def sign(self) -> int:
        """1 if the row is significantly better, -1 if it is worse, and else 0."""
        return self.direction * (1 if self.difference.gap > 0 else -1) * (self.p_value < SIGNIFICANT)

    @property
    def gain(self) -> float:
        return self.direction * self.difference.gap

    @property
    def lead(self) -> float:
        """In units of the margin, which compare between scores."""
        return self.gain / max(self.difference.margin, 1e-12)

    def text(self, where: str = "", flipped: bool = False) -> str:
        gap, *ends = (
            -value if flipped else value for value in (self.difference.gap, *self.difference.interval)
        )
        low, high = sorted(ends)
        by_chance = ", which may be chance among many tests" * (not self.sign and (low > 0 or high < 0))
        return f"{gap_text(gap)} {self.title}{where} ({score_text(low)} to {score_text(high)}{by_chance})"


def findings(group: Group) -> list[Finding]:
    """About the system that the others are tested against, on the examples that training gives away least."""
    if (subset := fairest_subset(group)) is None:
        clean = group.dialogues_in("clean")
        figures = f"{clean}, where it takes {FEWEST_DIALOGUES}"
        found = [Finding("Too few test dialogues are clean to compare the systems", figures, merit=clean)]
    else:
        found = list(_against_baselines(group, subset))
        for method in (row for row in group.methods if row.is_trained and row is not group.against):
            is_its_knn = method.system == "knn" and group.against.stands_for(method.runs[0])
            found.append((_knn if is_its_knn else _rival)(group, method, subset))
        found += _perplexities(group, subset)
    return [*found, *_context(group), *_poor_indexes(group), *_language(group)]


def findings_across_tasks(groups: Sequence[Group]) -> list[Finding]:
    """Each verdict once, with the tasks that it holds for and the figures of the least favourable one."""
    by_verdict: dict[tuple[str, bool], dict[str, Finding]] = {}
    # By position, so that differing answers to one question stand together.
    for position in zip_longest(*map(findings, groups)):
        for group, finding in zip(groups, position, strict=True):
            if finding is not None:
                by_verdict.setdefault((finding.claim, finding.of_checkpoints), {})[group.task] = finding
    tasks, merged = [group.task for group in groups], []
    for by_task in by_verdict.values():
        task, worst = min(by_task.items(), key=lambda entry: entry[1].merit)
        differ = any(finding.figures != worst.figures for finding in by_task.values())
        figures = f"at worst, in {task}, {worst.figures}" if differ else worst.figures
        merged.append(worst._replace(figures=figures, tasks=_named_tasks(by_task, tasks)))
    return merged


def _named_tasks(chosen: Collection[str], tasks: Sequence[str]) -> str:
    others = [task for task in tasks if task not in chosen]
    if not others:
        return "all tasks" if len(tasks) > 1 else ""
    if len(others) + 1 < len(chosen):
        return f"all but {', '.join(others)}"
    return ", ".join(task for task in tasks if task in chosen)


def findings_title(group: Group) -> str:
    subset = fairest_subset(group)
    if subset is None:
        return group.title
    return f"{group.title}, {group.sizes[subset]:,} {subset} examples" + " (too few are novel)" * (
        subset == "clean"
    )


def findings_legend(groups: Sequence[Group]) -> str:
    legend = ["Brackets hold 95% intervals."]
    if any(fairest_subset(group) == "clean" for group in groups):
        legend += [
            f"It takes {FEWEST_DIALOGUES} novel test dialogues to tell a gain from a leak, since the clean "
            "ones include paraphrases of training dialogues."
        ]
    if any(finding.of_checkpoints for group in groups for finding in findings(group)):
        legend += [f"{DAGGER} This holds for single checkpoints, and another seed may undo it.", MORE_SEEDS]
    return " ".join(legend)


def short_legend(groups: Sequence[Group], found: Sequence[Finding]) -> str:
    """For a run's summary, which shows `found`."""
    subsets = {fairest_subset(group) or "clean" for group in groups if "clean" in group.sizes}
    sentences = {
        f"{DAGGER} Another seed may undo this; try -m seed=0,1,2.": any(
            finding.of_checkpoints for finding in found
        ),
        "Intervals are 95%.": any("(" in finding.figures for finding in found),
        "Novel examples neither copy nor paraphrase a training dialogue.": "novel" in subsets,
        "Too few examples are novel, and clean ones include paraphrases of training dialogues.": (
            "clean" in subsets
        ),
        "Leaked examples nearly copy a training dialogue.": any(
            "clean" not in group.sizes for group in groups
        ),
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def fairest_subset(group: Group) -> str | None:
    """The subset that training gives away least, of those with enough dialogues for a test."""
    return next((name for name in ("novel", "clean") if group.dialogues_in(name) >= FEWEST_DIALOGUES), None)


def _gaps(group: Group, method: Method, cells: Sequence[tuple[str, str]]) -> dict[tuple[str, str], Gap]:
    """By subset and metric. The tables' p-values are corrected again, for looking at several."""
    gaps = {}
    for subset, name in cells:
        score, metric = group.scores(subset)[method].get(name), group.metrics[name]
        if score and score.difference and score.p_value is not None:
            gaps[subset, name] = Gap(
                metric.title, score.difference, score.p_value, 1 if metric.higher_is_better else -1
            )
    corrected = holm([gap.p_value for gap in gaps.values()])
    return {cell: gap._replace(p_value=p) for (cell, gap), p in zip(gaps.items(), corrected, strict=True)}


def _headline_gaps(group: Group, method: Method, subset: str) -> list[Gap]:
    added = [
        name
        for name, metric in group.metrics.items()
        if name not in (*METRICS, "perplexity") and metric.higher_is_better is not None
    ]
    return list(_gaps(group, method, [(subset, name) for name in (*_HEADLINE_METRICS, *added)]).values())


def _against_baselines(group: Group, subset: str) -> Iterator[Finding]:
    """It quotes the model's worst showing."""
    gaps = [
        (method.label, gap)
        for method in group.methods
        if not method.is_trained
        for gap in _headline_gaps(group, method, subset)
    ]
    if not gaps:
        return
    beats_all = [all(other.sign < 0 for _, other in gaps if other.title == gap.title) for _, gap in gaps]
    if any(beats_all):
        verdict = "beats the baselines" + " in only some scores" * (not all(beats_all))
    else:
        verdict = (
            f"does not {'beat' if any(gap.sign > 0 for _, gap in gaps) else 'clearly beat'} the baselines"
        )
    label, worst = max(gaps, key=lambda pair: (pair[1].sign, pair[1].lead))
    figures = worst.text(f" against {label}", flipped=True)
    yield Finding(f"{group.against.label} {verdict}", figures, not worst.difference.of_methods, -worst.gain)


def _rival(group: Group, method: Method, subset: str) -> Finding:
    """It quotes the clearest gap in each direction that is found, or else the nearest to one."""
    gaps = sorted(_headline_gaps(group, method, subset), key=lambda gap: -abs(gap.lead))
    clearest = {sign: signed[0] for sign in (1, -1) if (signed := [gap for gap in gaps if gap.sign == sign])}
    verdict = {
        (): "cannot be told from",
        (1,): "scores above",
        (-1,): "scores below",
        (1, -1): "wins some scores and loses others against",
    }[tuple(clearest)]
    is_single = not gaps[0].difference.of_methods
    is_retrained = is_single and not method.shares_checkpoints(group.against)
    claim = "With these checkpoints, " * is_retrained + f"{method.label} {verdict} {group.against.label}"
    quoted = list(clearest.values()) or gaps[:1]
    return Finding(claim, ", ".join(gap.text() for gap in quoted), is_single, quoted[-1].gain)


def _knn(group: Group, method: Method, subset: str) -> Finding:
    cells = [(name, _KNN_METRIC) for name in (subset, "leaked") if name in group.sizes]
    gaps = {name: gap for (name, _), gap in _gaps(group, method, cells).items()}
    fair, helps_leaks = gaps[subset], "leaked" in gaps and gaps["leaked"].sign > 0
    verdict = {
        1: f"helps on {subset} examples",
        0: "helps only on leaked examples"
        if helps_leaks
        else f"makes no clear difference on {subset} examples",
        -1: f"hurts on {subset} examples" + ", and helps only on leaked ones" * helps_leaks,
    }[fair.sign]
    quotes_both = helps_leaks and fair.sign < 1
    figures = ", ".join(gap.text(f" on {name}") for name, gap in gaps.items()) if quotes_both else fair.text()
    name = "kNN" if sum(row.system == "knn" for row in group.methods) == 1 else f"kNN ({method.label})"
    return Finding(f"{name} {verdict}", figures, not fair.difference.of_methods, fair.gain)


def _perplexities(group: Group, subset: str) -> Iterator[Finding]:
    """What kNN or exemplars do to the same model's perplexity, on fair and on leaked examples."""
    for method in (row for row in group.methods if row.system in ("knn", "model+exemplars")):
        cells = [(name, "perplexity") for name in (subset, "leaked") if name in group.sizes]
        if "perplexity" not in group.metrics or not method.shares_checkpoints(group.against):
            continue
        gaps = {name: gap._replace(title="on") for (name, _), gap in _gaps(group, method, cells).items()}
        if fair := gaps.get(subset):
            verdict = {1: "lowers", 0: "does not clearly change", -1: "raises"}[fair.sign]
            figures = ", ".join(gap.text(f" {name}") for name, gap in gaps.items())
            yield Finding(
                f"{method.label} {verdict} perplexity", figures, not fair.difference.of_methods, fair.gain
            )


def _context(group: Group) -> Iterator[Finding]:
    model = group.against
    by_seed = {run.seed: use for run in model.runs if (use := run.metrics.get("context", {}).get(group.task))}
    if not by_seed:
        return
    true, shuffled = (
        geometric_mean(use[name] for use in by_seed.values())
        for name in ("perplexity", "shuffled_perplexity")
    )
    figures = f"perplexity {true:.1f}, or {shuffled:.1f} with shuffled ones"
    if (log_ratio := log_ratio_over_seeds(list(by_seed.values()))) is None:
        yield Finding(
            f"There are too few dialogues to test {model.label}'s use of context",
            figures,
            merit=shuffled / true,
        )
        return
    low, high = (math.exp(min(end, 700)) for end in log_ratio.interval)
    claim = f"{model.label} {'uses' if low > 1 else 'shows no use of'} its contexts"
    yield Finding(claim, f"{figures} ({low:.2f} to {high:.2f} times)", not log_ratio.of_methods, low)


def _poor_indexes(group: Group) -> Iterator[Finding]:
    for method in (row for row in group.methods if row.system == "knn"):
        recalls = [recall for run in method.runs if (recall := run.recall(group.task)) is not None]
        if recalls and min(recalls) < _GOOD_RECALL:
            yield Finding(
                f"A poor index may weaken {method.label}",
                f"knn.index={method.settings['knn.index']} finds {min(recalls):.0%} of the nearest keys",
                merit=min(recalls),
            )


def _language(group: Group) -> Iterator[Finding]:
    model = group.against
    share = fmean(
        run.scores(model.system, group.task).get("all", {}).get("wrong_language", 0) for run in model.runs
    )
    if share >= 1:
        yield Finding(
            f"{model.label} gives replies in the wrong language", f"{share:.0f}% of them", merit=-share
        )
