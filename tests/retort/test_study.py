"""`retort study`, against `retort compare` and against runs that were made one by one."""

import gzip
import shutil
import sys
from dataclasses import replace

import pytest

from datamodules.corpora import xdailydialog
from evaluation.scores.baselines import BASELINES
from retort.commands.measure import measure
from retort.commands.study import study
from retort.launch.planning import training_job
from retort.run.folder import RunFolder
from retort.studies.execution import jobs_of
from retort.studies.runner import StudyRunner
from retort.studies.spec import Study
from retort_core.errors import UserError
from retort_core.files import read_json
from retort_core.text import letter_tokens
from tests.retort.made_up_runs import command_output, compared
from tests.retort.real_runs import ROOT, run_here, train_here
from tests.retort.small_studies import results, study_file, study_here
from tests.small_models import demo_corpus

KNN = {"knn": "tuned", "knn.weight": 0.9}
ROWS = {
    "Plain": {"knn": "none"},
    "With <b>kNN</b>": KNN,
    "Beams": KNN | {"decode.beams": 2},
    "Faster": {"knn": "none", "optim": {"lr": 0.02}},
}
CLAIMS = [
    {"better": "With <b>kNN</b>", "than": ["Plain", "Faster", "constant"], "in": "bleu2", "subset": "all"}
]
STUDY = {"seeds": [0, 1], "rows": ROWS, "claims": CLAIMS}


def folder(out, row, seed=0):
    (path,) = out.glob(f"runs/{row}/seed={seed}")
    return RunFolder(path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("study")
    file = study_file(home, **STUDY)
    plan, _ = study_here(file, home / "out", "--plan")
    assert not (home / "out").exists()
    return home / "out", plan, study_here(file, home / "out")[0]


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "out")


def test_the_table_and_the_verdicts_are_those_of_compare(finished):
    out, _, summary = finished
    ours = results(out)
    labels = {"Plain": "A", "With*": "A + knn", "Faster": "B"}
    paths = [folder(out, row, seed).path for row in labels for seed in (0, 1)]
    theirs = compared(
        *paths, *(f"--name={path}={name}" for path, name in zip(paths[::2], "AAB", strict=True))
    )
    names = {
        "Plain": "A",
        "With <b>kNN</b>": "A + knn",
        "Faster": "B",
        "copy": "copy",
        "constant": "constant",
    }
    cells = [cell for cell in ours if cell[2] in names]
    assert {cell[2] for cell in ours} == {*ROWS, "copy", "parrot", "random", "constant"}
    assert {"bleu4", "dist2", "perplexity", "verbatim"} < {cell[3] for cell in cells}
    for task, subset, system, metric in cells:
        mine, other = ours[task, subset, system, metric], theirs[task, subset, names[system], metric]
        assert [mine[key] for key in ("runs", "examples", "compares")] == [
            other[key] for key in ("runs", "examples", "compares")
        ]
        for key in ("score", "sd", "low", "high", "gap", "gap_low", "gap_high", "p_uncorrected"):
            assert float(mine[key] or "nan") == pytest.approx(float(other[key] or "nan"), nan_ok=True)
    verdict, line = summary["claims"][0], theirs["en-en", "all", "A + knn", "bleu2"]
    # The verdict's interval is wider where its p is corrected for the claim's other tests.
    assert verdict["gap"] == pytest.approx(float(line["gap"])) == (verdict["low"] + verdict["high"]) / 2
    assert verdict["high"] >= float(line["gap_high"]) - 1e-9
    assert len(summary["claims"]) == 3 and verdict["gap"] != 0


def test_rows_share_their_equal_stages_and_give_what_a_run_of_their_own_gives(
    finished, tmp_path, without_report
):
    out, plan, _ = finished
    assert (plan["runs"], plan["fits"], plan["done"]) == (8, 4, 0) and plan["seconds"] > 0 < plan["bytes"]
    plain, knn, beams, faster = (folder(out, row, 1) for row in ("Plain", "With*", "Beams", "Faster"))
    assert all(one.best_checkpoint.samefile(plain.best_checkpoint) for one in (knn, beams))
    assert not faster.best_checkpoint.samefile(plain.best_checkpoint)
    assert knn.predictions("model").samefile(plain.predictions("model"))
    assert beams.tuning("en").samefile(knn.tuning("en"))
    alone = train_here(tmp_path, "seed=1", "knn.weight=0.9", "decode.beams=2")
    assert read_json(alone.metrics) == read_json(beams.metrics)


@pytest.mark.release
def test_only_what_is_new_or_changed_runs_and_nothing_is_lost(copied, tmp_path):
    before = results(copied)
    next(copied.glob("scores/copy-*")).unlink()  # which the folders give again
    assert study_here(study_file(tmp_path, **STUDY), copied)[1] == []
    rows = ROWS | {"Beams": {"knn": "none", "decode.beams": 3}, "New": {"knn": "none", "decode": "sample"}}
    file = study_file(tmp_path, **STUDY | {"rows": rows})
    plan, _ = study_here(file, copied, "--plan")
    assert (plan["runs"], plan["fits"]) == (4, 0) and "decode.beams" in plan["rows"]["Beams"]["changed"]
    assert study_here(file, copied)[1] == ["Beams seed=0", "New seed=0", "Beams seed=1", "New seed=1"]
    assert (copied / "replaced/Beams/seed=0.1/predictions/knn.jsonl").is_file()
    file = study_file(tmp_path, **STUDY | {"rows": rows, "seeds": [0, 1, 7]})
    assert study_here(file, copied, "--plan")[0]["fits"] == 2
    summary, started = study_here(file, copied, "--row", "Faster")
    assert (started, summary["runs"]) == (["Faster seed=7"], 4)
    after, cell = results(copied), ("en-en", "all", "Plain", "bleu1")
    assert after[cell] == before[cell] and after["en-en", "all", "Faster", "bleu1"]["runs"] == "3"
    assert "Plain has not finished 1 of its 3 runs" in (copied / "report.html").read_text()
    assert {(one["verdict"], one["p"], one["advice"]) for one in summary["claims"]} == {
        ("undecided", None, "With <b>kNN</b> has unfinished runs.")
    }

    file = study_file(tmp_path, **STUDY)
    assert study_here(file, copied, "--plan")[0]["runs"] == 0
    assert study_here(file, copied)[1] == [] and results(copied) == before
    assert folder(copied, "Beams").predictions("knn").is_file()


def test_no_scores_are_kept_under_settings_that_did_not_make_them(copied, tmp_path, without_report, caplog):
    before, plain = results(copied), folder(copied, "Plain")
    run_here(training_job({"resume": "true", "run_dir": str(plain.path), "knn": "tuned"}, "", None, None))
    study_here(study_file(tmp_path, **STUDY), copied)
    assert plain.predictions("knn").is_file() and results(copied) == before

    queued, edited = (
        StudyRunner(str(study_file(tmp_path, rows={"A": {"decode.beams": beams}})), {}, copied, None).runs
        for beams in (2, 5)
    )
    edited[0].begin()
    assert list(jobs_of(queued)) == [] and "differs in decode.beams" in caplog.text


def test_kept_scores_alone_finish_the_study_and_hold_no_text(finished, tmp_path):
    out = tmp_path / "elsewhere"
    shutil.copytree(finished[0] / "scores", out / "scores")
    summary, started = study_here(study_file(tmp_path, **STUDY), out)
    assert (summary, started) == (finished[2], [])
    for name in ("results.csv", "claims.csv", "tables.md", "tables.tex"):
        assert (out / name).read_bytes() == (finished[0] / name).read_bytes()
    kept = " ".join(
        letter_tokens(" ".join(gzip.decompress(path.read_bytes()).decode() for path in out.rglob("*.gz")))
    )
    lines = [
        " ".join(letter_tokens(line))
        for one in demo_corpus(None).splits["test"]
        for line in one.utterances["en"]
    ]
    assert not [line for line in lines if len(line) > 12 and line in kept] and "pytest" not in kept
    page = (out / "report.html").read_text()
    assert (
        "With &lt;b&gt;kNN" in page
        and "<b>kNN" not in page
        and r"With \textless{}b" in (out / "tables.tex").read_text()
    )

    # The baselines belong to no one row or seed, and equal ones are kept once.
    file = study_file(tmp_path, seeds=[1], rows={"Faster": ROWS["Faster"]})
    study_here(file, out)
    cell = ("en-en", "all", "copy", "bleu2")
    assert results(out)[cell]["score"] == results(finished[0])[cell]["score"]
    (copy,) = out.glob("scores/copy-*")
    copy.unlink()
    with pytest.raises(UserError, match=f"{copy.name} is missing"):
        study_here(file, out)
    for damaged in (copy, out / "scores/Faster/seed=1.json.gz"):
        damaged.write_bytes(b"\x1f\x8b")
        with pytest.raises(UserError, match=f"{damaged.name} is damaged"):
            study_here(file, out)


@pytest.mark.release
def test_a_measure_of_the_folders_joins_the_table(copied, tmp_path):
    (tmp_path / "model.bin").write_text("7")
    words = ["metrics.own._target_=tests.retort.test_measure.OwnJudge", f"metrics.own.judge={tmp_path}"]
    command_output(measure, *copied.glob("runs/Plain/*"), *words)
    claims = [{"better": "Plain", "than": "copy", "in": "own", "subset": "all"}]
    summary, _ = study_here(study_file(tmp_path, **STUDY | {"claims": claims}), copied, "--report")
    assert float(results(copied)["en-en", "all", "Plain", "own"]["score"]) == 7
    assert summary["claims"][0]["gap"] == 0


@pytest.mark.release
def test_a_row_with_other_tokens_leaves_the_other_rows_perplexity_claims(copied, tmp_path):
    claims = [CLAIMS[0] | {"than": ["Plain", "Words"], "in": "perplexity"}]
    rows = ROWS | {"Words": {"knn": "none", "model.vocabulary": 300}}
    summary, _ = study_here(study_file(tmp_path, **STUDY | {"rows": rows, "claims": claims}), copied)
    assert [one["p"] is None for one in summary["claims"]] == [False, True]
    assert "perplexity" not in {cell[3] for cell in results(copied)}


@pytest.mark.release
def test_other_tools_replies_get_each_verdict_and_tasks_pair_by_their_responses(tmp_path):
    references = [line for one in demo_corpus(None).splits["test"] for line in one.utterances["en"][1:]]

    def replies(name, *shares):
        paths = [tmp_path / f"{name}{share}.txt" for share in shares]
        for path, share in zip(paths, shares, strict=True):
            path.write_text(
                "\n".join(line if place % 20 < share else "Well" for place, line in enumerate(references))
            )
        return {"replies": list(map(str, paths))}

    rows = {
        "Good": replies("a", 17, 18, 19),
        "Poor": replies("b", 1, 2, 3),
        "Near": replies("c", 12, 16, 20),
        "One": replies("d", 4),
    }
    rows["Good"]["each"] = {"data.tasks": ["en-en", "zh-en"]}
    pairs = [("Good", "Poor"), ("Poor", "Good"), ("Good", "Near"), ("Good", "One")]
    claims = [{"better": better, "than": than, "in": "f1_word", "subset": "all"} for better, than in pairs]
    claims.append(claims[0] | {"task": "zh-en", "than_task": "en-en"})
    file = study_file(tmp_path, settings={"data.limit": None}, rows=rows, claims=claims)
    good, poor, near, one, crossed = study_here(file, tmp_path / "out")[0]["claims"]
    assert [own["verdict"] for own in (good, poor, near, one, crossed)] == [
        "supported",
        "contradicted",
        "undecided",
        "undecided",
        "supported",
    ]
    assert good["low"] == pytest.approx(-poor["high"]) and near["low"] < 0 < near["high"] == near["bound"]
    assert one["gap"] > 0 and one["low"] is None and "at least 2 training seeds" in one["advice"]
    assert crossed["task"] == "zh-en" and crossed["gap"] == pytest.approx(good["gap"], abs=2)

    (tmp_path / "b1.txt").write_text((tmp_path / "a17.txt").read_text())
    assert study_here(file, tmp_path / "out", "--plan")[0]["rows"]["Poor"]["changed"] == [
        "the content of model.file"
    ]


def test_a_failed_job_stops_no_other(tmp_path):
    file = study_file(tmp_path, settings={"knn": "none"}, rows={"Broken": {"optim.lr": 1e30}, "Sound": {}})
    with pytest.raises(AssertionError, match='"runs": 1'):
        study_here(file, tmp_path / "out")
    assert {cell[2] for cell in results(tmp_path / "out")} == {"Sound", *BASELINES}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": {"A": {}, "B": {"optim.lrr": 1}}}, r"row B: There is no setting optim\.lrr"),
        ({"rows": {"A": {}, "B": {"lora": "default"}}}, "row B: LoRA adapts a pretrained model"),
        ({"rows": {"A": {}, "B": {"data": "dailydialog", "data.root": "/absent"}}}, "row B: .*absent"),
        ({"rows": {"A": {}, "B": {"replies": "absent.txt"}}}, r"row B: .*absent\.txt"),
        ({"rows": {"A": {}, "B": {"system": "knn+mbr"}}}, "row B: system must be one of model, knn"),
        ({"rows": {"A": {}, "B": {"data.turns": "hdld"}}}, "rows A and B test on different examples"),
        ({"rows": {"A": {"each": {"optim.lr": [1, 2]}}}}, "row A: .* tests demo en-en twice"),
        ({"rows": {"A": {"seed": 1}}}, "row A cannot have seed"),
        ({"rows": {"a b": {}, "A_b": {}}}, "would share a folder"),
        ({"rows": {"A": {"model": {"name": "hdld"}}}}, "write `model: hdld`"),
        ({"rows": {"A": {"model.width": 8, "model": {"width": 16}}}}, r"gives model\.width twice"),
        ({"seeds": 3}, "a list, such as"),
        ({"claims": [{"better": "A", "than": "copy", "in": "perplexity"}]}, "copy has no perplexity"),
        ({"rows": {}}, "at least one row"),
        ({"seeds": [1, 1]}, "different numbers"),
        ({"seed": [1]}, "Did you mean seeds"),
        ({"baseline": "C"}, "baseline must be one of A, B"),
        ({"claims": [{"better": "A", "than": "C", "in": "bleu2"}]}, "row of claim 1"),
        ({"claims": [{"better": "A", "than": "B"}]}, "claim 1 lacks `in`"),
        ({"claims": [{"better": "A", "than": "B", "in": "blue2"}]}, "Did you mean bleu2"),
        (
            {"claims": [{"better": "A", "than": "B", "in": "bleu2", "task": "de-de"}]},
            "not both tested on de-de",
        ),
        ({"exhibits": {"Plot": {"kind": "embeddings"}}}, "needs `stages: embeddings` in the row A"),
        ({"extends": "study.yaml"}, "extends itself"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        study_here(study_file(tmp_path, **{"rows": {"A": {}, "B": {}}} | change), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_file_is_read_as_the_command_line_would_be(tmp_path):
    file = tmp_path / "study.yaml"
    file.write_text(
        "settings: {model: hdld, optim: {lr: 1e-4, betas: [0.8, 0.9]}}\n"
        "rows:\n  no: &short {model.length_ratio: 1:4, data.limit: ~}\n"
        "  1.0: {<<: *short, knn: none}\n  Empty:\n",
        encoding="utf-16",
    )
    first, second, third = StudyRunner(str(file), {"optim.lr": "0.5"}, tmp_path, None).runs
    assert [run.row.name for run in (first, second, third)] == ["no", "1.0", "Empty"]
    assert second.values["model"]["length_ratio"] == 0.25 and second.values["optim"]["betas"] == [0.8, 0.9]
    assert third.values["optim"]["lr"] == 0.5 and first.fit == second.fit != third.fit
    assert (first.values["logger"]["group"], first.values["logger"]["job_type"]) == ("study", "no")
    file.write_text("rows:\n  A: {}\n  A: {knn: none}\n")
    with pytest.raises(UserError, match=r"(?s)repeated.*line 3"):
        Study.read(str(file), {})


@pytest.mark.parametrize(
    ("both", "change"),
    [
        ({"trainer.monitor": "bleu2", "trainer.val_replies": 5}, {"decode.beams": 2}),
        ({"callbacks": "early_stopping"}, {"decode.beams": 2}),
        ({"exemplars.train": True, "exemplars": "similar"}, {"exemplars": "random"}),
        ({}, {"trainer.precision": "bf16"}),
    ],
)
def test_rows_whose_training_may_differ_do_not_share_it(tmp_path, both, change):
    file = study_file(tmp_path, settings=both, rows={"A": {}, "B": change})
    first, second = StudyRunner(str(file), {}, tmp_path, None).runs
    assert first.fit != second.fit


OWN_METRIC = """
from dataclasses import dataclass
from evaluation.metric import Metric

@dataclass
class Options:
    text: str = ""

class Own(Metric):
    def __init__(self, options: Options):
        from own_helpers.first import SIZE
"""


def test_a_run_changes_with_all_that_a_users_code_reads(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    request.addfinalizer(lambda: sys.modules.pop("study_metric"))
    (tmp_path / "own_helpers").mkdir()
    texts = {
        "study_metric.py": OWN_METRIC,
        "own_helpers/first.py": "from .second import SIZE",
        "words.txt": "",
    }
    for name, text in (texts | {"own_helpers/second.py": "SIZE = 1", "unrelated.py": ""}).items():
        (tmp_path / name).write_text(text)

    def runner_of(*options):
        rows = {f"R{place}": {"metrics.own.text": text} for place, text in enumerate(options)}
        file = study_file(tmp_path, settings={"metrics.own._target_": "study_metric.Own"}, rows=rows)
        return StudyRunner(str(file), {}, tmp_path / "out", tmp_path)

    def changes_after_editing(name):
        before = runner_of("words.txt").runs[0].planned.fingerprint
        (tmp_path / name).write_text("SIZE = 2")
        return runner_of("words.txt").runs[0].planned.fingerprint.differences(before)

    assert changes_after_editing("unrelated.py") == []
    assert changes_after_editing("words.txt") == ["the content of metrics.own.text"]
    assert changes_after_editing("own_helpers/second.py") == ["the content of import own_helpers/second.py"]
    both = runner_of("/think", "/no_think")
    first, second = (run.planned.fingerprint for run in both.runs)
    assert first.differences(second) == ["metrics.own.text"]
    with pytest.raises(UserError, match="R0 and R1 measure own in different ways"):
        both.check(on_slurm=False)


DEMO = ROOT / "datamodules/corpora/demo_data"


def read_downloaded(request):
    return xdailydialog.read(replace(request, root=request.root or DEMO))


def test_another_copy_of_a_corpus_is_a_change_only_if_its_content_differs(tmp_path):
    root = shutil.copytree(DEMO, tmp_path / "copy")
    file = study_file(tmp_path, rows={"A": {"data.reader": f"{__name__}.read_downloaded"}})

    def changes():
        old, new = (
            StudyRunner(str(file), typed, tmp_path, None).runs[0] for typed in ({}, {"data.root": str(root)})
        )
        return new.planned.fingerprint.differences(old.planned.fingerprint)

    assert changes() == []
    (root / "en_train_human.txt").write_text(f"Well, {(root / 'en_train_human.txt').read_text()}")
    assert changes() == ["the content of data.root"]


def test_the_terminal_shows_every_name_and_score_at_80_columns(finished, tmp_path):
    shown = command_output(study, study_file(tmp_path, **STUDY), "--out", finished[0], "--report")
    assert "…" not in shown and shown.count("\nFaster ") > 1 and "Perplexity" in shown
