"""Mixers, exemplars and test perplexity in whole runs, with the examples of docs/extending.md."""

import io
import json
import math
from dataclasses import dataclass

import pytest
import torch

from retort.cli import main
from retort.commands.compare import compare
from retort.reports.html import write_run_report
from retort.run.opening import open_run
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json
from retrieval.mixing import Mixer, interpolate
from tests.retort.made_up_runs import command_output, compared
from tests.retort.real_runs import contexts, eval_here, manuals_ideas, replies, small_job, train_here, weights
from tests.retort.test_html import Page

pytestmark = pytest.mark.usefixtures("without_report")

SETTINGS = [
    "data.labels=false",
    "data.limit=24",
    "data.test_examples=60",
    "knn.index=exact",
    "knn.tune_examples=24",
    "knn.transform=standardise",
    "model.layers=1",
]


@pytest.fixture(scope="module")
def ideas(tmp_path_factory):
    with manuals_ideas(tmp_path_factory.mktemp("manual")) as folder:
        yield folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("run"), *SETTINGS, "exemplars=similar")


@pytest.fixture(scope="module")
def theirs(run, ideas, tmp_path_factory):
    return eval_here(
        run.path,
        tmp_path_factory.mktemp("theirs"),
        "knn=gate",
        "knn.tune_examples=24",
        "knn.index=exact",
        "exemplars=as_long",
        config_dir=ideas,
    )


def test_each_system_that_scores_has_the_perplexity_of_its_references_in_each_subset(run):
    scores, rows = read_json(run.metrics)["systems"], open_run(run.path).predictions("model")
    tokens = [len(ids) + 1 for ids in open_run(run.path).tokenizer.encode([row.reference for row in rows])]
    assert "perplexity" not in scores["copy"]["en-en"]["all"] and len(scores["knn"]["en-en"]) > 2
    for system in ("model", "knn", "model+exemplars", "knn+exemplars"):
        found = TrainedRun(run.path, system=system).score(contexts(run), [row.reference for row in rows])
        for subset, figures in scores[system]["en-en"].items():
            chosen = [at for at, row in enumerate(rows) if row.is_in(subset)]
            expected = math.exp(-sum(found[at] for at in chosen) / sum(tokens[at] for at in chosen))
            assert figures["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert len({scores[system]["en-en"]["all"]["perplexity"] for system in list(scores)[:4]}) == 4
    cell = compared(run.path)["en-en", "all", "tiny + knn", "perplexity"]
    assert float(cell["low"]) < float(cell["score"]) < float(cell["high"]) and float(cell["gap_high"]) < 0


def test_the_report_shows_each_reply_with_its_exemplars(run):
    write_run_report(run)
    data = json.loads(next(text for text in Page(run.report).texts if text.startswith('{"texts"')))
    (task,), rows = data["tasks"], {row.id: row for row in open_run(run.path).predictions("model+exemplars")}
    place = [system["label"] for system in task["systems"]].index("tiny + exemplars")
    assert len(task["examples"]) > 10
    for example in task["examples"]:
        shown = [data["texts"][response] for _, response in example["exemplars"][str(place)]]
        assert shown == [one["response"] for one in rows[example["id"]].evidence["exemplars"]]


def test_a_mixer_and_a_retriever_of_one_file_each_work_on_the_runs_own_store(
    run, theirs, ideas, monkeypatch, capsys
):
    assert (theirs.datastore("en") / "keys.bin").samefile(run.datastore("en") / "keys.bin")
    tuning = read_json(theirs.tuning("en"))
    assert tuning["most"] in (0.1, 0.3, 0.5, 0.9) and tuning["perplexity"] < tuning["model_perplexity"]
    assert replies(run, "knn") != replies(theirs, "knn") != replies(theirs)
    assert TrainedRun(theirs.path, config_dir=ideas).reply(contexts(run)) == replies(theirs, "knn+exemplars")

    opened = open_run(theirs.path)
    train, rows = opened.examples["train"], opened.predictions("model+exemplars")
    pairs = [([train.past(row)[-1]], train.response(row)) for row in range(len(train))]
    for row in rows:
        found = [(one["context"], one["response"]) for one in row.evidence["exemplars"]]
        assert len(found) == 2 and found[0] == min(
            pairs, key=lambda pair: abs(len(pair[0][0]) - len(row.context[-1]))
        )

    monkeypatch.setattr("sys.stdin", io.StringIO(f"{pairs[0][0][0]}\n/why\n"))
    with pytest.raises(SystemExit, match="0"):
        main(["chat", str(theirs.path), "--config-dir", str(ideas)])
    shown = " ".join(capsys.readouterr().out.split())
    assert f"Exemplar 0:1: {pairs[0][0][0]} → {pairs[0][1]}" in shown and "Training dialogue" in shown
    with pytest.raises(UserError, match=r"gate\.Gate, exemplars\._target_=as_long\.AsLong.*--config-dir"):
        TrainedRun(theirs.path)


@dataclass
class FixedOptions:
    k: int = 3
    weight: float = 0.5
    scale: float = 10.0


class Fixed(Mixer):
    def __init__(self, options: FixedOptions):
        self.options = options

    def mix(self, logits, neighbours):
        assert neighbours.origins.dialogue.shape == (len(logits), self.options.k)
        return interpolate(logits, neighbours, self.options.weight, self.options.scale)


def test_a_mixer_that_needs_no_tuning_chats_at_once_with_its_options(run, ideas):
    def scores(*settings):
        return TrainedRun(run.path, *settings, system="knn", config_dir=ideas).score(
            contexts(run)[:5], ["Yes."] * 5
        )

    own = f"knn._target_={__name__}.Fixed"
    assert scores(own) == scores("knn.k=3", "knn.weight=0.5", "knn.temperature=10")
    assert scores(own, "knn.k=5", "knn.weight=0.1", "knn.scale=2") == scores(
        "knn.k=5", "knn.weight=0.1", "knn.temperature=2"
    )
    assert scores("knn=adaptive", "knn.index=exact", own) == scores(own)  # without Meta-k's k
    with pytest.raises(UserError, match="Fixed has no option temperature"):
        scores(own, "knn.temperature=2")


class Flat(Mixer):
    def mix(self, logits, neighbours):
        return logits.flatten()


class Listing(Flat):
    def tune(self, validation):
        return [1]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            f"knn._target_={__name__}.Flat",
            r"Flat\.mix must return a tensor with the same shape as its logits",
        ),
        (f"knn._target_={__name__}.Listing", r"Listing\.tune must return a JSON-serialisable dict"),
        (f"exemplars._target_={__name__}.Flat", "not a subclass of ExemplarRetriever"),
        ("knn.tasks=zh-en", r"knn\.tasks must be .*en-en"),
        ("exemplars.train=true", r"exemplars\.train was False"),
    ],
)
def test_a_mistake_is_named(run, ideas, tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        eval_here(run.path, tmp_path, setting, config_dir=ideas)


@pytest.mark.release
def test_a_model_that_trains_with_exemplars_is_another_method_and_may_be_tested_with_others(run, tmp_path):
    trained = train_here(
        tmp_path / "trained", *SETTINGS, "knn=none", "exemplars=similar", "exemplars.train=true"
    )
    ours, plain = (
        torch.cat([one.flatten() for one in weights(own.best_checkpoint).values()]) for own in (trained, run)
    )
    assert not torch.equal(ours, plain)
    assert open_run(trained.path).corpus.leaked == open_run(run.path).corpus.leaked and contexts(
        trained
    ) == contexts(run)
    control = eval_here(
        trained.path, tmp_path / "control", "exemplars=random", "rerank=mbr", "rerank.candidates=2"
    )
    assert all(
        len(row.evidence["exemplars"]) == 2
        for row in open_run(control.path).predictions("model+exemplars+mbr")
    )
    labels = {label for _, _, label, _ in compared(run.path, trained.path, control.path)}
    assert {label for label in labels if label.startswith("tiny + exemplars (")} == {
        "tiny + exemplars (similar)",
        "tiny + exemplars (similar) exemplars.train=true",
        "tiny + exemplars (random) exemplars.train=true",
    }
    assert {label for label in labels if label.startswith("tiny") and "+" not in label} == {
        "tiny",
        "tiny exemplars.train=true",
    }
    with pytest.raises(UserError, match=r"exemplars\.count was 2"):
        small_job(trained.path, "resume=true", "data.limit=24", "exemplars.count=1")


@pytest.mark.release
def test_perplexities_of_other_tokens_are_not_compared_and_a_language_may_lack_a_store(run, tmp_path):
    other = train_here(
        tmp_path,
        *SETTINGS,
        "model.vocabulary=600",
        "data.tasks=en-en,en-de",
        "knn.tasks=en-de",
        "knn.dialogues=4",
    )
    assert (
        replies(other)[:60] == replies(other, "knn")[:60]
        and replies(other)[60:] != replies(other, "knn")[60:]
    )
    assert not any(cell[::3] == ("en-en", "perplexity") for cell in compared(run.path, other.path))
    text = " ".join(command_output(compare, run.path, other.path).split())
    assert "predict different tokens" in text and "knn.tasks builds no datastore for en-en" in text
