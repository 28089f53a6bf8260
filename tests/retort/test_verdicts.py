"""What a study's verdicts say, mostly on the scores of a real study."""

from dataclasses import replace

import pytest
import yaml
from scipy import optimize, stats

from retort.reports.runs import compare_runs, open_results
from retort.run.origin import PRETRAINING_NOTE
from retort.studies.claims import verdicts
from retort.studies.report import Report
from retort.studies.runner import StudyRunner
from retort.studies.schema import Claim
from retort.studies.spec import Study
from retort.studies.verdict_tables import verdict_grid
from retort_core.errors import UserError
from retort_core.files import read_json, write_json
from tests.retort.made_up_metrics import with_grade, write_corpus
from tests.retort.made_up_runs import made_up_run, rewrite
from tests.retort.real_runs import ROOT
from tests.retort.small_studies import study_here

KEPT = "hdld_dailydialog_small"
NO_KNN = {"knn.name": "none"}
OVERLAPS = ["bleu1", "bleu2", "bleu3", "bleu4", "dist1", "dist2", "f1_char", "f1_word"]


@pytest.fixture(scope="module")
def comparisons():
    runner = StudyRunner(KEPT, {}, ROOT / "tests" / "retort" / "scores_of_0_4_0", None)
    return Report(runner.study, runner.runs, runner.kept()).comparisons


def answers(folder, comparisons, *claims):
    (folder / "study.yaml").write_text(yaml.safe_dump({"extends": KEPT, "claims": list(claims)}))
    return verdicts(Study.read(str(folder / "study.yaml"), {}).claims, comparisons)


def claim(better, than, metric, **more):
    return {"better": better, "than": than, "in": metric, **more}


@pytest.fixture(scope="module")
def found(tmp_path_factory, comparisons):
    return answers(
        tmp_path_factory.mktemp("claims"),
        comparisons,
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
    assert (
        "cannot rank the rows, because the constant baseline" in bleu.advice
        and "because the parrot baseline" in distinct.advice
    )
    assert against_constant.verdict == "contradicted"


def test_an_interval_excludes_zero_just_when_the_corrected_p_decides(found):
    tested = [one for one in found if one.p is not None]
    assert all((one.low > 0 or one.high < 0) == (one.p < 0.05) for one in tested)
    assert {one.p < 0.05 for one in tested} == {True, False}


def test_an_undecided_claim_says_what_it_rules_out(found):
    *others, newer_metric = found
    assert "missing from one of the rows" in newer_metric.advice
    undecided = [one for one in others if one.verdict == "undecided"]
    assert "perplexity" in {one.metric for one in undecided}
    for one in undecided:
        most_gain = -one.low if one.metric == "perplexity" else one.high
        assert one.advice == f"The CI allows a gain of up to {most_gain:.2f}." and one.bound == most_gain


def test_same_within_is_two_one_sided_tests(found, comparisons, tmp_path):
    plain = found[-2]
    half_width = plain.gap_high - plain.gap
    # The ordinary test's interval and p give away the standard error and the degrees of freedom.
    freedom = optimize.brentq(
        lambda freedom: (
            stats.t.isf(plain.p_uncorrected / 2, freedom) / stats.t.isf(0.025, freedom)
            - plain.gap / half_width
        ),
        1,
        1000,
    )
    error = half_width / stats.t.isf(0.025, freedom)
    low, high = stats.t.interval(0.9, freedom, plain.gap, error)
    claims = [
        claim("HDLD", "Transformer", "bleu4", same_within=float(high * share)) for share in (1.01, 0.99)
    ]
    claims.append(claim("AdaLabel", "Transformer", "perplexity", same_within=1))
    equal = [answers(tmp_path, comparisons, alone)[0] for alone in claims]  # so that none is corrected
    inside, outside, far = equal
    assert [one.verdict for one in equal] == ["supported", "undecided", "contradicted"]
    assert (inside.low, inside.high) == pytest.approx((low, high), abs=1e-6)
    assert inside.p == pytest.approx(stats.t.sf((1.01 * high - plain.gap) / error, freedom), rel=1e-4)
    assert outside.advice == f"The CI allows a difference of up to {high:.2f}." and far.p < 0.05 < outside.p
    assert (
        verdict_grid(equal, comparisons).lines[2].cells[0]
        == "AdaLabel is within 1 of Transformer in Perplexity"
    )


@pytest.mark.parametrize("margin", [0, -1, "nan", "inf", "half", [1], None])
def test_a_margin_must_be_a_positive_number(tmp_path, margin):
    with pytest.raises(UserError, match="same_within of claim 1"):
        answers(tmp_path, [], claim("HDLD", "Transformer", "bleu4", same_within=margin))


def test_too_few_novel_dialogues_give_no_verdict_unless_a_subset_is_named(comparisons, tmp_path):
    (comparison,) = comparisons
    flags = comparison.dialogues.subsets
    few_novel = [flag.replace("novel", "clean") if place >= 5 else flag for place, flag in enumerate(flags)]
    changed = replace(comparison, dialogues=replace(comparison.dialogues, subsets=few_novel))
    plain = claim("Transformer", "AdaLabel", "perplexity")
    default, named = answers(tmp_path, [changed], plain, plain | {"subset": "clean"})
    assert (default.subset, default.verdict, default.gap) == ("novel", "undecided", None)
    assert (named.subset, named.verdict) == ("clean", "supported")


def test_a_metric_is_unranked_only_by_each_rows_own_baselines(tmp_path):
    """The first run's `constant` is perfect, which says nothing about the other two."""
    runs = [made_up_run(tmp_path / "lucky", {"model.name": "lucky", **NO_KNN}, leaked_every=2)]
    rewrite(runs[0], "constant", lambda row: row.reference)
    runs += [
        made_up_run(tmp_path / f"{name}{seed}", {"model.name": name, "seed": seed, **NO_KNN}, quality=quality)
        for name, quality in (("good", 0.9), ("fair", 0.5))
        for seed in (0, 1)
    ]
    compared = compare_runs(open_results(run.path for run in runs), subsets=())
    (verdict,) = verdicts([Claim(**claim("good", "fair", "f1_word", subset="all"))], compared)
    assert verdict.verdict == "supported"


def test_one_training_seed_gives_a_gap_and_no_verdict(tmp_path):
    runs = [
        made_up_run(tmp_path / name, {"model.name": name, **NO_KNN}, quality=quality)
        for name, quality in (("good", 0.9), ("fair", 0.5))
    ]
    compared = compare_runs(open_results(run.path for run in runs), subsets=())
    (one,) = verdicts([Claim(**claim("good", "fair", "f1_word", subset="all"))], compared)
    assert (one.verdict, one.low) == ("undecided", None) and one.gap > 0
    assert "at least 2 training seeds" in one.advice


def test_a_claim_may_compare_two_tasks(tmp_path):
    runs = [
        made_up_run(
            tmp_path / f"{name}{seed}",
            {"model.name": name, "seed": seed, "data.tasks": [task], **NO_KNN},
            quality=quality,
        )
        for name, task, quality in (("good", "zh-en", 0.9), ("fair", "en-en", 0.5))
        for seed in (0, 1)
    ]
    compared = compare_runs(open_results(run.path for run in runs), subsets=())
    crossed = claim("good", "fair", "f1_word", subset="all", task="zh-en", than_task="en-en")
    (verdict,) = verdicts([Claim(**crossed)], compared)
    assert (verdict.task, verdict.than_task, verdict.verdict) == ("zh-en", "en-en", "supported")


def test_each_kind_of_warning_reaches_the_verdicts_on_its_system(tmp_path):
    context = {"n": 90, "dialogues": 20, "subset": "novel", "ratio": 1.0, "ratio_interval": [0.9, 1.1]}
    runs = [
        made_up_run(tmp_path / f"{seed}", {"seed": seed, "knn.index": "IVF8,PQ4"}, notes=[PRETRAINING_NOTE])
        for seed in (0, 1)
    ]
    write_json(runs[0].metrics, read_json(runs[0].metrics) | {"context": {"en-en": context}})
    for run in runs:
        write_json(run.datastores / "en" / "manifest.json", {"index": {"recall": {"value": 0.5}}})
    claims = [Claim(**claim("tiny", than, "f1_word", subset="all")) for than in ("copy", "tiny + knn")]
    compared = compare_runs(open_results(run.path for run in runs), subsets=())
    plain, with_knn = verdicts(claims, compared)
    pretraining, no_context = plain.warnings
    assert pretraining == f"tiny: {PRETRAINING_NOTE}"
    assert "no use of its context" in no_context and no_context.endswith("(1 of 2 runs).")
    assert [warning.partition(":")[0] for warning in with_knn.warnings] == [
        *["tiny, tiny + knn"] * 2,
        "tiny + knn",
    ]
    assert "knn.index=IVF8,PQ4 finds 50%" in with_knn.warnings[-1]

    grid = verdict_grid([plain, with_knn], compared)
    first, second = (line.cells[-1] for line in grid.lines)
    assert f"Warning for every row: {PRETRAINING_NOTE}" in grid.legend and "IVF8" not in grid.legend
    assert "Warning" not in first and second.count("Warning") == 1 and "IVF8" in second
    assert PRETRAINING_NOTE in verdict_grid([plain], compared).lines[0].cells[-1]

    all_about_knn = verdict_grid([with_knn, replace(with_knn, metric="bleu2")], compared)
    assert not any("Warning" in line.cells[-1] for line in all_about_knn.lines)
    assert "Warning for tiny + knn: " in all_about_knn.legend
    assert all_about_knn.legend.count("IVF8") == all_about_knn.legend.count(PRETRAINING_NOTE) == 1


@pytest.mark.release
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
    assert "ungraded replies could reverse the gap" in better["advice"]
