import io
import json

import pytest
import torch

from datamodules.contexts import read_contexts
from evaluation.predictions import read_predictions
from retort.cli import main
from retort.reports.display import visible
from retort.trained import TrainedRun
from retort_core.errors import UserError
from tests.marks import for_release
from tests.retort.real_runs import ROOT, code_blocks, train_here
from tests.small_models import save_small_model

FEW_TESTS = ["data.test_examples=12", "trainer.val_examples=12"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = ["data.tasks=en-en,de-zh", "data.label_dropout=0.5", "trainer.max_steps=60", "optim.lr=0.02"]
    knn = ["knn.k=4", "knn.weight=0.8", "knn.temperature=1"]
    return train_here(tmp_path_factory.mktemp("trained") / "run", *settings, *knn, *FEW_TESTS)


def succeeds(*words):
    with pytest.raises(SystemExit) as stopped:
        main([str(word) for word in words])
    assert stopped.value.code == 0


def test_generate_gives_the_runs_own_test_replies_in_the_files_order(learned_run, capsys):
    run = learned_run
    for system, settings in (("knn", []), ("model", ["knn=none"])):
        tested = read_predictions(run.predictions(system))
        capsys.readouterr()
        succeeds("generate", run.path, run.predictions(system), *settings)
        assert capsys.readouterr().out.split("\n")[:-1] == [visible(row.prediction) for row in tested]
        assert system == "model" or len({row.prediction for row in tested}) > 3
    with pytest.raises(UserError, match="without labels"):
        TrainedRun(run.path).reply([["Hi"]], act="question")


def test_with_its_labels_a_training_context_finds_its_own_response(run):
    trained = TrainedRun(run.path, "knn.k=1", "knn.weight=1", "decode.max_tokens=40")
    files = [ROOT / f"datamodules/corpora/demo_data/{language}_train_human.txt" for language in ("de", "zh")]
    (german, *labels), (chinese, *_) = (path.read_text().splitlines()[0].split("\t") for path in files)
    assert (labels[0], labels[1].split()[1], labels[2].split()[1]) == ("1", "4", "0")
    context, response = german.split(" __eou__ ")[:1], chinese.split(" __eou__ ")[1]
    explanation = trained.explain(
        context, task="de-zh", topic="Ordinary life", act="commissive", emotion="none"
    )
    assert explanation.reply == response and explanation.tokens[-1].text == "</s>"
    for token in explanation.tokens:
        (origin,) = token.origins
        assert (origin.dialogue, origin.turn, origin.context, origin.response) == (0, 1, context[0], response)


def test_the_evidence_adds_up_to_the_mixture(run):
    trained = TrainedRun(run.path)
    explanation = trained.explain(["Can I help you?"], task="en-en")
    assert [explanation.reply] == trained.reply([["Can I help you?"]], task="en-en")
    assert any(token.knn > 0 for token in explanation.tokens)
    for token in explanation.tokens:
        assert token.mixed == pytest.approx(0.8 * token.knn + 0.2 * token.model)
        assert sum(origin.share for origin in token.origins) <= token.knn + 1e-6
    shown = json.loads(run.evidence.read_text())
    assert [one["task"] for one in shown] == ["en-en"] * 3 + ["de-zh"] * 3
    assert run.report.read_text().count('class="scores evidence"') == 6


@pytest.mark.parametrize("settings", ["knn.weight=0.9", "knn.weight=0.99 decode=sample"])
def test_a_candidates_log_probability_is_the_score_of_its_text(run, settings):
    trained, context = TrainedRun(run.path, "decode.max_tokens=60", *settings.split()), ["Can I help you?"]
    (found,) = trained.candidates([context], 5, task="en-en")
    assert len({own.text for own in found}) > 1 and len(found) == 5
    scores = trained.score([context] * 5, [own.text for own in found], task="en-en")
    # The neighbours keep the replies in the tokenizer's usual pieces, so a text stands for one sequence.
    assert scores == pytest.approx([own.log_probability for own in found], abs=1e-3)


def test_chat_replies_explains_saves_and_survives_mistakes(run, tmp_path, monkeypatch, capsys):
    transcript = tmp_path / "talk 1.txt"
    typed = [
        "/why",
        "/act questoin",
        "/act question",
        "[bold]Hi",
        "//home?",
        "/why",
        "/wyh",
        f"/save {transcript}",
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join([*typed, typed[-1], "/task fr-fr"])))
    succeeds("chat", run.path)
    shown, trained = capsys.readouterr(), TrainedRun(run.path)
    (first,) = trained.reply([["[bold]Hi"]], task="en-en", act="question")
    (second,) = trained.reply([["[bold]Hi", first, "/home?"]], task="en-en", act="question")
    assert transcript.read_text() == f"Person: [bold]Hi\nBot: {first}\nPerson: /home?\nBot: {second}\n"
    assert f"Bot: {first}" in shown.out and "Training dialogue" in shown.out
    for mistake in (
        "/why needs a reply",
        "Did you mean question?",
        "Did you mean /why?",
        "exists",
        "not fr-fr",
    ):
        assert mistake in shown.err


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ([], {"contexts": [["Hi"]]}, "several tasks"),
        ([], {"contexts": ["Hi"], "task": "en-en"}, "Context 1"),
        (["knn.key_layer=feed_forward"], {}, "knn.key_layer"),
        (["knn=none", "knn.weight=0.5"], {}, "do nothing with knn=none"),
        (["knn=tuned"], {}, "retort eval"),
    ],
)
def test_what_a_run_cannot_do_is_named(run, settings, arguments, message):
    with pytest.raises(UserError, match=message):
        TrainedRun(run.path, *settings).reply(**arguments)


@pytest.mark.parametrize("family", ["scratch", *for_release("bart", "mt5")])
def test_plain_transformers_gives_an_exports_replies(run, tmp_path, monkeypatch, without_report, family):
    if family != "scratch":
        base = save_small_model(family, tmp_path / "base")
        settings = ["model=hdld", f"model.pretrained={base}", "trainer.max_steps=1", "decode.beams=2"]
        run = train_here(tmp_path / "run", *settings, "data.limit=2", "knn=none", "decode.max_tokens=4")
    (tmp_path / "plain").mkdir()
    monkeypatch.chdir(tmp_path / "plain")
    succeeds("export", run.path, ".")
    names = {}
    exec(code_blocks(tmp_path / "plain" / "README.md")[0], names)
    trained, tested = TrainedRun(run.path, "knn=none"), read_predictions(run.predictions("model"))
    for row in tested[:: len(tested) // 6]:
        assert [names["reply"](row.context, row.language)] == trained.reply([row.context], task=row.task)
    assert names["tokenizer"].unk_token == "<unk>"
    stored = torch.load(run.best_checkpoint, weights_only=True)["state_dict"]
    torch.testing.assert_close(dict(names["model"].state_dict()), dict(stored))
    assert str(tmp_path) not in "".join(path.read_text() for path in (tmp_path / "plain").glob("*.[jm][sd]*"))
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(run.path), str(tmp_path / "plain")])


def test_an_export_serves_as_a_pretrained_model(run, tmp_path, without_report):
    succeeds("export", run.path, tmp_path / "plain")
    settings = [
        f"model.pretrained={tmp_path / 'plain'}",
        "optim.lr=1e-12",
        "data.tasks=en-en,de-zh",
        "knn=none",
    ]
    again = train_here(tmp_path / "again", *settings, *FEW_TESTS)
    assert again.predictions("model").read_text() == run.predictions("model").read_text()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Hi __eou__ ¿Qué? __eou__ \nBye\n\n".encode("utf-16")),
        ("a.JSONL", '\ufeff["Hi", " ¿Qué?"]\r\n{"context": "Bye"}'.encode()),
    ],
)
def test_contexts_are_read_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_contexts(tmp_path / name) == [(["Hi", "¿Qué?"], None, None), (["Bye"], None, None)]


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "Hi\n\nBye"), ("a.jsonl", '["Hi"]\n[true]'), ("a.jsonl", '["Hi"]\n["Bye"')]
)
def test_a_bad_context_is_named_by_its_line(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match="line 2"):
        read_contexts(tmp_path / name)
