"""What a study's verdicts say, mostly on the scores that docs/results/ keeps."""

from dataclasses import replace

import pytest
import yaml
from scipy import optimize, stats

from retort.studies.claims import verdict_grid, verdicts
from retort.studies.runner import StudyRunner
from retort.studies.spec import Study
from retort.studies.tables import study_groups
from retort_core.errors import UserError
from tests.retort.made_up_metrics import with_grade, write_corpus
from tests.retort.real_runs import ROOT
from tests.retort.small_studies import study_here

KEPT = "hdld_dailydialog_small"
OVERLAPS = ["bleu1", "bleu2", "bleu3", "bleu4", "dist1", "dist2", "f1_char", "f1_word"]


@pytest.fixture(scope="module")
def groups():
    conduct = StudyRunner(KEPT, {}, ROOT / "docs" / "results" / KEPT, None)
    return study_groups(conduct.study, conduct.kept(), {})


def answers(folder, groups, *claims):
    (folder / "study.yaml").write_text(yaml.safe_dump({"extends": KEPT, "claims": list(claims)}))
    return verdicts(Study.read(str(folder / "study.yaml"), {}).claims, groups, ())


def claim(better, than, metric, **more):
    return {"better": better, "than": than, "in": metric, **more}


@pytest.fixture(scope="module")
def found(tmp_path_factory, groups):
    return answers(
        tmp_path_factory.mktemp("claims"),
        groups,
        claim("AdaLabel", "Transformer", "bleu2", subset="all"),
        claim("HDLD", "Transformer", "dist2"),
        claim("AdaLabel", "constant", "bleu2"),
        claim("HDLD", ["Transformer", "AdaLabel"], ["perplexity", *OVERLAPS]),
        claim("HDLD", "Transformer", "bleu4"),
        claim("HDLD", "Transformer", "f1_gain"),
    )


def test_a_metric_that_a_trivial_baseline_wins_cannot_rank_two_rows(found):
    bleu, distinct, against_constant = found[:3]
    assert (bleu.verdict, distinct.verdict) == ("unranked", "unranked") and bleu.p < 0.05
    assert "cannot rank them, since constant" in bleu.advice and "since parrot" in distinct.advice
    assert against_constant.verdict == "contradicted"


def test_an_interval_excludes_zero_just_when_the_corrected_p_decides(found):
    tested = [one for one in found if one.p is not None]
    assert all((one.low > 0 or one.high < 0) == (one.p < 0.05) for one in tested)
    assert {one.p < 0.05 for one in tested} == {True, False}


def test_an_undecided_claim_says_what_it_rules_out(found):
    *others, newer_metric = found
    assert "do not both have this score" in newer_metric.advice
    undecided = [one for one in others if one.verdict == "undecided"]
    assert "perplexity" in {one.metric for one in undecided}
    for one in undecided:
        most_gain = -one.low if one.metric == "perplexity" else one.high
        assert one.advice == f"Any gain is below {most_gain:.2f}." and one.bound == most_gain


def test_same_within_is_two_one_sided_tests(found, groups, tmp_path):
    plain = found[-2]
    half_width = plain.high - plain.gap
    # The ordinary test's interval and p give away the standard error and the degrees of freedom.
    freedom = optimize.brentq(
        lambda freedom: (
            stats.t.isf(plain.p / 2, freedom) / stats.t.isf(0.025, freedom) - plain.gap / half_width
        ),
        1,
        1000,
    )
    error = half_width / stats.t.isf(0.025, freedom)
    low, high = stats.t.interval(0.9, freedom, plain.gap, error)
    claims = [
        claim("HDLD", "Transformer", "bleu4", same_within=float(high * share)) for share in (1.01, 0.99)
    ]
    equal = answers(tmp_path, groups, *claims, claim("AdaLabel", "Transformer", "perplexity", same_within=1))
    inside, outside, far = equal
    assert [one.verdict for one in equal] == ["supported", "undecided", "contradicted"]
    assert (inside.low, inside.high) == pytest.approx((low, high), abs=1e-6)
    assert inside.p == pytest.approx(stats.t.sf((1.01 * high - plain.gap) / error, freedom), rel=1e-4)
    assert outside.advice == f"Any difference is below {high:.2f}." and far.p < 0.05 < outside.p
    assert (
        verdict_grid(equal, groups).lines[2].cells[0] == "AdaLabel is within 1 of Transformer in Perplexity"
    )


@pytest.mark.parametrize("margin", [0, -1, "nan", "inf", "half", [1], None])
def test_a_margin_must_be_a_positive_number(tmp_path, margin):
    with pytest.raises(UserError, match="same_within of claim 1"):
        answers(tmp_path, [], claim("HDLD", "Transformer", "bleu4", same_within=margin))


def test_too_few_novel_dialogues_give_no_verdict_unless_a_subset_is_named(groups, tmp_path):
    (group,) = groups
    examples = [replace(row, novel=row.novel and int(row.dialogue) < 5) for row in group.examples]
    plain = claim("Transformer", "AdaLabel", "perplexity")
    default, named = answers(
        tmp_path, [replace(group, examples=examples)], plain, plain | {"subset": "clean"}
    )
    assert (default.subset, default.verdict, default.gap) == ("novel", "undecided", None)
    assert (named.subset, named.verdict) == ("clean", "supported")


@pytest.mark.slow
def test_missing_grades_decide_no_claim_that_they_could_reverse(tmp_path):
    count = len(write_corpus(tmp_path / "corpus", 20))
    rows = {}
    for name, graded_every in (("Gibberish", 3), ("Plain", 1)):
        rows[name] = {"replies": [str(tmp_path / f"{name}{seed}.txt") for seed in range(2)]}
        for seed in range(2):
            grade = "good" if name == "Gibberish" else "fair"
            lines = [f"{seed} {'zzz' if place % graded_every else grade}" for place in range(count)]
            (tmp_path / f"{name}{seed}.txt").write_text("\n".join(lines))
    settings = {"data": "custom", "data.root": str(tmp_path / "corpus")}
    study = {
        "settings": settings,
        "rows": rows,
        "claims": [claim("Gibberish", "Plain", "grade", subset="all")],
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    (better,) = study_here(tmp_path / "study.yaml", tmp_path / "out", *with_grade(tmp_path))[0]["claims"]
    assert (better["verdict"], better["gap"]) == ("undecided", 1) and better["low"] < 0
    assert "ungraded replies could reverse it" in better["advice"]
