"""A notice appears once per command, while progress appears for each job and log files stay complete."""

import logging

import pytest

from retort.launch.planning import training_job
from retort.messages import as_notice, relay, show_messages
from tests.retort.real_runs import SMALL, copy_of, retort
from tests.retort.small_studies import study_file

NOTICES = ("This run used the demo corpus", "nearly copy training data (leaked)")


def assert_notices_are_shown_once(done, home):
    assert done.returncode == 0, done
    logs = [path.read_text() for path in home.rglob("run.log")]
    assert len(logs) == done.stderr.count("Examples: ") == 2
    for notice in NOTICES:
        assert done.stderr.count(notice) == 1
        assert all(notice in log for log in logs)


def test_a_sweep_shows_each_notice_once(tmp_path):
    done = retort("train", "-m", *SMALL, "knn=none", "data.limit=4", "seed=0,1", f"run_dir={tmp_path}")
    assert_notices_are_shown_once(done, tmp_path)
    assert done.stdout.count("Note: The demo corpus") == 1


@pytest.mark.release
def test_a_study_shows_each_notice_once(tmp_path):
    file = study_file(tmp_path, settings={"data.limit": 4}, rows={"Plain": {"knn": "none"}}, seeds=[0, 1])
    assert_notices_are_shown_once(retort("study", file, "--out", tmp_path / "out"), tmp_path)


def test_relayed_logs_repeat_only_progress_and_errors(tmp_path, capsys):
    stage, reader = logging.getLogger("retort.pipeline"), logging.getLogger("datamodules.corpora")
    show_messages(file=tmp_path / "run.log")
    reader.info("Reply trees: 3.")
    stage.warning("A line is damaged.")
    stage.info("A demo.\nA second line.", extra=as_notice())
    stage.info("Step 1.")
    stage.error("It failed.")
    capsys.readouterr()

    show_messages()
    reader.info("Reply trees: 3.")  # as when a study reads the corpus to plan its runs
    for title in ("A", "B"):
        for line in (tmp_path / "run.log").read_text().splitlines():
            relay(title, line)
    assert capsys.readouterr().err.splitlines() == [
        *("Reply trees: 3.", "Warning: A: A line is damaged.", "A: A demo."),
        *("A: Step 1.", "A: It failed.", "B: Step 1.", "B: It failed."),
    ]


def test_outside_code_is_announced_once_for_several_runs(small_run, tmp_path, capsys):
    show_messages()
    for name in ("a", "b"):
        config = copy_of(small_run, tmp_path / name).config
        config.write_text(
            config.read_text().replace("lightning_modules.seq2seq.Seq2Seq", "tests.retort.ideas.Gru")
        )
        training_job({}, "", None, config)
    assert capsys.readouterr().err.count("names code from outside Retort") == 1
