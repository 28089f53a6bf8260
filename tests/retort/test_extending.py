"""The examples of docs/extending.md, as they are written there."""

import hashlib
import shutil
import sys

import pytest
import torch

from evaluation.predictions import read_predictions
from retort.config.composition import compose_config
from retort.config.targets import Target, read_corpus
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.run.results import Results
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.retort.fitted_runs import fit_here
from tests.retort.made_up_runs import compared
from tests.retort.real_runs import (
    LEARNS,
    RELEASED,
    contexts,
    curves,
    eval_here,
    manuals_ideas,
    replies,
    resume_here,
    train_here,
    weights,
)

pytestmark = pytest.mark.usefixtures("without_report")


@pytest.fixture
def ideas(request, tmp_path):
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.txt").write_text("\n".join(f"Hi {split}|{split} {n}" for n in range(9)))
    with manuals_ideas(tmp_path) as folder:
        if getattr(request, "param", None) == "released":
            shutil.copytree(RELEASED / "ideas", folder, dirs_exist_ok=True)
        yield folder


@pytest.mark.parametrize("ideas", ["current", "released"], indirect=True)
def test_the_method_trains_on_the_corpus(ideas, tmp_path):
    settings = ["model=calm", "model.strength=0.5", "data=piped", f"data.root={tmp_path}", "knn=none"]
    run = train_here(tmp_path / "run", *settings, config_dir=ideas)
    # The first states leave a fresh LayerNorm, so their mean square is 1.
    assert curves(run)[0]["train/calm"] == pytest.approx(0.5, rel=1e-2)
    references = [row.reference for row in read_predictions(run.predictions("model"))]
    assert references == [f"test {n}" for n in range(9)]
    source = hashlib.sha256((ideas / "calm.py").read_bytes()).hexdigest()
    fingerprint = Results(open_run(run.path)).records["model"].fingerprint
    assert fingerprint.method_settings()["calm.py.hash"] == source[:8]


def test_an_option_with_the_name_of_a_setting_is_refused(ideas):
    for path in (ideas / "calm.py", ideas / "model" / "calm.yaml"):
        path.write_text(path.read_text().replace("strength", "dropout"))
    with pytest.raises(UserError, match=r"model\.dropout .* CalmOptions"):
        Target.named_in(compose_config({"model": "calm"}, ideas), "model")


def test_a_reader_that_leaves_out_a_split_is_named(ideas, tmp_path):
    (ideas / "piped.py").write_text((ideas / "piped.py").read_text().replace('"valid", ', ""))
    with pytest.raises(UserError, match=r"piped\.read gave no valid split"):
        read_corpus(compose_config({"data": "piped", "data.root": str(tmp_path)}, ideas))


@pytest.mark.release
def test_the_latent_variable_changes_the_test_replies_and_those_of_the_reopened_run(ideas, tmp_path, caplog):
    assert len((ideas / "latent.py").read_text().splitlines()) < 80
    caplog.set_level("INFO")
    run = train_here(
        tmp_path / "run",
        "model=latent",
        "model.kl_weight=0.001",
        *LEARNS,
        "trainer.max_steps=150",
        config_dir=ideas,
    )
    assert f"{2 * 16 * 32 + 32:,} parameters are used only in training" in caplog.text  # the posterior's
    assert list(read_json(run.metrics)["systems"])[:2] == ["model", "knn"]

    def reopened(folder, *settings):
        return TrainedRun(folder.path, "knn=none", *settings, config_dir=ideas).reply(contexts(run))

    # Decoding is greedy, so only the latent variable can make the seed matter.
    assert reopened(run) == replies(run) != reopened(run, "decode.seed=1")

    stages = run.read_record()["stages"]
    assert resume_here(run).read_record()["stages"] == stages
    with (ideas / "latent.py").open("a") as source:
        source.write("# edited\n")
    edited = eval_here(run.path, tmp_path / "edited", config_dir=ideas)
    assert not (edited.datastore("en") / "keys.bin").samefile(run.datastore("en") / "keys.bin")

    muted = RunFolder(shutil.copytree(run.path, tmp_path / "muted"))
    checkpoint = torch.load(muted.best_checkpoint, weights_only=True)
    checkpoint["state_dict"]["backbone.to_memory.weight"].zero_()
    torch.save(checkpoint, muted.best_checkpoint)
    tested = eval_here(muted.path, tmp_path / "tested", "knn=none", "decode.seed=0", config_dir=ideas)
    assert replies(run) != replies(tested) == reopened(muted) == reopened(muted, "decode.seed=1")


def test_the_latent_variable_trains_and_its_run_reopens(ideas, tmp_path):
    run = train_here(tmp_path / "run", "model=latent", "knn=none", "data.limit=3", config_dir=ideas)
    assert curves(run)[0]["train/kl"] > 0
    assert TrainedRun(run.path, config_dir=ideas).reply(contexts(run)) == replies(run)


def test_the_reranker_adds_systems_that_choose_among_the_best_beams(ideas, tmp_path, learned_run):
    run = learned_run
    reranked = eval_here(run.path, tmp_path / "reranked", "rerank=fresh", config_dir=ideas)
    assert {"model", "knn", "model+fresh", "knn+fresh"} < set(read_json(reranked.metrics)["systems"])
    assert replies(reranked) == replies(run) != replies(reranked, "model+fresh")
    beams = TrainedRun(run.path, "knn=none").candidates(contexts(run), 4)
    assert replies(reranked, "model+fresh") == [
        max(
            (own.text for own in found), key=lambda text: len(set(text.split()) - set(" ".join(past).split()))
        )
        for past, found in zip(contexts(run), beams, strict=True)
    ]
    assert TrainedRun(reranked.path, config_dir=ideas).reply(contexts(run)) == replies(reranked, "knn+fresh")
    assert ("en-en", "all", "tiny + knn + fresh", "bleu1") in compared(reranked.path)


def test_the_metric_is_monitored_scored_and_compared_without_its_code(ideas, tmp_path):
    settings = ["metrics=questions", "trainer.monitor=questions", "trainer.val_replies=9", "knn=none"]
    run = train_here(tmp_path / "run", *settings, config_dir=ideas)
    assert "valid/questions" in curves(run)[-1]
    asking = [100 * ("?" in reply) for reply in replies(run, "parrot")]
    score = read_json(run.metrics)["systems"]["parrot"]["en-en"]["all"]["questions"]
    assert 0 < score == pytest.approx(sum(asking) / len(asking))
    del sys.modules["questions"]
    row = compared(run.path)["en-en", "all", "parrot", "questions"]
    assert float(row["low"]) < score < float(row["high"]) and 0 < float(row["p"]) <= 1
    assert "questions" not in sys.modules


def test_the_callback_logs_into_the_runs_curves(ideas, tmp_path):
    settings = ["callbacks=weight_norm,early_stopping", "callbacks.weight_norm.order=inf", "knn=none"]
    run = fit_here(tmp_path / "run", *settings, config_dir=ideas)
    largest = max(weight.abs().max() for weight in weights(run.last_checkpoint).values())
    assert curves(run)[-2]["train/weight_norm"] == pytest.approx(float(largest))
