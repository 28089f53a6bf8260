"""A run with model=dpo: its stages, its scores, resuming, several processes, and what follows it."""

import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from lightning.pytorch import Callback

from lightning_modules.preference import PreferenceMethod
from retort.commands.exporting import export_run
from retort.experiment import build
from retort.reports.ranking import Ranking
from retort.reports.runs import open_results
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.trained import TrainedRun
from retort_core.errors import UserError
from tests.lightning_modules.preference_setups import dpo_settings, plain_dpo, plain_margins, save_pairs
from tests.retort.fitted_runs import fit_here
from tests.retort.on_ranks import COMPARABLE
from tests.retort.real_runs import (
    ROOT,
    SMALL,
    assert_same_results,
    copy_of,
    curves,
    eval_here,
    manuals_ideas,
    resume_here,
    retort,
    run_here,
    train_here,
    weights,
)
from tests.retort.test_distributed import assert_same_training
from tests.retort.test_manual import commands, exit_code

pytestmark = pytest.mark.usefixtures("without_report")

TRAINING = [
    *COMPARABLE,
    "optim.lr=0.05",
    "data.batch_size=5",
    "trainer.val_check_interval=2",
    "knn.weight=0.5",
]


@pytest.fixture(scope="module")
def pairs(shared_folder):
    return shared_folder("pairs", save_pairs)


@pytest.fixture(scope="module")
def settings(causal_folders, pairs):
    return [*dpo_settings(causal_folders["gpt2"], pairs), *TRAINING, "trainer.log_every_n_steps=1"]


@pytest.fixture(scope="module")
def dpo_run(shared_run, settings):
    return shared_run(*settings)


def scores(folder):
    return folder.read_scores()["systems"]["model"]["en-en"]["all"]


def logged(folder, key):
    return [point[key] for point in curves(folder) if key in point]


def test_training_starts_at_ln_2_and_keeps_the_best_checkpoint_on_novel_pairs(dpo_run):
    record = dpo_run.read_record()
    assert list(record["stages"])[:4] == ["prepare", "reference model", "fit", "preference accuracy"]
    assert logged(dpo_run, "train/dpo")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert logged(dpo_run, "train/reward_margin")[-1] > 0 and len(logged(dpo_run, "train/chosen_nll")) == 4
    losses = logged(dpo_run, "valid/novel_preference_loss")
    assert len(losses) == 2 and record["validation"]["step"] == 2 + 2 * np.argmin(losses)
    assert list(Ranking({"one": [dpo_run.path]}).metrics) == ["preference_accuracy"]


def test_the_cost_of_training_includes_the_reference_pass(dpo_run, tmp_path):
    record = dpo_run.read_record()
    parts = {name: part["seconds"] for name, part in record["training"].items()}
    assert parts["reference model"] == record["stages"]["reference model"]["seconds"]
    for folder in (dpo_run, eval_here(dpo_run.path, tmp_path, "knn=none")):
        (results,) = open_results([folder.path], None)
        cost = results.records["model"].cost
        assert cost["training"] == pytest.approx(parts["reference model"] + parts["main"])


def test_the_test_accuracy_and_the_validation_loss_follow_the_equations(dpo_run, settings):
    (start, data), (trained, _) = build(*SMALL, *settings), build(*SMALL, *settings)
    trained.backbone.model.load_state_dict(weights(dpo_run.best_checkpoint))
    (batch,) = data.pairs("test")
    margins = plain_margins(trained.backbone.model, start.backbone.model, batch).detach().numpy()
    stored = open_run(dpo_run.path).result("preference accuracy")["margins"]
    np.testing.assert_allclose(stored, margins[np.argsort(batch.rows)], atol=1e-3)
    assert scores(dpo_run)["preference_accuracy"] == pytest.approx(100 * np.mean(margins > 0), abs=0.01)

    (novel,) = data.pairs("valid", data.pair_rows("valid", "novel"))
    loss = plain_dpo(trained.backbone.model, start.backbone.model, novel, 0.1, trained.options.nll_weight)
    assert len(novel.rows) < len(data.pair_rows("valid"))
    assert dpo_run.read_record()["validation"]["novel_preference_loss"] == pytest.approx(
        loss.item(), abs=1e-3
    )


class FailsOnce(Callback):
    has_failed = False

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3 and not FailsOnce.has_failed:
            FailsOnce.has_failed = True
            raise InterruptedError


@pytest.mark.parametrize("loses_stage", [False, pytest.param(True, marks=pytest.mark.release)])
def test_a_resumed_run_keeps_its_reference(dpo_run, settings, tmp_path, monkeypatch, loses_stage):
    broken = RunFolder(tmp_path)
    monkeypatch.setattr(FailsOnce, "has_failed", False)
    with pytest.raises(InterruptedError):
        train_here(broken.path, *settings, f"callbacks.fail._target_={__name__}.FailsOnce")
    assert torch.load(broken.last_checkpoint)["global_step"] == 2
    if loses_stage:
        shutil.rmtree(broken.output("reference model"))
    else:
        monkeypatch.setattr(PreferenceMethod, "measure_reference", lambda *_: pytest.fail("measured again"))
    train_here(broken.path, *settings, "resume=true")
    torch.testing.assert_close(
        weights(broken.last_checkpoint), weights(dpo_run.last_checkpoint), rtol=0, atol=0
    )
    assert curves(broken) == curves(dpo_run)
    assert_same_results(broken, dpo_run)


def test_two_processes_give_the_results_of_one(dpo_run, settings, tmp_path):
    devices = ["trainer=ddp_cpu", "data.device_tokens=120", "knn=none"]
    alone = [word for word in settings if not word.startswith("knn")]
    done = retort("train", *SMALL, *alone, *devices, f"run_dir={tmp_path / 'two'}")
    assert done.returncode == 0, done.stderr
    two = RunFolder(tmp_path / "two")
    assert_same_training(dpo_run, two)
    one, other = (open_run(run.path).result("preference accuracy") for run in (dpo_run, two))
    assert one["rows"] == other["rows"] and one["margins"] == pytest.approx(other["margins"], abs=1e-3)


def test_a_finished_run_is_exported_trained_further_and_not_redone(dpo_run, pairs, tmp_path):
    export_run(dpo_run.path, tmp_path / "export")
    card = ModelCard.load(tmp_path / "export" / "README.md")
    assert "dpo" in card.data.tags and "as the reference model" in card.text and "beta 0.1" in card.text
    assert len(TrainedRun(dpo_run.path).reply([["Hello!"]])) == 1

    method, data = build(*dpo_settings(tmp_path / "export", pairs), "lora=default")
    method.measure_reference(data)
    (batch,) = data.pairs("train")
    assert method.optim.lr == 1e-4
    assert method.loss_terms(batch)["dpo"].item() == pytest.approx(math.log(2), abs=1e-5)

    copy = copy_of(dpo_run, tmp_path / "copy")
    stages = copy.read_record()["stages"]
    shutil.rmtree(copy.output("reference model"))
    assert resume_here(copy).read_record()["stages"]["fit"] == stages["fit"]
    assert not copy.output("reference model").exists()


@pytest.mark.release
def test_eval_scores_other_pairs_and_never_uses_a_changed_reference(small_run, learned_run, pairs, tmp_path):
    start = copy_of(small_run, tmp_path / "start")
    run = train_here(tmp_path / "run", *dpo_settings(start.path, pairs), "lora=default", "knn=none")
    assert logged(run, "train/dpo")[0] == pytest.approx(math.log(2), abs=1e-5)
    swapped = tmp_path / "swapped.jsonl"
    records = map(json.loads, (pairs / "test.jsonl").read_text().splitlines())
    swapped.write_text(
        "\n".join(json.dumps(old | {"chosen": old["rejected"], "rejected": old["chosen"]}) for old in records)
    )
    opposite = eval_here(run.path, tmp_path / "opposite", f"data.root={swapped}")
    assert scores(opposite)["preference_accuracy"] == pytest.approx(100 - scores(run)["preference_accuracy"])

    shutil.copy(learned_run.best_checkpoint, start.best_checkpoint)
    changed = eval_here(run.path, tmp_path / "changed", "data.test_examples=5")
    shutil.rmtree(start.path)
    for lacking in (changed, eval_here(run.path, tmp_path / "gone", "data.test_examples=5")):
        assert "preference_accuracy" not in scores(lacking)
        (results,) = open_results([lacking.path])
        assert any("There is no preference_accuracy" in note for note in results.records["model"].notes)
    assert "preference_accuracy" in scores(eval_here(run.path, tmp_path / "beam", "decode=beam"))


def test_the_manuals_loss_trains_and_its_run_is_tested_again_without_its_code(small_run, pairs, tmp_path):
    with manuals_ideas(tmp_path, "preferences.md") as ideas:
        words = [*dpo_settings(small_run.path, pairs), "model=ipo", "knn=none", "optim.lr=0.01"]
        run = train_here(tmp_path / "run", *words, config_dir=ideas)
    assert logged(run, "train/ipo")[0] == pytest.approx((1 / (2 * 0.1)) ** 2, rel=1e-4)
    assert logged(run, "train/ipo")[-1] < 25 and scores(run)["preference_accuracy"] > 50
    again = eval_here(run.path, tmp_path / "again", "data.test_examples=5")
    assert "preference_accuracy" in scores(again) and "ipo" not in sys.modules


@pytest.mark.release
def test_the_manuals_first_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("retort.launch.queue.run_jobs", lambda jobs, _=1: run_here(*jobs) and 0)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    (tmp_path / "datamodules").symlink_to(ROOT / "datamodules")
    page = ROOT / "docs" / "preferences.md"
    subprocess.run(
        ["bash", "-e", "-c", re.findall(r"```bash\n(.*?)```", page.read_text(), re.S)[0]], check=True
    )
    for _, *words in commands(page)[:2]:
        assert exit_code(words) == 0
    run = RunFolder(tmp_path / "runs" / "dpo")
    assert (
        scores(run)["preference_accuracy"] > 70 and "novel_preference_loss" in run.read_record()["validation"]
    )


def test_without_validation_pairs_the_last_checkpoint_is_kept(settings, pairs, tmp_path):
    shutil.copytree(pairs, tmp_path / "pairs")
    records = map(json.loads, (pairs / "valid.jsonl").read_text().splitlines())
    equal = (json.dumps(record | {"rejected": record["chosen"]}) for record in records)
    (tmp_path / "pairs" / "valid.jsonl").write_text("\n".join(equal))
    run = fit_here(tmp_path / "run", *settings, f"data.root={tmp_path / 'pairs'}", "optim.lr=5")
    record, perplexities = run.read_record(), logged(run, "valid/perplexity")
    assert record["validation"]["step"] == 4 and perplexities[1] > perplexities[0]
    assert any(note.startswith("Too few validation pairs") for note in record["data"]["notes"])


def test_data_without_pairs_and_a_monitor_without_pairs_are_refused(small_run, tmp_path):
    with pytest.raises(UserError, match="no usable pair"):
        fit_here(tmp_path / "plain", "model=dpo", f"model.pretrained={small_run.path}")
    with pytest.raises(UserError, match="needs a preference method"):
        train_here(tmp_path / "monitor", "trainer.monitor=preference_loss")


@pytest.mark.release
def test_a_dev_run_needs_no_reference_pass(settings, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(PreferenceMethod, "measure_reference", lambda *_: pytest.fail("measured"))
    with caplog.at_level("INFO"):
        train_here(tmp_path / "run", *settings, "trainer.fast_dev_run=2")
    assert "train/loss" in caplog.text
