"""The system and the stage of docs/extending.md, and what a run does with a user's mistakes in one."""

import io
import json
from dataclasses import replace
from itertools import permutations

import pytest

from lightning_modules.inference.reranker import Candidate
from retort.cli import main
from retort.run.opening import open_run
from retort.run.stage import Stage
from retort.run.system import System, main_system
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.retort.made_up_runs import compared
from tests.retort.real_runs import contexts, eval_here, manuals_ideas, replies, train_here
from tests.retort.small_studies import results, study_file, study_here

pytestmark = pytest.mark.usefixtures("without_report")

# Enough for the replies to depend on the context.
LEARNS = [
    "data.labels=false",
    "data.limit=6",
    "knn.index=exact",
    "decode.min_tokens=6",
    "decode.no_repeat_ngram=1",
    *("trainer.max_steps=120", "optim.lr=0.005", "model.width=32", "model.layers=1", "model.dropout=0"),
]


@pytest.fixture(scope="module")
def ideas(tmp_path_factory):
    with manuals_ideas(tmp_path_factory.mktemp("manual")) as folder:
        yield folder


@pytest.fixture(scope="module")
def run(ideas, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("hinted"), *LEARNS, "systems=hint", config_dir=ideas)


def test_the_wrapped_model_replies_as_it_does_when_given_the_hint_by_hand(run):
    assert list(read_json(run.metrics)["systems"])[:4] == ["model", "knn", "model+hint", "knn+hint"]
    rows = [json.loads(line) for line in run.predictions("model+hint").read_text().splitlines()]
    plain = TrainedRun(run.path, "systems=none", system="model")
    assert [plain.reply([row["context"]], persona=row["hint"])[0] for row in rows] == replies(
        run, "model+hint"
    )
    assert replies(run, "model+hint") != replies(run)
    assert ("en-en", "all", "tiny + knn + hint", "bleu1") in compared(run.path)


def test_chat_uses_the_fullest_system_and_shows_each_layers_evidence(run, ideas, monkeypatch, capsys):
    assert TrainedRun(run.path, config_dir=ideas).reply(contexts(run)) == replies(run, "knn+hint")
    row = next(
        row
        for row in open_run(run.path).predictions("knn+hint")
        if row.evidence["hint"] and len(row.context) == 1
    )
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{row.context[0]}\n/why\n"))
    with pytest.raises(SystemExit, match="0"):
        main(["chat", str(run.path), "--config-dir", str(ideas)])
    shown = capsys.readouterr().out
    assert f"hint: {row.evidence['hint']}" in shown and "Training dialogue" in shown


def test_a_system_is_asked_for_by_name_and_an_unknown_name_is_an_error(run):
    assert TrainedRun(run.path, "systems=none", system="copy").reply(contexts(run)) == replies(run, "copy")
    with pytest.raises(UserError, match=r"not modle\. Did you mean model"):
        TrainedRun(run.path, "systems=none", system="modle")
    with pytest.raises(UserError, match=r"hint\.Hint.*--config-dir.*systems=none"):
        TrainedRun(run.path)


@pytest.mark.release
def test_its_stage_is_reused_until_something_that_it_reads_changes(run, ideas, tmp_path):
    def is_reused(name, *settings):
        again = eval_here(run.path, tmp_path / name, "knn=none", *settings, config_dir=ideas)
        return again.result("phrasebook").samefile(run.result("phrasebook")), again

    reused, reranked = is_reused("reranked", "decode.max_tokens=7", "rerank=mbr", "rerank.candidates=2")
    assert reused and replies(reranked, "model+hint+mbr")
    reused, shorter = is_reused("shorter", "systems.hint.letters=2")
    assert not reused and shorter.predictions("model").samefile(run.predictions("model"))
    assert replies(shorter, "model+hint") != replies(run, "model+hint")
    assert any("systems.hint.letters=2" in label for _, _, label, _ in compared(run.path, shorter.path))
    with pytest.raises(UserError, match=r"phrasebook stage ran with a different systems\.hint\.letters"):
        TrainedRun(run.path, "systems.hint.letters=2", config_dir=ideas)

    source = (ideas / "hint.py").read_text()
    (ideas / "hint.py").write_text(source + "# edited\n")
    try:
        reused, edited = is_reused("edited")
        labels = {label for _, _, label, _ in compared(run.path, edited.path)}
        assert not reused and len([one for one in labels if one.startswith("tiny + hint hint.py.hash=")]) == 2
        assert "tiny" in labels
        with pytest.raises(UserError, match=r"different content in .*hint\.py"):
            TrainedRun(run.path, config_dir=ideas)
    finally:
        (ideas / "hint.py").write_text(source)


def test_the_manuals_stage_publishes_a_score(run, ideas, tmp_path):
    again = eval_here(run.path, tmp_path, "systems=none", "knn=none", "stages=stability", config_dir=ideas)
    shouted = TrainedRun(again.path).reply([list(map(str.upper, context)) for context in contexts(run)])
    share = 100 * sum(map(str.__eq__, shouted, replies(run))) / len(shouted)
    line = compared(again.path)["en-en", "all", "tiny", "stability"]
    assert float(line["score"]) == pytest.approx(share, abs=1e-3)


class Echo(System):
    def candidates(self, queries, n):
        return [[Candidate(query.context[0])] for query in queries]


class Counts(Stage):
    def run(self, run):
        (run.output(self.name) / "first.txt").write_text(
            run.system("model").reply(run.queries("test", [0]))[0].text
        )
        return len(run.examples["test"])


def test_a_system_may_wrap_nothing_and_a_stage_may_serve_no_system(run, ideas, tmp_path):
    names = [f"systems.echo._target_={__name__}.Echo", f"stages.counts._target_={__name__}.Counts"]
    again = eval_here(
        run.path, tmp_path / "again", "systems=none", "stages=embeddings", *names, config_dir=ideas
    )
    assert replies(again, "echo") == [context[0] for context in contexts(run)]
    assert read_json(again.result("counts")) == len(replies(run))
    assert (again.output("counts") / "first.txt").read_text() == replies(run)[0]
    assert read_json(again.embeddings)["tokens"] and not run.embeddings.exists()
    # The run still stands for its model with kNN, and the other system is not labelled as built on it.
    assert TrainedRun(again.path, config_dir=ideas).uses_knn
    assert {"tiny + knn", "echo"} < {label for _, _, label, _ in compared(again.path)}


def test_a_studys_row_reports_its_model_and_not_a_standalone_system(tmp_path):
    row = {"knn": "none", "data.limit": 3, "systems.echo._target_": f"{__name__}.Echo"}
    study_here(study_file(tmp_path, seeds=[0], rows={"Mine": row}), tmp_path / "out")
    (path,) = tmp_path.glob("out/runs/*/*/metrics.json")
    model, echo = (read_json(path)["systems"][name]["en-en"]["all"]["f1_word"] for name in ("model", "echo"))
    reported = float(results(tmp_path / "out")["en-en", "all", "Mine", "f1_word"]["score"])
    assert reported == pytest.approx(model, abs=1e-3) and reported != pytest.approx(echo, abs=1e-3)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("model echo copy", "model"),
        ("model knn echo", "knn"),
        ("model model+hint modelled knn_like", "model+hint"),
        ("model knn model+mbr knn+mbr echo", "knn+mbr"),
    ],
)
def test_a_run_stands_for_its_base_system_under_all_wrappers_in_any_order(names, expected):
    assert {main_system(order) for order in permutations(names.split())} == {expected}


class Texts(System):
    def candidates(self, queries, n):
        return ["Yes"] * len(queries)


class Clashing(Echo):
    def candidates(self, queries, n):
        return [[replace(one, evidence={"reference": "Yes"})] for (one,) in super().candidates(queries, n)]


class Lost(Counts):
    needs = ("indx",)


class Unstorable(Stage):
    def run(self, run):
        return {1, 2}


@pytest.mark.parametrize(
    ("section", "name", "message"),
    [
        ("systems.mine", "Texts", "mine must give a list of one or more Candidates .* For 0:1 it gave 'Yes'"),
        ("systems.mine", "Clashing", "has the key reference"),
        ("systems.copy", "Echo", "no other system"),
        ("systems.mine", "Counts", "not a subclass of System"),
        ("stages.mine", "Lost", "not indx. Did you mean index"),
        ("stages.mine", "Unstorable", "a JSON-serialisable value"),
        ("stages.score", "Counts", "Two different stages"),
    ],
)
def test_a_mistake_is_named(run, ideas, tmp_path, section, name, message):
    with pytest.raises(UserError, match=message):
        eval_here(
            run.path, tmp_path, "systems=none", f"{section}._target_={__name__}.{name}", config_dir=ideas
        )
