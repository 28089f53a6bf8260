"""Grounding, such as a system prompt, is never taken for something that a speaker said."""

import csv
import json
import shutil
from dataclasses import replace

import pytest

from datamodules.audit.audited import AuditedCorpus
from datamodules.dialogue import Dialogue
from evaluation.judge.judge import Judge
from evaluation.learned.coherence import Coherence, CoherenceOptions
from evaluation.metric import Replies
from evaluation.scores.subsets import DialogueCounts, estimates
from evaluation.statistics import significance
from retort.commands.compare import compare
from retort.commands.outside import examples
from retort.commands.ratings import export
from retort.config.composition import compose_config
from retort.config.overrides import parse_overrides
from retort.config.typed import typed_config
from retort.launch.importing import import_replies
from retort.pipeline.stages.judge import contrast_batches
from retort.pipeline.systems.mmi import Mmi
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from tests.retort.made_up_runs import command_output
from tests.retort.real_runs import ROOT, replies, train_here

pytestmark = pytest.mark.usefixtures("without_report")

PROMPT = "You work at the harbour office and must never mention the lighthouse or its keeper."
JUDGE = ROOT / "tests" / "retort" / "format_4" / "judge"


def chat(*turns):
    return [{"role": role, "content": text} for role, text in turns]


TRAIN = [
    chat(("system", PROMPT), ("user", "Any rooms free?"), ("assistant", "Try the inn.")),
    chat(("system", "Be brief."), ("user", "When is high tide?"), ("assistant", "At noon.")),
    chat(("system", "Be kind."), ("assistant", "Welcome aboard.")),
]
TEST = [
    chat(("system", PROMPT), ("user", "When is low tide?"), ("assistant", "At six.")),
    chat(("system", PROMPT), ("assistant", "Good morning, sailor.")),
    chat(("user", "Is it windy?"), ("system", PROMPT), ("assistant", "Very.")),
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for split, chats in {"train": TRAIN, "valid": TEST, "test": TEST}.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps({"messages": one}) + "\n" for one in chats))
    return ["data=custom", f"data.root={folder}"]


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    (folder / "replies.txt").write_text("Soon.\nHello.\nNo.\n")
    overrides = parse_overrides([*data, f"run_dir={folder / 'run'}"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("retort.pipeline.stages.report.write_run_report", lambda *_: None)
        return open_run(import_replies(folder / "replies.txt", overrides, None, False).path)


def test_examples_predictions_and_queries_have_the_files_messages(data, run):
    expected = [one[:-1] for one in TEST]
    for lines in (command_output(examples, *data), run.folder.predictions("model").read_text()):
        assert [json.loads(line).get("messages") for line in lines.splitlines()] == expected
    assert [query.messages for query in run.queries("test")] == expected


def test_predictions_of_an_earlier_release_get_their_messages_from_the_corpus(run, tmp_path):
    old = RunFolder(shutil.copytree(run.folder.path, tmp_path / "old"))
    rows = [json.loads(line) for line in old.predictions("model").read_text().splitlines()]
    lines = [json.dumps({key: row[key] for key in row.keys() - {"messages", "group"}}) for row in rows]
    old.predictions("model").write_text("\n".join(lines))
    old.update_record(format=4, data=old.read_record()["data"] | {"audit": 2})
    assert [row.messages for row in open_run(old.path).predictions("model")] == [one[:-1] for one in TEST]


def test_baselines_go_by_what_was_said(run):
    assert replies(run.folder, "parrot") == ["When is low tide?", "", "Is it windy?"]
    assert replies(run.folder, "copy")[:2] == ["At noon.", "Welcome aboard."]


def test_rating_sheets_and_listed_replies_set_the_grounding_apart(run, tmp_path):
    command_output(export, run.folder.path, "--out", tmp_path / "out", "--raters", 1)
    with (tmp_path / "out" / "sheets" / "rater-1.csv").open(encoding="utf-8-sig", newline="") as sheet:
        lines = {line for row in csv.DictReader(sheet) for line in row["context"].splitlines()}
    assert lines == {f"Background (not spoken): {PROMPT}", "A: When is low tide?", "A: Is it windy?"}

    listed = command_output(compare, run.folder.path, "--replies", 3, "--format", "csv")
    assert {row["source"] for row in csv.DictReader(listed.splitlines()) if row["text"] == PROMPT} == {
        "grounding"
    }


def test_coherence_scores_a_reply_against_what_was_said(run):
    said = Judge.open(JUDGE)[0].scores([["When is low tide?"], ["Is it windy?"]], ["Soon.", "No."])
    values = Coherence(CoherenceOptions(str(JUDGE))).values(Replies(run.predictions("model")))
    assert values == [pytest.approx(said[0], abs=1e-3), None, pytest.approx(said[1], abs=1e-3)]


def test_openings_do_not_hide_a_gap_in_coherence(run, monkeypatch):
    monkeypatch.setattr(Judge, "scores", lambda _, contexts, texts: [40.0 + len(text) for text in texts])
    metrics = {"coherence": Coherence(CoherenceOptions(str(JUDGE)))}
    rows = [replace(row, id=f"{number}:1") for number, row in enumerate(run.predictions("model") * 8)]
    short, long = (
        estimates([DialogueCounts.of([replace(row, prediction=text) for row in rows], metrics)])["coherence"]
        for text in ("No.", "Not before noon.")
    )
    assert significance.compare_estimates(long, short, value_range=(0, 100)).p_value < 0.05


def test_a_judge_trains_on_what_was_said():
    train = [
        Dialogue({"en": ("welcome", "thanks", "sit down")}, grounding="persona"),
        Dialogue({"en": ("hello", "reminder", "morning")}, roles=("user", "system", "assistant")),
    ]
    corpus = AuditedCorpus({"train": train, "valid": []}, {"valid": []}, [])
    config = typed_config(compose_config({"data.tasks": "en-en", "data.batch_size": "8"}))
    (batch,) = contrast_batches(corpus, config)[0]
    contexts = sorted([batch.texts[place] for place in context] for context in batch.contexts)
    assert contexts == [["hello"], ["welcome"], ["welcome", "thanks"]]


def test_mmi_predicts_the_last_utterance_and_never_the_grounding(data, tmp_path, monkeypatch):
    predicted, backward_scores = set(), Mmi.backward_scores

    def recorded(self, task, candidates, lasts):
        predicted.update(lasts)
        return backward_scores(self, task, candidates, lasts)

    monkeypatch.setattr(Mmi, "backward_scores", recorded)
    settings = ["model=hdld", "rerank=mmi", "rerank.candidates=2", "knn=none", "trainer.max_steps=1"]
    folder = train_here(tmp_path / "run", *data, *settings)
    assert predicted == {"When is low tide?", "Is it windy?"}
    assert len(replies(folder, "model+mmi")) == 3
