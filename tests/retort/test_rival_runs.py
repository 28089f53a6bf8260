"""The other systems of HDLD's Table 2, as whole runs."""

import pytest
import torch

from lightning_modules.seq2seq import Seq2Seq
from retort.commands.compare import compare
from retort.commands.exporting import export_run
from retort.config.composition import compose_config
from retort.run.folder import RunFolder
from retort.trained import TrainedRun
from retort_core.errors import UserError
from tests.marks import for_release
from tests.retort.made_up_runs import command_output, compared, made_up_run
from tests.retort.real_runs import contexts, replies, resume_here, train_here, weights

pytestmark = pytest.mark.usefixtures("without_report")

SETTINGS = ["data.limit=3", "data.labels=false", "trainer.max_steps=3", "trainer.checkpoint_minutes=0"]
RIVALS = {
    **{name: [f"model={name}", "knn.weight=0.5"] for name in ("hred", "nexus", "regdg", "d2gpo")},
    "prophetchat": ["model=prophetchat", "model.gate_steps=3", "model.imagined_tokens=4"],
}


@pytest.mark.parametrize("name", ["regdg", *for_release("nexus", "hred", "d2gpo", "prophetchat")])
def test_a_rival_resumes_in_every_phase_chats_and_exports_or_says_why_not(tmp_path, monkeypatch, name):
    unbroken = train_here(tmp_path / "unbroken", *SETTINGS, *RIVALS[name])
    system, crashed = "model" if name == "prophetchat" else "knn", []

    def crash_once_in_each_phase(self, *_):
        if self.global_step == 2 and self.training_phase not in crashed:
            crashed.append(self.training_phase)
            raise ConnectionError

    monkeypatch.setattr(Seq2Seq, "on_train_batch_start", crash_once_in_each_phase)
    for _ in unbroken.all_curves:
        with pytest.raises(ConnectionError):
            train_here(tmp_path / "broken", *SETTINGS, *RIVALS[name], "resume=true")
    run = resume_here(RunFolder(tmp_path / "broken"))
    assert len(crashed) == (2 if name in ("regdg", "prophetchat") else 1)
    torch.testing.assert_close(
        weights(run.last_checkpoint), weights(unbroken.last_checkpoint), rtol=0, atol=0
    )
    assert TrainedRun(run.path).reply(contexts(run)) == replies(run, system) == replies(unbroken, system)
    if name in ("regdg", "d2gpo"):
        export_run(run.path, tmp_path / "model")
        assert (tmp_path / "model" / "model.safetensors").exists()
    else:
        with pytest.raises(UserError, match="plain transformers cannot load"):
            export_run(run.path, tmp_path / "model")


def test_prophetchat_refuses_knn_before_it_trains(tmp_path):
    with pytest.raises(UserError, match="knn=none"):
        train_here(tmp_path, *SETTINGS, *RIVALS["prophetchat"], "knn=tuned")
    assert not RunFolder(tmp_path).all_curves


def test_whole_words_and_post_norm_train_and_reopen(tmp_path):
    run = train_here(tmp_path, *SETTINGS, "model.scratch_tokens=words", "model.scratch_shape=fairseq")
    assert TrainedRun(tmp_path).reply(contexts(run)) == replies(run, "knn")


def test_the_ablations_are_named_as_in_the_paper():
    models = [compose_config({"model": f"hdld_{own}"})["model"] for own in ("inter", "intra", "inter_intra")]
    assert [(own["name"], own["inter"], own["intra"], own["cross"]) for own in models] == [
        ("+Inter", True, False, False),
        ("+Intra", False, True, False),
        ("+Inter +Intra", True, True, False),
    ]


def test_a_baseline_is_named_by_its_model(tmp_path):
    runs = [
        made_up_run(tmp_path / f"{name}{seed}", {"model.name": name, "seed": seed, "knn.name": "none"}).path
        for name in ("hdld", "hred")
        for seed in (1, 2)
    ]
    table = compared(*runs, "--baseline", "HRED")
    assert table == compared(*runs, "--baseline", runs[2]) != compared(*runs)
    with pytest.raises(UserError, match="systems are: hdld, hred"):
        command_output(compare, *runs, "--baseline", "nexus")


def test_any_trained_system_can_be_the_baseline(tmp_path):
    run = made_up_run(tmp_path / "run").path
    usual, turned = compared(run), compared(run, "--baseline", "Tiny+knn")
    model, knn, copy = (("en-en", "all", system, "bleu2") for system in ("tiny", "tiny + knn", "copy"))
    assert turned[model]["p"] == usual[knn]["p"] != ""
    assert turned[knn]["p"] == "" and turned[copy]["p"] != ""
    assert turned == compared(run, "--baseline", "tiny + knn")
    assert "tiny + knn" in command_output(compare, run, "--baseline", "tiny+knn").split("baselines")[0]
