"""`retort serve --rate` over HTTP: blindness, and what survives a kill. A script makes up these ratings."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress

import httpx2
import pytest
from fastapi.testclient import TestClient

from retort.commands.ratings import app as ratings
from retort.commands.serve import serve
from retort.serving.app import create_app
from retort.serving.engine import Engine
from retort.serving.models import ServedModel
from retort.serving.rating import opened_collection, rating_router, rating_setup
from retort.trained import TrainedRun
from retort_core.errors import UserError
from tests.processes import TIMEOUT
from tests.retort.made_up_runs import command_output
from tests.retort.real_runs import ROOT, copy_of
from tests.retort.servers import server_process, serving

COHERENCE = "xdailydialog-dialogue"


class Rater:
    """Sends the requests that the page sends, and keeps every response."""

    def __init__(self, client, name):
        self.client, self.name, self.responses = client, name, []
        self.view = client.post("/rating/view", json={"rater": name}).json()

    def post(self, action, **details):
        position = {"conversation_id": self.view["conversation_id"], "turn": len(self.view["messages"])}
        body = json.dumps({"rater": self.name, **position, **details})
        response = self.client.post(
            f"/rating/{action}", content=body, headers={"Content-Type": "application/json"}
        )
        self.responses.append(response)
        if response.is_success:
            self.view = response.json()
        return response


def served(run, *settings, system, name="hidden", **defaults):
    return ServedModel(name, TrainedRun(run.path, *settings, system=system), defaults)


def test_the_manuals_rating_names_no_system_and_shows_no_evidence(small_run, tmp_path):
    copy_of(small_run, tmp_path / "runs" / "scratch")
    manual = (ROOT / "docs" / "human-ratings.md").read_text()
    arguments = re.search(r"\nretort serve (.*)", manual)[1].split()
    with serving(*arguments, "--min-replies", 1, cwd=tmp_path) as address:
        client = httpx2.Client(base_url=address, timeout=TIMEOUT)
        rater = Rater(client, "ann")
        for _ in range(2):
            assert rater.post("message", text="Hello", evidence=True, stream=True).status_code == 200
            assert rater.view["messages"][1].keys() == {"role", "content"}
            assert rater.post("grades", grades={"coherence": 1}).status_code == 200
        mistakes = [
            rater.post("message", text="x" * 1001),
            rater.post("message", text="\ud83d"),
            rater.post("message", text=" "),
            rater.post("grades", grades={"coherence": 3}),
            rater.post("grades", grades={"coherence": 1}),
            rater.post("pick", choice=0),
            rater.post("message", text="Hello", turn=4),
        ]
        assert [response.status_code for response in mistakes] == [400] * 4 + [409] * 3
        closed = [client.get(path) for path in ("/v1/models", "/docs", "/openapi.json", "/static/setup.json")]
        closed.append(client.post("/v1/chat/completions", json={"model": "x", "messages": []}))
        assert {response.status_code for response in closed} == {404}
        responses = [*rater.responses, *closed, client.get("/")]
    seen = " ".join(f"{response.headers} {response.text}" for response in responses).lower()
    assert [word for word in ("scratch", "knn", "model", "origins") if word in seen] == []
    first, _, second, *_ = ({*response.headers.items()} for response in rater.responses)
    assert {name for name, _ in first ^ second} <= {"date", "content-length"}
    with chdir(tmp_path):
        scores, export = (
            command_output(ratings, *words.split())
            for words in re.findall(r"\nretort ratings (\w+ live.*)", manual)
        )
    assert "scratch:knn 1 1.00" in " ".join(scores.split()) and "a sheet of 2 rows" in export


def test_a_failing_system_fails_every_rater_alike_and_is_named_only_in_the_log(small_run, tmp_path, caplog):
    def fail(_):
        raise UserError("The system second has lost its datastore.")

    models = [served(small_run, system="parrot", name=name) for name in ("first", "second")]
    with opened_collection(tmp_path, rating_setup(models, COHERENCE), 1) as collection:
        app = create_app([rating_router(Engine(models), collection)], None)
        client = TestClient(app, "http://localhost")
        raters = [Rater(client, name) for name in ("ann", "bo")]  # each is assigned one of the systems
        assert [rater.post("message", text="Hello").status_code for rater in raters] == [200, 200]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(models[1].system, "reply", fail)
            first, second = (rater.post("message", text="Bye") for rater in raters)
        assert first.status_code == second.status_code == 503 and first.text == second.text
        assert "second" not in first.text and "lost its datastore" in caplog.text
        assert len(raters[0].post("message", text="Bye").json()["messages"]) == 4


@pytest.mark.release
def test_killing_a_busy_server_loses_no_acknowledged_pick(small_run, tmp_path):
    systems = [f"{small_run.path}:{name}" for name in ("parrot", "constant")]
    arguments, acknowledged = [*systems, "--rate", tmp_path, "--pairwise"], []

    def pick_until_killed(name):
        with suppress(httpx2.TransportError):
            rater = Rater(client, name)
            for number in range(1000):
                rater.post("message", text=f"{name} {number}").raise_for_status()
                rater.post("pick", choice=0).raise_for_status()
                acknowledged.append(f"{name} {number}")
                rater.post("new").raise_for_status()

    names = ["Ann", "Bo", "Cy", "Di"]
    with ThreadPoolExecutor(len(names)) as pool, server_process(*arguments) as (server, address):
        client = httpx2.Client(base_url=address, timeout=TIMEOUT)
        work = [pool.submit(pick_until_killed, name) for name in names]
        server.wait_until(lambda: len(acknowledged) >= 20 or any(job.done() for job in work))
        os.kill(server.pid, signal.SIGKILL)
        for job in work:
            job.result()
    lines = (tmp_path / "pairs.jsonl").read_text().splitlines()
    saved = [json.loads(line)["prompt"][0]["content"] for line in lines]
    assert len(acknowledged) >= 20 and set(acknowledged) <= set(saved) and len(saved) == len(set(saved))
    with serving(*arguments) as address:
        client = httpx2.Client(base_url=address, timeout=TIMEOUT)
        assert sum(Rater(client, name).view["answers"] for name in names) == len(saved)


def test_a_folder_continues_only_with_the_same_systems_and_question(small_run, learned_run, tmp_path):
    def reopen(model, criteria=COHERENCE, folder=tmp_path / "live"):
        with opened_collection(folder, rating_setup([model], criteria), 1) as collection:
            return collection.setup

    model = served(small_run, system="model")
    assert reopen(model) == reopen(served(small_run, system="model"))
    others = {
        "the systems hidden": served(small_run, system="model", name="other"),
        "differs in .*optim.lr": served(learned_run, system="model"),
        "differs in .*knn": served(small_run, system="knn"),
        "differs in decode.beams": served(small_run, "decode.beams=3", system="model"),
        "differs in --persona": served(small_run, system="model", persona="I like tea."),
    }
    for message, other in others.items():
        with pytest.raises(UserError, match=message):
            reopen(other)
    with pytest.raises(UserError, match=f"--criteria {COHERENCE}"):
        reopen(model, "hdld")
    with pytest.raises(UserError, match="holds other files"):
        reopen(model, folder=tmp_path)
    with (
        opened_collection(tmp_path / "live", reopen(model), 1),
        pytest.raises(UserError, match="Another server"),
    ):
        reopen(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--pairwise"], "need --rate FOLDER"),
        (["--rate", "live", "--pairwise"], "two or more systems"),
        (["--rate", "live", "--criteria", "fluency"], "--criteria must be one of"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        command_output(serve, "run", *options, "--port", 0)
