"""The export, the search and the live ratings that release 0.5.0 wrote, which are never written again."""

import csv
import json
import shutil

import pytest

from evaluation.ratings.collection import Position
from retort.commands.ratings import app as ratings
from retort.serving.models import ServedModel
from retort.serving.rating import opened_collection, rating_setup
from retort.trained import TrainedRun
from retort_core.files import read_json
from tests.retort.made_up_runs import command_output
from tests.retort.real_runs import ROOT
from tests.retort.small_studies import study_here

EXPORT, SEARCH, LIVE = (
    ROOT / f"tests/retort/{name}_of_0_5_0" for name in ("export", "search", "live_ratings")
)


@pytest.fixture(scope="module")
def exported():
    return {system: TrainedRun(EXPORT / "export", system=system) for system in ("model", "knn")}


def test_an_export_replies_scores_and_explains_as_its_run_did(exported):
    expected = read_json(EXPORT / "expected.json")
    contexts = expected["contexts"]
    for system, trained in exported.items():
        assert trained.reply(contexts) == expected[system]["replies"]
        assert trained.score(contexts, ["Yes."] * 4) == pytest.approx(expected[system]["scores"], rel=1e-4)
    tokens = exported["knn"].explain(contexts[0]).tokens
    longest = max(tokens, key=lambda token: len(token.text))
    assert len(longest.text) > 1 and longest.origins
    assert all(origin.context and longest.text in origin.response for origin in longest.origins)


def test_a_search_keeps_its_winner_and_its_verdict_without_runs_or_corpus(tmp_path):
    shutil.copytree(SEARCH / "scores", tmp_path / "scores")
    summary, started = study_here(SEARCH / "study.yaml", tmp_path, "--report")
    (search,) = summary["searches"]
    assert (summary["runs"], summary["done"], started, search["winner"]) == (0, 2, [], {"optim.lr": "2e-2"})
    for name in ("searches.csv", "claims.csv"):
        stored, today = (
            csv.DictReader((folder / name).read_text().splitlines(), quoting=csv.QUOTE_NONNUMERIC)
            for folder in (SEARCH, tmp_path)
        )
        for old, new in zip(stored, today, strict=True):
            for column in old.keys() - {"warnings", "advice"}:  # whose wording may change
                assert new[column] == pytest.approx(old[column]), column


@pytest.mark.parametrize(("name", "criteria"), [("grades", "xdailydialog-dialogue"), ("picks", None)])
def test_a_live_rating_gives_its_scores_again_and_continues_in_mid_conversation(
    name, criteria, exported, tmp_path
):
    folder = shutil.copytree(LIVE / name, tmp_path / name)
    stored, today = (
        read_json(LIVE / f"{name}.json"),
        json.loads(command_output(ratings, "score", folder, "--json")),
    )
    assert {key: today[key] for key in stored} == stored

    models = [ServedModel(system, trained, {}) for system, trained in exported.items()]
    with opened_collection(folder, rating_setup(models, criteria), min_replies=1) as collection:
        view = collection.view("ann")
        assert view.answers == 2 and "Are you still there?" in [turn.content for turn in view.messages]
        position = Position("ann", view.conversation_id, len(view.messages))
        if criteria:
            collection.grade(position, {"coherence": 1})
        else:
            collection.pick(position, 0)
        assert collection.view("ann").answers == 3
