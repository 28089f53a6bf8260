"""Rows of a study that start from another row's model, or train on its preference pairs."""

import gzip
import re
import shutil

import pytest

from retort.commands.pairs import pairs
from retort.pipeline.stages.fit import Fit
from retort.run.folder import RunFolder
from retort.run.migrations import read_config
from retort.studies.runner import StudyRunner
from retort.studies.schema import shipped_studies
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.retort.made_up_runs import command_output, compared
from tests.retort.real_runs import ROOT, SMALL, retort, train_here
from tests.retort.slurm_cluster import slurm_cluster
from tests.retort.small_studies import results, study_file, study_here

SETTINGS = {
    "knn": "none",
    "decode.max_tokens": 3,
    "pairs.count": 30,
    "data.limit": 20,
    "data.test_examples": 20,
}
MBR = {"rerank": "mbr", "rerank.candidates": 3}
ON_MBR = {"model_from": "MBR", "pairs_from": "MBR"}
DPO = ON_MBR | {"model": "dpo"}
ROWS = {"DPO": DPO, "MBR": MBR}  # a row may come before its parent


def changed_study(folder, rows=ROWS, **content):
    return study_file(folder, **{"settings": SETTINGS, "seeds": [0, 1], "rows": rows} | content)


def runner_of(folder, out, rows=ROWS, chosen=(), **content):
    return StudyRunner(str(changed_study(folder, rows, **content)), {}, out, None, chosen)


def titles(runs):
    return [run.title for run in runs]


@pytest.fixture(scope="module")
def finished(shared_folder):
    def run(folder):
        _, started = study_here(changed_study(folder), folder / "out")
        assert started == ["MBR seed=0", "MBR seed=1", "DPO seed=0", "DPO seed=1"]

    return shared_folder("parents", run) / "out"


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def test_each_seed_builds_on_its_parent_and_shares_its_table(finished):
    for seed in (0, 1):
        child, parent = (RunFolder(finished / f"runs/{row}/seed={seed}") for row in ("DPO", "MBR"))
        config = read_config(child.config)
        assert config["model"]["pretrained"] == str(parent.path)
        assert config["data"]["preferences"] == str(parent.pairs("en-en"))
        child_data, parent_data = (folder.read_record()["data"]["contents"] for folder in (child, parent))
        assert child_data["test"] == parent_data["test"]  # this hash covers the leaked and novel flags
    cell = "en-en", "all", "DPO", "bleu1"
    by_hand = compared(*finished.glob("runs/*/*"))
    assert results(finished)[cell]["runs"] == by_hand[cell]["runs"] == "2"
    assert {key[2] for key in results(finished)} == {"DPO", "MBR", "copy", "parrot", "random", "constant"}


def test_kept_scores_hold_no_path_and_leave_nothing_to_run(finished, tmp_path):
    out = tmp_path / "out"
    shutil.copytree(finished / "scores", out / "scores")
    assert not any(b"runs/" in gzip.decompress(path.read_bytes()) for path in out.rglob("*.gz"))
    assert study_here(changed_study(tmp_path), out)[1] == []
    assert results(out) == results(finished)
    # A new row needs its parent's model, which the scores do not hold.
    runner = runner_of(tmp_path, out, ROWS | {"Winners": ON_MBR}, ["Winners"], seeds=[1])
    assert titles(runner.remaining) == ["MBR, seed=1", "Winners, seed=1"]


def test_renaming_both_rows_repeats_nothing(copied, tmp_path):
    rows = {"Best": MBR, "Tuned": DPO | dict.fromkeys(ON_MBR, "Best")}
    assert study_here(changed_study(tmp_path, rows), copied)[1] == []
    assert (copied / "runs/Tuned/seed=1/metrics.json").is_file()


@pytest.mark.parametrize(
    ("change", "changed"),
    [
        ({"optim.lr": 0.1}, ["model_from:optim.lr", "pairs_from:optim.lr"]),
        ({"rerank.candidates": 4}, ["pairs_from:rerank.candidates"]),
        ({"knn": "tuned"}, []),
    ],
)
def test_a_row_is_repeated_only_if_its_parents_model_or_pairs_change(finished, tmp_path, change, changed):
    child, parent = runner_of(tmp_path, finished, {"DPO": DPO, "MBR": MBR | change}, seeds=[0]).runs
    assert not parent.is_done and (child.changes(), child.folder_changes()) == (changed, changed)
    assert child.is_done == bool(child.folders_with_its_model() or not changed) == (not changed)


def test_a_row_does_not_start_after_its_parent_has_failed(tmp_path, monkeypatch):
    runner, rounds = runner_of(tmp_path, tmp_path / "out", chosen=["DPO"], seeds=[0]), []
    monkeypatch.setattr("retort.studies.runner.run_locally", lambda groups, _: not rounds.append(groups))
    assert runner.run(None, False) and [[titles(group) for group in groups] for groups in rounds] == [
        [["MBR, seed=0"]]
    ]
    assert runner.failures() == [
        "DPO, seed=0 did not start, because it needs MBR, seed=0.",
        "MBR, seed=0 did not finish.",
    ]


def test_a_search_waits_for_its_parents_search_and_tests_no_further_seed(tmp_path):
    grid = {"search": {"optim.lr": ["1e-3", "1e-2"]}}
    rows = {"MBR": MBR | grid, "DPO": DPO | grid}
    runner = runner_of(tmp_path, tmp_path / "out", rows, ["DPO"], seeds=[0], search={"seeds": [7]})
    assert titles(run for run in runner.remaining if run.can_start) == [
        "MBR, optim.lr=1e-3-seed=7",
        "MBR, optim.lr=1e-2-seed=7",
    ]
    assert [(run.title, run.is_candidate) for run in runner.remaining if run.values["pairs"]["count"]] == [
        ("MBR, seed=7", True),
        ("MBR, seed=0", False),
    ]


def test_each_variant_builds_on_the_same_variant_or_on_the_only_one(tmp_path):
    rows = {"MBR": MBR, "DPO": DPO, "Both": MBR | {"data.tasks": ["en-en", "de-de"]}}
    rows["On both"] = dict.fromkeys(ON_MBR, "Both")
    runner = runner_of(tmp_path, tmp_path / "out", rows, seeds=[0], each={"data.tasks": ["en-en", "de-de"]})
    files = [run.values["data"]["preferences"] for run in runner.runs if run.parents]
    assert [path.partition("/runs/")[2] for path in files] == [
        "MBR/data.tasks=en-en-seed=0/stages/pairs/en-en.jsonl",
        "MBR/data.tasks=de-de-seed=0/stages/pairs/de-de.jsonl",
        "Both/seed=0/stages/pairs/en-en.jsonl",
        "Both/seed=0/stages/pairs/de-de.jsonl",
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"MBR": MBR, "A": {"model_from": "MRB"}}, "model_from of the row A must be one of MBR, A, not MRB."),
        ({"A": {"model_from": "A"}}, "must not form a cycle, but A needs A."),
        (
            {"A": {"model_from": "B"}, "B": {"pairs_from": "C"}, "C": {"model_from": "A"}},
            "A needs B needs C needs A.",
        ),
        ({"MBR": {}, "A": ON_MBR}, "In the row MBR: Pairs come from a reranker, and this run has none."),
        (
            {"MBR": MBR, "A": ON_MBR | {"model.pretrained": "x"}},
            "A has both model_from and model.pretrained.",
        ),
        ({"MBR": {"replies": "x.txt"}, "A": ON_MBR}, "because MBR only has another tool's replies."),
        (
            {"MBR": MBR | {"pairs.count": "null"}, "A": ON_MBR},
            "pairs_from names a row that has pairs.count=null.",
        ),
        ({"MBR": MBR, "A": ON_MBR | {"data.tasks": ["en-en", "de-de"]}}, "must be a single task"),
        ({"MBR": MBR, "A": ON_MBR | {"data.tasks": "de-de"}}, "data.tasks must be one of en-en, not de-de."),
        (
            {"MBR": MBR | {"each": {"data.tasks": ["en-en", "de-de"]}}, "A": ON_MBR},
            "In the row A: model_from names MBR, whose `each` differs.",
        ),
    ],
)
def test_a_mistake_in_a_rows_parents_is_named(tmp_path, rows, message):
    with pytest.raises(UserError, match=re.escape(message)):
        runner_of(tmp_path, tmp_path / "out", rows, seeds=[0])


@pytest.mark.release
def test_the_plan_estimates_rows_whose_parents_have_not_run(tmp_path):
    plan, _ = study_here(changed_study(tmp_path), tmp_path / "out", "--plan")
    assert (plan["runs"], plan["fits"]) == (4, 4) and plan["rows"]["DPO"]["seconds"] > 0
    assert "the method of MBR" in plan["rows"]["DPO"]["basis"][0] and not (tmp_path / "out").exists()


@pytest.mark.release
def test_a_row_scores_as_the_same_commands_do_by_hand(finished, tmp_path, without_report):
    settings = [f"{key}={value}" for key, value in SETTINGS.items() if key != "pairs.count"]
    parent, file = train_here(tmp_path / "parent", *settings), tmp_path / "pairs.jsonl"
    file.write_text(command_output(pairs, parent.path, "rerank=mbr", "rerank.candidates=3", "--count", 30))
    on_pairs = ["model=dpo", f"model.pretrained={parent.path}", f"data.preferences={file}"]
    child = train_here(tmp_path / "child", *settings, *on_pairs)
    assert (
        read_json(child.metrics)["systems"] == read_json(finished / "runs/DPO/seed=0/metrics.json")["systems"]
    )
    assert compared(parent.path, child.path)["en-en", "all", "dpo", "bleu1"]["against"] == "tiny"


@pytest.mark.release
def test_an_unfinished_row_resumes_after_its_parent_is_renamed(finished, tmp_path, monkeypatch):
    out, fit = tmp_path / "out", Fit.run

    def stop_after_training(stage, run):
        fit(stage, run)
        if run.config.model.pretrained:
            raise UserError("stopped")

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="DPO has not finished"):
        patch.setattr(Fit, "run", stop_after_training)
        study_here(changed_study(tmp_path, seeds=[0]), out)
    checkpoint = (child := RunFolder(out / "runs/DPO/seed=0")).last_checkpoint.stat()
    rows = {"Best": MBR, "DPO": DPO | dict.fromkeys(ON_MBR, "Best")}
    assert study_here(changed_study(tmp_path, rows, seeds=[0]), out)[1] == ["DPO seed=0"]
    assert child.last_checkpoint.stat().st_mtime_ns == checkpoint.st_mtime_ns
    assert (
        read_json(child.metrics)["systems"] == read_json(finished / "runs/DPO/seed=0/metrics.json")["systems"]
    )


@pytest.mark.release
def test_a_parent_with_only_kept_scores_is_run_again_for_a_new_row(finished, tmp_path):
    out = tmp_path / "out"
    shutil.copytree(finished / "scores/MBR", out / "scores/MBR")
    for baseline in (finished / "scores").glob("*.gz"):
        shutil.copy(baseline, out / "scores")
    _, started = study_here(changed_study(tmp_path), out, "--row", "DPO")
    assert len(started) == 4 and results(out) == results(finished) and not (out / "replaced").exists()


@pytest.mark.release
def test_the_shipped_study_runs_at_the_demos_size(tmp_path):
    file, out = tmp_path / "study.yaml", tmp_path / "out"
    file.write_text(shipped_studies()["preferences_dailydialog_small"].read_text().replace(" 3e-5,", ""))
    small = [*SMALL, "data=demo", "model.pretrained=null", "data.limit=null", "data.test_examples=null"]
    small += ["decode.max_tokens=3", "pairs.count=30", "metrics=none", "seeds=1"]
    summary, started = study_here(file, out, *small)
    candidates = [f"optim.lr={rate}-seed=0" for rate in ("1e-5", "1e-4")]
    assert started == [
        *("MBR seed=0", "Greedy seed=1", "MBR seed=1"),
        *(f"{row} {candidate}" for row in ("Trained on winners", "DPO") for candidate in candidates),
        *("Trained on winners seed=1", "DPO seed=1"),
    ]
    assert [claim["gap"] is None for claim in summary["claims"]] == [
        claim["metric"] == "coherence" for claim in summary["claims"]
    ]
    assert read_json(out / "runs/MBR+search/seed=0/metrics.json")["split"] == "valid"
    assert study_here(file, out, *small)[1] == []


@pytest.mark.release
def test_the_shipped_study_shares_its_first_models_with_the_study_that_it_extends(tmp_path, monkeypatch):
    monkeypatch.setenv("RETORT_CACHE", str(tmp_path))
    ours, extended = (
        StudyRunner(f"{name}_dailydialog_small", {}, tmp_path / "out", None)
        for name in ("preferences", "retrieval")
    )
    assert {run.fit for run in ours.runs if not run.parents} == {run.fit for run in extended.runs}
    assert not any(run.values["metrics"] for search in ours.searches for run in search.runs)


@pytest.mark.release
def test_a_second_round_of_pairs_pools_its_seeds_too(copied, tmp_path):
    rows = {"MBR": MBR, "DPO": DPO | MBR, "Again": DPO | dict.fromkeys(ON_MBR, "DPO")}
    _, started = study_here(changed_study(tmp_path, rows), copied)
    assert started == ["DPO seed=0", "DPO seed=1", "Again seed=0", "Again seed=1"]
    assert results(copied)["en-en", "all", "Again", "bleu1"]["runs"] == "2"


@pytest.mark.release
def test_the_manuals_study_runs(tmp_path):
    page = (ROOT / "docs/studies.md").read_text().partition("## Building on another row")[2]
    (tmp_path / "study.yaml").write_text(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[0])
    words = [*SMALL, "seeds=0", "pairs.count=30", "decode.max_tokens=3"]
    _, started = study_here(tmp_path / "study.yaml", tmp_path / "out", *words)
    assert started == ["MBR seed=0", "Winners seed=0", "DPO seed=0"]


@pytest.mark.release
def test_parallel_jobs_give_the_same_results(finished, tmp_path):
    ended = retort("study", changed_study(tmp_path), "--out", tmp_path / "out", "--jobs", "2")
    assert ended.returncode == 0 and results(tmp_path / "out") == results(finished), ended


@pytest.mark.release
def test_slurm_runs_the_parents_and_then_their_children(finished, tmp_path):
    file, out = changed_study(tmp_path), tmp_path / "out"
    with slurm_cluster():
        ended = retort("study", file, "--out", out, "--slurm", "slurm.cpus_per_task=1")
    assert ended.returncode == 0 and results(out) == results(finished), ended
