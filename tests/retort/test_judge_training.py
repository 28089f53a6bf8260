"""Training a judge as a stage: what a resume may change, release 0.4.0's unfinished judges, and revisions."""

import shutil
import signal
from pathlib import Path

import pytest

from evaluation.judge.judge import Judge
from lightning_modules.methods.judge import JudgeTraining
from retort.commands.judge import judge
from retort_core.errors import INTERRUPTED, UserError
from retort_core.files import read_json
from tests.retort.made_up_runs import command_output
from tests.retort.real_runs import ROOT
from tests.retort.test_hub_models import FIRST, NAME, hub  # noqa: F401 (a fixture)

STORED = ROOT / "tests" / "retort" / "format_4"
# The command that began the stored judge.
WORDS = [
    *("data=custom", "data.root=small_chats", "model.pretrained=judge/encoder", "data.batch_size=4"),
    *("trainer.max_steps=6", "optim.lr=0.01", "optim.warmup_steps=1", "trainer.accelerator=cpu"),
    *("--language-model", "judge/language_model", "run_dir=unfinished_judge"),
]
RESUME = ["resume=true", "run_dir=unfinished_judge"]


@pytest.fixture(autouse=True)
def _among_the_stored_files(tmp_path, monkeypatch):
    for name in ("judge", "small_chats"):
        shutil.copytree(STORED / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)


def stop_a_new_judge(monkeypatch):
    step = JudgeTraining.training_step

    def interrupted(module, *arguments):
        if module.global_step == 2:
            signal.raise_signal(signal.SIGTERM)
        return step(module, *arguments)

    monkeypatch.setattr(JudgeTraining, "training_step", interrupted)
    command_output(judge, *WORDS, exit_code=INTERRUPTED)


def copy_the_stored_judge(_):
    shutil.copytree(STORED / "unfinished_judge", "unfinished_judge")


@pytest.mark.parametrize("begin", [stop_a_new_judge, copy_the_stored_judge])
def test_a_resume_refuses_changes_and_then_gives_the_unbroken_judge_of_release_4(monkeypatch, begin):
    begin(monkeypatch)
    with pytest.raises(UserError, match=r"optim\.lr was 0\.01"):
        command_output(judge, *RESUME, "optim.lr=1")
    train = Path(shutil.copytree("small_chats", "edited"), "train.jsonl")
    train.write_text(train.read_text().replace('"content": "', '"content": "Well, ', 1))
    with pytest.raises(UserError, match=r"content of data\.root=.*edited has changed"):
        command_output(judge, *RESUME, "data.root=edited")

    Path("unfinished_judge/encoder").mkdir()  # as a kill while saving leaves them
    Path("unfinished_judge/encoder/config.json").touch()
    Path("unfinished_judge/.1.partial").mkdir()
    command_output(judge, *RESUME, "trainer.checkpoint_minutes=9")
    (resumed, record), expected = (
        Judge.open(Path("unfinished_judge")),
        read_json(STORED / "unfinished_judge_scores.json"),
    )
    assert resumed.scores(expected["contexts"], expected["replies"]) == pytest.approx(
        expected["scores"], abs=0.01
    )
    assert record["steps"] == 6 and not [*Path().glob("*/unfinished"), *Path().glob("*/.*.partial")]


def test_a_judge_starts_from_the_revision_that_is_named(hub, tmp_path):  # noqa: F811
    hub.commits[FIRST] = tmp_path / "judge/encoder"  # while the main branch has a GPT-2
    words = [*WORDS, f"model.pretrained={NAME}", "trainer.max_steps=1", "--language-model", "none"]
    command_output(judge, *words, "model.revision=1.0")
    trained, record = Judge.open(Path("unfinished_judge"))
    assert (record["encoder_commit"], trained.network.encoder.config.model_type) == (FIRST, "bert")
