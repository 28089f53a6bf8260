"""What a comparison shows, in a few sentences."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from evaluation.catalogue import METRICS
from evaluation.significance import SIGNIFICANT, paired_test
from retort.reports.comparison import Group
from retort.reports.display import p_value_text, score_text
from retort.reports.methods import Method

_HEADLINE_METRICS = ("bleu1", "bleu2", "bleu4")  # and those that the runs have added
_KNN_METRIC = "bleu4"  # which kNN-Chat's paper leads with
_MOST_RIVALS = 6
_FEWEST_DIALOGUES = 10  # with fewer, a paired test can hardly find anything


class Finding(NamedTuple):
    claim: str
    grounds: str


class Gap(NamedTuple):
    ours: float
    theirs: float
    p_value: float
    sign: int  # 1 if ours is significantly better, -1 if it is worse, and else 0


def findings(group: Group) -> list[Finding]:
    """About the system that the others are tested against, on the examples that training gives away least."""
    dialogues = {name: len({row.dialogue for row in group.examples_of(name)}) for name in ("novel", "clean")}
    subset, model = (
        next((name for name, n in dialogues.items() if n >= _FEWEST_DIALOGUES), None),
        group.against,
    )
    if subset is None:
        grounds = f"A finding takes {_FEWEST_DIALOGUES}, and there are {dialogues['clean']}."
        return [
            Finding("Too few test dialogues are clean to compare the systems.", grounds),
            *_context(group),
        ]
    others = [method for method in group.methods if method.is_trained and method is not model]
    with_knn = [own for own in others if own.system == "knn" and model.stands_for(own.runs[0])]
    rivals = [own for own in others if own.system != "knn"]  # another model's kNN is left to the tables
    return [
        *_against_baselines(group, subset),
        *(_knn(group, method, subset) for method in with_knn[:_MOST_RIVALS]),
        *(_rival(group, method, subset) for method in rivals[:_MOST_RIVALS]),
        *_context(group),
        *_language(group),
    ]


def _gaps(group: Group, ours: Method, theirs: Method, subset: str) -> dict[str, Gap]:
    added = [
        name
        for name, own in group.metrics.items()
        if name not in METRICS and own.higher_is_better is not None
    ]
    sides = [
        [run.only([*_HEADLINE_METRICS, *added]) for run in group.counts_of(own, subset)]
        for own in (ours, theirs)
    ]
    gaps = {}
    for name, p_value in paired_test(*sides).items():  # type: ignore[arg-type]
        one, other = (fmean(run.tallies[name].score() for run in side) for side in sides)
        sign = 1 if (one > other) == group.metrics[name].higher_is_better else -1
        gaps[name] = Gap(one, other, p_value, sign * (p_value < SIGNIFICANT))
    return gaps


def _against_baselines(group: Group, subset: str) -> Iterator[Finding]:
    model = group.against
    gaps = {own.label: _gaps(group, model, own, subset) for own in group.methods if not own.is_trained}
    clauses: dict[str, str] = {}
    for name in group.metrics if gaps else ():
        if all(name in own for own in gaps.values()):
            better, level = (
                [label for label, own in gaps.items() if own[name].sign == sign] for sign in (-1, 0)
            )
            clauses[name] = (
                f"loses to {_listed(better)}"
                if better
                else f"cannot be told from {_listed(level)}"
                if level
                else "beats them all"
            )
    if clauses:
        wins = [clause == "beats them all" for clause in clauses.values()]
        verdict = (
            "beats the baselines"
            if all(wins)
            else "beats the baselines in only some scores"
            if any(wins)
            else "does not beat the baselines"
        )
        yield Finding(f"{model.label} {verdict}.", _grounds(group, subset, clauses))


def _rival(group: Group, method: Method, subset: str) -> Finding:
    gaps, model = _gaps(group, method, group.against, subset), group.against
    signs = frozenset(gap.sign for gap in gaps.values()) - {0}
    verdict = {
        frozenset(): "cannot be told from",
        frozenset({1}): "scores above",
        frozenset({-1}): "scores below",
    }.get(signs, "wins some scores and loses others against")
    clauses = {name: ("is level", "is better", "is worse")[gap.sign] for name, gap in gaps.items()}
    is_retrained = not set(method.runs) & set(model.runs) and not model.stands_for(method.runs[0])
    luck = " Another training seed could change that." * (
        is_retrained and min(len(method.runs), len(model.runs)) < 2
    )
    return Finding(f"{method.label} {verdict} {model.label}.", _grounds(group, subset, clauses) + luck)


def _knn(group: Group, method: Method, subset: str) -> Finding:
    subsets = dict.fromkeys([subset, *["leaked"] * ("leaked" in group.sizes)])
    gaps = {name: _gaps(group, method, group.against, name)[_KNN_METRIC] for name in subsets}
    on_leaks, examples = "leaked" in gaps and gaps["leaked"].sign > 0, _examples(subset)
    verdict = {
        1: f"helps on {examples}",
        0: "helps only on leaked examples" if on_leaks else f"makes no clear difference on {examples}",
        -1: f"hurts on {examples}" + ", and helps only on leaked ones" * on_leaks,
    }[gaps[subset].sign]
    changes = [
        f"from {score_text(gap.theirs)} to {score_text(gap.ours)} on {_examples(name)} "
        f"(p = {p_value_text(gap.p_value)})"
        for name, gap in gaps.items()
    ]
    name = "kNN" if sum(own.system == "knn" for own in group.methods) == 1 else f"kNN ({method.label})"
    return Finding(f"{name} {verdict}.", f"{METRICS[_KNN_METRIC].title} goes {', and '.join(changes)}.")


def _context(group: Group) -> Iterator[Finding]:
    if own := group.against.runs[0].metrics.get("context", {}).get(group.task):
        low, high = own["ratio_interval"]
        yield Finding(
            f"{group.against.label} {'uses' if low > 1 else 'shows no use of'} its context.",
            f"Its perplexity on {own['n']:,} {_examples(own['subset'])} is {own['perplexity']:.1f}, and "
            f"{own['shuffled_perplexity']:.1f} with shuffled contexts "
            f"({low:.2f} to {high:.2f} times as high).",
        )


def _language(group: Group) -> Iterator[Finding]:
    share = group.against.runs[0].scores("model", group.task).get("all", {}).get("wrong_language", 0)
    if share >= 1:
        yield Finding(f"{group.against.label} gives {share:.0f}% of its replies in the wrong language.", "")


def _grounds(group: Group, subset: str, clauses: dict[str, str]) -> str:
    titles: dict[str, list[str]] = {}
    for name, clause in clauses.items():
        titles.setdefault(clause, []).append(group.metrics[name].title)
    said = "; it ".join(f"{clause} in {_listed(own)}" for clause, own in titles.items())
    return f"On the {group.sizes[subset]:,} {_examples(subset)}, it {said}."


def _examples(subset: str) -> str:
    return "test examples" if subset == "all" else f"{subset} examples"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
