"""Which of a study's stored results count: those with the wanted fingerprint, wherever they lie."""

import json
import shutil
import sys

import pytest

from datamodules.dialogue import Corpus, Dialogue
from retort.launch.locking import locked
from retort.pipeline.stages.score import Score
from retort.pipeline.stages.test import SystemStage
from retort.run.folder import RunFolder
from retort.run.migrations import read_config
from retort.run.migrations.identities import checked_against_inputs, fingerprint_of_stamp
from retort.studies.runner import StudyRunner
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.marks import for_release
from tests.retort.real_runs import ROOT
from tests.retort.small_studies import results, study_file, study_here

OLD_STUDY = ROOT / "tests" / "retort" / "study_of_0_4_0"
ROWS = {
    "Base": {"model": "gpt", "model.pretrained": "base", "knn": "none", "trainer.max_steps": 1},
    "Other tool": {"replies": "replies.txt"},
}
DATA = {"data": "custom", "data.root": "chats", "decode.max_tokens": 2}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, causal_folders):
    home = tmp_path_factory.mktemp("study")
    shutil.copytree(causal_folders["gpt2"], home / "base")
    shutil.copytree(OLD_STUDY / "chats", home / "chats")
    shutil.copy(OLD_STUDY / "replies.txt", home)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        study_here(study_file(home, settings=DATA, rows=ROWS), home / "out")
    return home


@pytest.fixture
def home(finished, tmp_path, monkeypatch):
    """A copy of the study with its inputs, so that every path differs from the one that it ran with."""
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "home"))
    return tmp_path / "home"


def changes(file, out, config_dir=None):
    runner = StudyRunner(str(file), {}, out, config_dir)
    return {run.title: run.changes() for run in runner.remaining}


@pytest.mark.parametrize(
    ("row", "key", "stored"),
    [
        ("Base", "data.root", "scores"),
        ("Base", "model.pretrained", "runs"),
        ("Other tool", "replies", "scores"),
    ],
)
def test_a_mistyped_path_is_an_error_except_in_a_report(home, row, key, stored):
    before = results(home / "out")
    shutil.rmtree(home / "out" / ("scores" if stored == "runs" else "runs"))
    file = study_file(home, settings=DATA, rows=ROWS | {row: ROWS[row] | {key: str(home / "typo")}})
    for words in ([], ["--plan"]):
        with pytest.raises(UserError, match=f"row {row}: {key}=.*typo is missing"):
            study_here(file, home / "out", *words)
    assert study_here(file, home / "out", "--report")[0]["done"] == 2
    assert results(home / "out") == before
    assert study_here(file, home / "out", "--row", *ROWS.keys() - {row})[1] == []


def test_editing_a_local_models_config_outdates_its_runs(home):
    assert changes(home / "study.yaml", home / "out") == {}
    config = home / "base" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"layer_norm_epsilon": 0.1}))
    expected = {"Base, seed=0": ["the content of model.pretrained.config"]}
    assert changes(home / "study.yaml", home / "out") == expected
    assert study_here(home / "study.yaml", home / "out")[1] == ["Base seed=0"]
    old, new = (RunFolder(home / "out" / path) for path in ("replaced/Base/seed=0.1", "runs/Base/seed=0"))
    assert old.best_checkpoint.read_bytes() != new.best_checkpoint.read_bytes()


def test_a_raised_revision_outdates_kept_scores_and_spares_the_stages_before_it(home, monkeypatch):
    monkeypatch.setattr(SystemStage, "revision", SystemStage.revision + 1)
    assert study_here(home / "study.yaml", home / "out")[1] == ["Base seed=0"]
    old, new = (RunFolder(home / "out" / path) for path in ("replaced/Base/seed=0.1", "runs/Base/seed=0"))
    assert new.best_checkpoint.samefile(old.best_checkpoint)
    assert not new.predictions("model").samefile(old.predictions("model"))

    for part in ("runs", "replaced"):
        shutil.rmtree(home / "out" / part)
    assert changes(home / "study.yaml", home / "out") == {}
    monkeypatch.setattr("retort.pipeline.runner.AUDIT_REVISION", 99)
    monkeypatch.setattr(Score, "revision", 99)
    found = changes(home / "study.yaml", home / "out")
    assert [sorted(named) for named in found.values()] == [
        ["Retort's audit stage", "Retort's score stage"]
    ] * 2


@pytest.mark.parametrize(
    ("gone", "names", "words"),
    [
        (None, ("Other tool", "Base"), []),
        ("runs", ("New", "Newer"), []),
        ("runs", ("Other tool", "Base"), ["--report"]),
        ("scores", ("New", "Newer"), ["--report"]),
    ],
)
def test_a_renamed_row_costs_nothing(home, gone, names, words):
    out, renamed = home / "out", dict(zip(ROWS, names, strict=True))
    before = {
        (task, subset, renamed.get(row, row), metric): line["score"]
        for (task, subset, row, metric), line in results(out).items()
    }
    if gone:
        shutil.rmtree(out / gone)
    file = study_file(home, settings=DATA, rows={renamed[name]: row for name, row in ROWS.items()})
    assert study_here(file, out, "--plan")[0]["runs"] == 0
    assert study_here(file, out, *words)[1] == []
    assert {cell: line["score"] for cell, line in results(out).items()} == before
    folders = {name.replace(" ", "_") for name in names}
    assert {path.parent.name for path in out.glob("scores/*/*.gz")} == folders
    assert {path.parts[-3] for path in out.glob("runs/*/*/run.json")} == (
        set() if gone == "runs" else folders
    )


def test_what_kills_have_left_goes_unless_a_job_is_writing_it(home):
    out = home / "out"
    folders = (
        "",
        "scores",
        "scores/Base",
        "figures",
        "runs/Base/seed=0/checkpoints",
        "replaced/Old/seed=0.1",
    )
    busy = RunFolder(out / "runs/Other_tool/file=1")
    for folder in (*(out / name for name in folders), busy.path):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".file.7.partial").write_text("half")
    with locked(busy):
        study_here(home / "study.yaml", out)
    assert [path.parent for path in out.rglob("*.partial")] == [busy.path]
    study_here(home / "study.yaml", out)
    assert list(out.rglob("*.partial")) == []


LOADING_RERANKER = """
from lightning_modules.inference.reranker import Reranker

class Loading(Reranker):
    def __init__(self):
        open("weights that only the cluster has")
"""


def test_planning_loads_no_reranker_and_no_metric(home, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (home / "loading_reranker.py").write_text(LOADING_RERANKER)
    row = ROWS["Base"] | {"rerank._target_": "loading_reranker.Loading", "rerank.name": "loading"}
    row |= {"metrics": "bleurt", "metrics.bleurt.model": str(home / "absent")}
    file = study_file(home, settings=DATA, rows={"Base": row})
    assert "rerank._target_" in changes(file, home / "out", home)["Base, seed=0"]


@pytest.mark.parametrize(
    "name",
    [
        "retrieval_dailydialog_small",
        *for_release("hdld_replication", "conversations_dailydialog_small", "preferences_dailydialog_small"),
    ],
)
def test_the_kept_scores_of_the_manuals_results_are_not_outdated(monkeypatch, tmp_path, name):
    monkeypatch.setenv("RETORT_CACHE", str(tmp_path))  # which has no corpus
    assert changes(name, ROOT / "docs" / "results" / name) == {}


def test_the_kept_scores_of_release_0_4_0_are_not_outdated(monkeypatch, tmp_path):
    monkeypatch.setenv("RETORT_CACHE", str(tmp_path))  # which has no corpus
    assert changes("hdld_dailydialog_small", OLD_STUDY.with_name("scores_of_0_4_0")) == {}


@pytest.fixture
def old_study(tmp_path, monkeypatch):
    monkeypatch.chdir(home := shutil.copytree(OLD_STUDY, tmp_path / "old"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield home
    sys.modules.pop("counted", None)


LOW_RECALL = {"Low recall, seed=0": ["Retort's index stage"]}


@pytest.mark.release
def test_a_folder_of_release_0_4_0_redoes_only_the_faulty_row_and_reuses_its_model(old_study):
    file, out, ideas = (old_study / name for name in ("study.yaml", "out", "ideas"))
    for summary in out.glob("runs/*/*/metrics.json"):  # a metric's identity holds its file's path
        summary.write_text(summary.read_text().replace("/study/", f"{old_study}/"))
    assert changes(file, out, ideas) == LOW_RECALL
    file.write_text(f"{file.read_text()}  Beams: {{knn: none, decode.beams: 2}}\n")
    summary, started = study_here(file, out, "--config-dir", ideas)
    assert (started, summary["done"]) == (["Low recall seed=0", "Beams seed=0"], 4)
    old, new, beams = (
        RunFolder(out / path)
        for path in ("replaced/Low_recall/seed=0.1", "runs/Low_recall/seed=0", "runs/Beams/seed=0")
    )
    assert new.best_checkpoint.stat().st_nlink > 1 and beams.best_checkpoint.stat().st_nlink > 1
    assert (new.datastore("en") / "keys.bin").samefile(old.datastore("en") / "keys.bin")
    assert ("en-en", "all", "Plain", "f1_gain") in results(out)
    assert changes(file, out, ideas) == {}


@pytest.mark.parametrize("gone", ["scores", *for_release("runs")])
def test_results_of_release_0_4_0_still_notice_edited_files(old_study, gone):
    shutil.rmtree(old_study / "out" / gone)
    paths = [old_study / name for name in ("study.yaml", "out", "ideas")]
    assert changes(*paths) == LOW_RECALL
    for name in ("words.txt", "ideas/counted.py", "replies.txt"):
        (old_study / name).write_text((old_study / name).read_text() + "# edited\n")
    assert sorted(changes(*paths)["Other tool, file=1"]) == [
        f"the content of {label}" for label in ("counted.py", "metrics.counted.words", "model.file")
    ]


@pytest.mark.release
def test_a_folder_of_release_0_4_0_that_ran_in_mixed_precision_is_tested_again(old_study):
    RunFolder(old_study / "out/runs/Plain/seed=0").update_record(precision="bf16-mixed")
    found = changes(*(old_study / name for name in ("study.yaml", "out", "ideas")))
    assert found == LOW_RECALL | {"Plain, seed=0": ["Retort's test model stage"]}


@pytest.mark.parametrize(
    ("dialogue", "template", "faulty"),
    [
        ({}, False, []),
        ({}, True, ["fit"]),
        ({"grounding": "Be kind."}, False, ["test model"]),
        ({"group": "one customer"}, False, ["audit"]),
    ],
)
def test_lora_with_a_template_and_grounded_or_grouped_data_outdate_release_0_4_0(
    tmp_path, dialogue, template, faulty
):
    if template:
        (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    folder = RunFolder(OLD_STUDY / "out/runs/Plain/seed=0")
    values = read_config(folder.config) | {"metrics": {}}
    values["lora"]["enabled"], values["model"]["pretrained"] = True, str(tmp_path)
    corpus = Corpus({"train": [Dialogue({"en": ("Hi.", reply)}, **dialogue) for reply in ("Yes.", "No.")]})
    stamp = fingerprint_of_stamp(read_json(folder.path / "study.json"))
    checked = checked_against_inputs(stamp, values, lambda: None, lambda: corpus)
    assert [name for name in stamp.revisions if checked.revisions[name] < stamp.revisions[name]] == faulty
