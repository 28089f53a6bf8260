"""A judge's training text counts as seen for its own metric, and for no other."""

import json
import shutil
from statistics import fmean

import pytest

from evaluation.judge.judge import Judge
from evaluation.learned.coherence import Coherence, CoherenceOptions
from evaluation.metric import Replies
from evaluation.predictions import read_predictions
from retort.commands.judge import judge
from retort.config.overrides import parse_overrides
from retort.launch.importing import import_replies
from retort.run.opening import open_run
from retort.run.results import Results
from retort_core.files import read_json
from tests.retort.made_up_runs import command_output, compared
from tests.retort.real_runs import ROOT, curves, train_here
from tests.retort.small_studies import results, study_file, study_here
from tests.retort.test_leaks import chats, own_corpus, reworded

pytestmark = pytest.mark.usefixtures("without_report")

STORED = ROOT / "tests" / "retort" / "format_5"
OLD_JUDGE = ROOT / "tests" / "retort" / "format_4" / "judge"
SEEN = chats("seen")
# The judge has read the first three, and the source of the fourth.
HELD_OUT = [*SEEN[:3], reworded(SEEN[3]), *chats("fresh", 10)]


def coherence(folder):
    return ["metrics=coherence", f"metrics.coherence.judge={folder}"]


def imported(folder, *settings, examples=28):
    (folder / "replies.txt").write_text("".join(f"is it {'no ' * n}?\n" for n in range(examples)))
    overrides = parse_overrides([*settings, f"run_dir={folder / 'run'}"])
    return import_replies(folder / "replies.txt", overrides, None, False)


def scores(run):
    return read_json(run.metrics)["systems"]["model"]["en-en"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {
        "judge": own_corpus(folder / "judge", train=SEEN, valid=chats("b", 2), test=HELD_OUT),
        "run": own_corpus(folder / "run", train=chats("other"), valid=HELD_OUT[:4], test=HELD_OUT),
    }


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    settings = [f"model.pretrained={OLD_JUDGE / 'encoder'}", "trainer.max_steps=1", "trainer.accelerator=cpu"]
    command_output(judge, *data["judge"], *settings, f"run_dir={folder}")
    return folder


def test_coherence_has_subsets_of_its_own_in_scores_and_comparisons(data, trained, tmp_path):
    run = imported(tmp_path, *data["run"], *coherence(trained))
    values = Coherence(CoherenceOptions(str(trained))).values(
        Replies(read_predictions(run.predictions("model")))
    )
    stored, table = scores(run), compared(run.path)
    assert stored["novel"]["n"] == 28 and stored["novel"]["length"] == stored["all"]["length"]
    for subset, first in {"all": 0, "clean": 6, "novel": 8}.items():
        assert stored[subset]["coherence"] == pytest.approx(fmean(values[first:]), abs=1e-5)
        line = table["en-en", subset, "replies", "coherence"]
        assert float(line["score"]) == pytest.approx(fmean(values[first:]), abs=1e-3)
    assert len({round(stored[subset]["coherence"], 3) for subset in stored}) == 3
    assert any("4 of the test dialogues" in note for note in Results(open_run(run.path)).notes)


@pytest.mark.release
def test_a_study_gives_coherence_the_same_subsets(data, trained, tmp_path):
    expected = scores(imported(tmp_path, *data["run"], *coherence(trained)))["novel"]["coherence"]
    settings = dict(word.split("=") for word in [*data["run"], *coherence(trained)])
    rows = {"Mine": {"replies": [str(tmp_path / "replies.txt")]}}
    study_here(study_file(tmp_path, settings=settings, rows=rows), tmp_path / "out")
    line = results(tmp_path / "out")["en-en", "novel", "Mine", "coherence"]
    assert float(line["score"]) == pytest.approx(expected, abs=1e-3)


def test_a_judge_without_its_text_finds_nothing_novel_unless_it_has_the_runs_data(data, trained, tmp_path):
    old = shutil.copytree(trained, tmp_path / "judge", ignore=shutil.ignore_patterns("*.gz"))
    (old / "judge.json").write_text(json.dumps(read_json(old / "judge.json") | {"format": 2}))
    for name, is_novel in {"run": False, "judge": True}.items():
        (tmp_path / name / "out").mkdir(parents=True)
        stored = scores(imported(tmp_path / name / "out", *data[name], *coherence(old)))
        assert ("coherence" in stored["novel"]) == is_novel and "coherence" in stored["clean"]


def test_validation_logs_no_novel_coherence_on_dialogues_that_the_judge_has_seen(data, trained, tmp_path):
    settings = ["knn=none", "trainer.max_steps=1", "trainer.val_replies=8", "data.test_examples=2"]
    logged = curves(train_here(tmp_path / "run", *data["run"], *coherence(trained), *settings))[-1]
    assert {"valid/coherence", "valid/novel_bleu2"} <= logged.keys()
    assert "valid/novel_coherence" not in logged


def test_the_stored_judge_of_format_3_gives_its_scores_and_its_leaks_again(tmp_path):
    (stored, record), expected = Judge.open(STORED / "judge"), read_json(STORED / "judge_scores.json")
    assert record["format"] == 3
    assert stored.scores(expected["contexts"], expected["replies"]) == pytest.approx(
        expected["scores"], abs=1e-3
    )

    read = "Can you lend me a ladder? __eou__ Only if you bring it back tonight. __eou__ You have my word."
    settings = own_corpus(tmp_path / "data", train=SEEN, valid=chats("b", 2), test=[*chats("c", 1), read])
    run = imported(tmp_path, *settings, *coherence(STORED / "judge"), examples=4)
    assert read_json(run.metrics)["metrics"]["coherence"]["seen"] == {"1": "leaked"}
