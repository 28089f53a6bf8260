"""Hyperparameter searches in a study, against runs that were made one by one."""

import csv
import re
import shutil
from unittest.mock import patch

import pytest

from retort.commands.study import study
from retort.run.folder import RunFolder
from retort.run.migrations import read_config
from retort.run.score_record import ScoreRecord
from retort.studies.runner import StudyRunner
from retort.studies.spec import Study
from retort_core.errors import UserError
from retort_core.files import read_json, write_json
from tests.processes import Process
from tests.retort.made_up_runs import command_output
from tests.retort.real_runs import ROOT, retort
from tests.retort.slurm_cluster import slurm_cluster
from tests.retort.small_studies import results, study_file, study_here

DEMO = ROOT / "datamodules/corpora/demo_data"
SETTINGS = {"knn": "none", "decode.max_tokens": 3}
# In four steps, 1e-5 learns nothing and 1e30 diverges.
RATES = ["1e-5", "2e-2", "1e30"]
STUDY = {"settings": SETTINGS, "seeds": [0], "rows": {"Tuned": {"search": {"optim.lr": RATES}}}}


def changed_study(folder, grid=None, **content):
    rows = {"rows": {"Tuned": {"search": grid}}} if grid else {}
    return study_file(folder, **STUDY | rows | content)


def candidate(out, label):
    return RunFolder(out / "runs/Tuned+search" / label)


def scores_of(summary):
    return [one["score"] for one in summary["searches"][0]["candidates"]]


@pytest.fixture(scope="module")
def finished(shared_folder):
    def run(folder):
        summary, started = study_here(changed_study(folder), folder / "out")
        write_json(folder / "summary.json", summary | {"started": started})

    folder = shared_folder("search", run)
    summary = read_json(folder / "summary.json")
    return folder / "out", summary, summary.pop("started")


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "out")


def test_the_best_candidate_on_novel_validation_examples_is_tested_with_its_own_model(finished):
    out, summary, started = finished
    assert started == [*(f"Tuned optim.lr={rate}-seed=0" for rate in RATES), "Tuned seed=0"]
    slow, fast = (candidate(out, f"optim.lr={rate}-seed=0") for rate in RATES[:2])
    expected = [
        read_json(run.metrics)["systems"]["model"]["en-en"]["novel"]["perplexity"] for run in (slow, fast)
    ]
    (search,) = summary["searches"]
    assert expected[1] < expected[0] and scores_of(summary) == pytest.approx([*expected, None])
    assert [one["status"] for one in search["candidates"]] == ["ranked", "winner", "diverged"]
    assert (search["winner"], search["trainings"], search["warnings"]) == ({"optim.lr": "2e-2"}, 3, [])
    assert RunFolder(out / "runs/Tuned/seed=0").best_checkpoint.samefile(fast.best_checkpoint)
    with (out / "searches.csv").open(newline="") as stream:
        assert [line["rank"] for line in csv.DictReader(stream)] == ["2", "1", ""]
    assert "The search of Tuned" in (out / "report.html").read_text()
    assert "| **optim.lr=2e-2** |" in (out / "tables.md").read_text()


@pytest.mark.release
def test_the_winner_scores_as_a_run_that_was_trained_with_its_settings(finished, shared_run):
    alone = shared_run("knn=none", "decode.max_tokens=3", "optim.lr=2e-2")
    assert (
        read_json(finished[0] / "runs/Tuned/seed=0/metrics.json")["systems"]
        == read_json(alone.metrics)["systems"]
    )


def test_another_test_split_changes_nothing_in_a_search_and_no_loser_is_tested(finished, tmp_path):
    root = shutil.copytree(DEMO, tmp_path / "corpus")
    other_text = (root / "en_train_human.txt").read_text().splitlines()[50:]
    (root / "en_test_human.txt").write_text("\n".join(f"Zebra, {line}" for line in other_text))
    out = tmp_path / "out"
    file = changed_study(tmp_path, {"optim.lr": RATES[:2]})
    summary, _ = study_here(
        file, out, "data.reader=datamodules.corpora.xdailydialog.read", f"data.root={root}"
    )
    assert scores_of(summary) == scores_of(finished[1])[:2]
    assert summary["searches"][0]["winner"] == finished[1]["searches"][0]["winner"]
    cell = ("en-en", "all", "Tuned", "perplexity")
    assert results(out)[cell]["score"] != results(finished[0])[cell]["score"]

    # Only the stored corpus, and the winner's own run, hold anything of the test split.
    with_test_text = {path.parents[1] for path in out.rglob("*.jsonl") if "Zebra" in path.read_text()}
    assert with_test_text == {out / "runs/Tuned/seed=0"}
    of_candidates = [*out.glob("runs/*+search/*/scores/*.gz"), *out.glob("scores/*+search/*")]
    assert len(of_candidates) == 12 and {ScoreRecord.read(path).split for path in of_candidates} == {"valid"}
    assert {read_json(path)["split"] for path in out.glob("runs/*+search/*/metrics.json")} == {"valid"}


def test_kept_scores_alone_know_the_winner_and_leave_nothing_to_run(finished, tmp_path):
    out, file = tmp_path / "out", changed_study(tmp_path)
    shutil.copytree(finished[0] / "scores", out / "scores")
    plan, _ = study_here(file, out, "--plan")
    assert (plan["runs"], plan["fits"], plan["done"]) == (0, 0, 4)
    assert "Tuned: The search chose optim.lr=2e-2." in command_output(study, file, "--out", out, "--plan")
    assert study_here(file, out) == (finished[1], [])
    for name in ("results.csv", "searches.csv", "tables.md"):
        assert (out / name).read_bytes() == (finished[0] / name).read_bytes()


def test_a_renamed_row_keeps_its_search_and_a_winner_at_the_edge_gets_a_warning(copied, tmp_path):
    rows = {"Renamed": {"search": {"optim.lr": ["0.02", "1e-5"]}}}
    claims = {"better": "Renamed", "than": "copy", "in": "f1_gain"}
    summary, started = study_here(changed_study(tmp_path, rows=rows, claims=claims), copied)
    assert started == [] and (copied / "runs/Renamed+search/optim.lr=0.02-seed=0/metrics.json").is_file()
    assert "chose optim.lr=0.02, the highest value in its grid" in " ".join(summary["claims"][0]["warnings"])


def test_test_scores_are_withheld_while_a_wider_grid_is_unfinished(copied, tmp_path):
    file = changed_study(tmp_path, {"optim.lr": ["2e-2", "5e-2"]})
    runner = StudyRunner(str(file), {}, copied, None)
    assert [run.label for run in runner.remaining] == ["optim.lr=5e-2-seed=0", "seed=0"]
    assert runner.report() is None and (copied / "scores/Tuned/seed=0.json.gz").is_file()


def test_settings_that_need_no_training_share_a_model_and_the_search_seed_may_be_another(copied, tmp_path):
    settings = SETTINGS | {"optim.lr": "2e-2"}
    grid = {"decode.beams": [1, 2], "by": "f1_char"}
    file = changed_study(tmp_path, grid, settings=settings, seeds=[1], search={"seeds": [0]})
    plan, _ = study_here(file, copied, "--plan")
    assert (plan["runs"], plan["fits"]) == (2, 1)  # greedy decoding has been validated, and seed 0 trained
    summary, started = study_here(file, copied)
    assert started == ["Tuned decode.beams=2-seed=0", "Tuned seed=1"]
    greedy, beams = (candidate(copied, f"decode.beams={count}-seed=0") for count in (1, 2))
    assert "evaluates" in beams.read_record() and not beams.last_checkpoint.exists()
    assert beams.best_checkpoint.read_bytes() == greedy.best_checkpoint.read_bytes()
    scores = [
        read_json(run.metrics)["systems"]["model"]["en-en"]["novel"]["f1_char"] for run in (greedy, beams)
    ]
    assert scores[0] != scores[1] and summary["searches"][0]["trainings"] == 1
    tested = RunFolder(copied / "runs/Tuned/seed=1")
    assert read_config(tested.config)["decode"]["beams"] == 1 + (scores[1] > scores[0])
    assert tested.best_checkpoint.read_bytes() != greedy.best_checkpoint.read_bytes()


@pytest.mark.parametrize(("search_seeds", "runs", "fits"), [([0], 5, 4), ([7], 5, 5), ([0, 7], 7, 6)])
def test_a_plan_counts_the_candidates_and_the_winners_reused_model(
    tmp_path, monkeypatch, search_seeds, runs, fits
):
    monkeypatch.setenv("RETORT_CACHE", str(tmp_path))  # without its corpus, the plan times no steps
    content = {"settings": {"data": "dailydialog"}, "seeds": [0, 1, 2], "search": {"seeds": search_seeds}}
    plan, _ = study_here(
        changed_study(tmp_path, {"optim.lr": RATES[:2]}, **content), tmp_path / "out", "--plan"
    )
    assert (plan["runs"], plan["fits"]) == (runs, fits)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"search": {}}, r"search of the row A is an empty grid\. List the values to try, as in"),
        ({"search": None}, "search of the row A must be keys with values, not empty"),
        ({"search": {"optim.lr": []}}, r"optim\.lr of search of the row A must be a list of values to try"),
        (
            {"search": {"optim.lrr": [1, 2]}},
            r"row A: There is no setting optim\.lrr\. Did you mean optim\.lr",
        ),
        ({"search": {"optim.lr": [1, "fast"]}}, r"row A: optim\.lr has a bad value: .*fast"),
        ({"search": {"optim.lr": [1, -1]}}, r"row A: optim\.lr must be above 0"),
        ({"search": {"optim.schedule": ["linear", "cos"]}}, "one of linear, inverse_sqrt, constant, not cos"),
        (
            {"search": {"model": ["tiny", "hdlf"]}},
            "row A: model must be one of adalabel, .*Did you mean hdld",
        ),
        ({"search": {"lora": ["none", "default"]}}, "row A: LoRA adapts a pretrained model"),
        (
            {"search": {"optim.lr": ["1e-3", "0.001"]}},
            r"1e-3 and optim\.lr=0\.001 would give the same results",
        ),
        ({"search": {"optim.lr": [1, 2], "by": "length"}}, "`by` must be one of perplexity, .*, not length"),
        (
            {"search": {"decode.beams": [1, 2]}},
            r"decode\.beams changes only the replies, so perplexity cannot",
        ),
        ({"search": {"data.tasks": ["en-en", "de-de"]}}, "different corpora or tasks"),
        ({"search": {"data.turns": ["all", "hdld"]}}, "have different validation examples"),
        ({"search": {"data.evaluate_on": ["test", "valid"]}}, r"cannot search data\.evaluate_on"),
        ({"search": {"seed": [0, 1]}}, "row A cannot have seed"),
        ({"search": {"optim.lr": [1, 2]}, "optim.lr": 3}, r"both sets and searches optim\.lr"),
        ({"search": {"optim.lr": [1, 2]}, "replies": "a.txt"}, "cannot have a search"),
        (
            {"search": {"optim.lr": [1, 2]}, "data.leak_threshold": 0.001},
            "needs 10 novel validation examples",
        ),
        ({"data.evaluate_on": "valid"}, r"row A has data\.evaluate_on=valid, but B is scored on the test"),
    ],
)
def test_a_bad_search_is_refused_before_any_job_starts(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        study_here(study_file(tmp_path, settings=SETTINGS, rows={"A": row, "B": {}}), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_sample_with_too_few_novel_examples_is_refused_before_any_job_starts(tmp_path):
    settings = SETTINGS | {"data.limit": None, "data.test_examples": 10}
    with pytest.raises(UserError, match=r"or raise data\.test_examples"):
        study_here(changed_study(tmp_path, settings=settings), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_command_line_can_fix_a_searched_setting_but_its_seeds_leave_the_search_alone(tmp_path):
    file = str(changed_study(tmp_path, {"optim.lr": RATES, "model.layers": [1, 2]}, seeds=[3, 4]))
    narrowed = Study.read(file, {"optim.lr": "1", "seeds": "4"})
    assert (narrowed.rows[0].grid, narrowed.search_seeds) == ({"model.layers": ["1", "2"]}, [3])
    changed = Study.read(file, {"search.by": "bleu2", "search.seeds": "8,9"})
    assert (changed.rows[0].ranked_by, changed.search_seeds) == ("bleu2", [8, 9])


def test_candidates_skip_the_metrics_that_do_not_rank_them_and_still_share_the_winners_model(tmp_path):
    settings = {f"metrics.{name}._target_": "tests.retort.made_up_metrics.Grade" for name in ("a", "b")}
    file = changed_study(tmp_path, {"optim.lr": RATES[:2], "by": "b"}, settings=settings)
    first, _, tested = StudyRunner(str(file), {}, tmp_path, None).all_runs
    assert (list(first.values["metrics"]), list(tested.values["metrics"])) == (["b"], ["a", "b"])
    assert first.fit == tested.fit


def test_a_setting_may_depend_on_each_runs_seed(tmp_path):
    file = study_file(tmp_path, seeds=[5, 3, 4], rows={"A": {"decode.seed": "${seed}"}})
    runs = StudyRunner(str(file), {}, tmp_path, None).runs
    assert [(run.values["seed"], run.values["decode"]["seed"]) for run in runs] == [(5, 5), (3, 3), (4, 4)]


@pytest.mark.release
def test_perplexities_of_different_tokens_are_not_ranked_but_bits_per_byte_are(copied, tmp_path):
    settings = SETTINGS | {"optim.lr": "2e-2"}
    file = changed_study(tmp_path, {"model.vocabulary": [500, 300]}, settings=settings)
    with pytest.raises(AssertionError):  # the command exits with 1
        study_here(file, copied)
    (failure,) = StudyRunner(str(file), {}, copied, None).failures()
    assert "predict different tokens" in failure and "such as bits_per_byte" in failure
    (search,) = StudyRunner(str(file), {"search.by": "bits_per_byte"}, copied, None).searches
    assert search.ranking.winner and len(search.ranking.scores) == 2


def test_a_candidate_that_crashes_does_not_lose_and_is_run_again(copied, tmp_path):
    shutil.rmtree(candidate(copied, "optim.lr=1e-5-seed=0").path)
    (copied / "scores/Tuned+search/optim.lr=1e-5-seed=0.json.gz").unlink()
    file = changed_study(tmp_path)
    crash = patch("retort.pipeline.stages.training.Training.fit", side_effect=UserError("The disk is full."))
    with crash, pytest.raises(AssertionError):  # the command exits with 1
        study_here(file, copied)
    crashed, search = StudyRunner(str(file), {}, copied, None).failures()
    assert crashed.startswith("Tuned, optim.lr=1e-5-seed=0 did not finish.")
    assert search == "The search of Tuned has not finished 1 of its 3 candidates."
    assert study_here(file, copied)[1] == ["Tuned optim.lr=1e-5-seed=0"]


@pytest.mark.release
def test_each_task_and_seed_of_a_search_counts(tmp_path):
    each = {"data.tasks": ["de-de", ["en-en", "zh-en"]]}
    file = changed_study(tmp_path, {"optim.lr": RATES[:2]}, each=each, search={"seeds": [0, 1]})
    german, english = study_here(file, tmp_path / "out")[0]["searches"]
    for search, pattern, count in ((german, "*de-de*", 2), (english, "*zh-en*", 4)):
        files = (tmp_path / "out").glob(f"runs/Tuned+search/{pattern}2e-2*/metrics.json")
        tasks = [task for file in files for task in read_json(file)["systems"]["model"].values()]
        mean = sum(task["novel"]["perplexity"] for task in tasks) / count
        assert len(tasks) == count and search["candidates"][1]["score"] == pytest.approx(mean)


@pytest.mark.release
def test_a_search_that_is_killed_twice_gives_the_unbroken_tables(finished, tmp_path):
    file, out = changed_study(tmp_path), tmp_path / "out"
    for run in (candidate(out, "optim.lr=2e-2-seed=0"), RunFolder(out / "runs/Tuned/seed=0")):
        with Process("retort", "study", file, "--out", out, "--jobs", 1) as process:
            process.wait_until(run.best_checkpoint.exists)
    summary, started = study_here(file, out)
    assert started == ["Tuned seed=0"] and scores_of(summary) == scores_of(finished[1])
    assert results(out) == results(finished[0])


@pytest.mark.release
def test_slurm_runs_a_search_and_then_its_winner(finished, tmp_path):
    file, out = changed_study(tmp_path), tmp_path / "out"
    with slurm_cluster():
        ended = retort("study", file, "--out", out, "--slurm", "slurm.cpus_per_task=1")
    assert ended.returncode == 0 and (ended.stdout + ended.stderr).count("as SLURM job") == 4, ended
    assert results(out) == results(finished[0])


def test_the_manuals_search_gives_both_rows_the_same_budget(tmp_path):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/studies.md").read_text(), re.DOTALL)
    (tmp_path / "tuned.yaml").write_text(blocks[1])
    runner = StudyRunner(str(tmp_path / "tuned.yaml"), {}, tmp_path / "out", None)
    assert [len(search.candidates) for search in runner.searches] == [3, 3]
    assert len({run.fit for run in runner.remaining}) == 10 and len(runner.remaining) == 12
