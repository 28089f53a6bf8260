"""Concurrent requests share a batch, and do not disturb each other. These tests step through the decoding."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Semaphore

import openai
import pytest

from lightning_modules.inference import decoding
from retort.trained import TrainedRun
from tests.processes import TIMEOUT
from tests.retort.real_runs import contexts, replies
from tests.retort.servers import as_messages, ask, send, serving_here, status_and_error


@pytest.fixture(scope="module")
def server(learned_run):
    parrot = TrainedRun(learned_run.path, system="parrot")
    with serving_here(run=TrainedRun(learned_run.path), parrot=parrot) as engine_and_client:
        yield engine_and_client


class Gate:
    """Holds each decoding step until the test allows it, and records the number of rows in each step."""

    def __init__(self):
        self.rows, self.allowed = [], Semaphore(0)

    def allow(self, steps=10_000):
        self.allowed.release(steps)


@pytest.fixture
def gate(server, monkeypatch):
    gate, next_logits = Gate(), decoding._ActiveRows.next_logits

    def held(rows):
        gate.rows.append(len(rows.ids))
        assert gate.allowed.acquire(timeout=TIMEOUT)
        return next_logits(rows)

    monkeypatch.setattr(decoding._ActiveRows, "next_logits", held)
    yield gate
    gate.allow()
    wait_until(server[0].queues["run"].answering.done)


@pytest.fixture
def clients(gate):
    with ThreadPoolExecutor(20) as pool:
        yield pool
        gate.allow()


@pytest.fixture
def busy(server, gate, clients):
    """Occupy the model with a request of one step, so that later requests wait for the next batch."""
    clients.submit(ask, server[1], "run", ["Hello"], max_tokens=1)
    wait_until(lambda: gate.rows)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_waiting_requests_with_the_same_settings_form_one_batch(server, gate, clients, busy, learned_run):
    engine, client = server
    answers = [clients.submit(ask, client, "run", context) for context in contexts(learned_run)[:16]]
    wait_until(lambda: len(engine.queues["run"].waiting) == 16)
    other = clients.submit(ask, client, "run", ["Hello"], max_tokens=2)
    wait_until(lambda: len(engine.queues["run"].waiting) == 17)
    gate.allow()
    assert [answer.result() for answer in answers] == replies(learned_run, "knn")[:16]
    assert other.result() and gate.rows[1] == 16 and gate.rows[-2:] == [1, 1]


def test_a_system_without_a_local_model_has_its_own_queue(server, gate, busy):
    assert ask(server[1], "parrot", ["Hello"], timeout=60) == "Hello" and gate.rows == [1]


def test_text_arrives_while_the_reply_is_still_being_decoded(server, gate, learned_run):
    messages = as_messages(contexts(learned_run)[0])
    chunks = server[1].chat.completions.create(model="run", messages=messages, stream=True)
    pieces = (piece for chunk in chunks if (piece := chunk.choices[0].delta.content))
    gate.allow(2)
    first = next(pieces)
    gate.allow()
    assert first + "".join(pieces) == replies(learned_run, "knn")[0] != first


def test_a_short_reply_does_not_wait_for_the_rest_of_its_batch(server, gate, clients, busy, learned_run):
    (engine, client), context, whole = server, contexts(learned_run)[0], replies(learned_run, "knn")[0]
    short, long = (clients.submit(ask, client, "run", context, stop=stop) for stop in (whole[1], None))
    wait_until(lambda: len(engine.queues["run"].waiting) == 2)
    gate.allow(4)
    assert short.result(60) == whole.partition(whole[1])[0] and not long.done()
    gate.allow()
    assert long.result() == whole and gate.rows[1] == 2 and gate.rows[4] == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_disturbs_nobody(server, gate, clients, busy, learned_run, stream, caplog):
    (engine, client), three = server, contexts(learned_run)[:3]
    body = {"model": "run", "messages": as_messages(three[0]), "stream": stream}
    leaves_early, leaves_late = send(client, body), send(client, body)
    answers = [clients.submit(ask, client, "run", context, stream) for context in three]
    wait_until(lambda: len(engine.queues["run"].waiting) == 5)
    requests = list(engine.queues["run"].waiting)

    leaves_early.close()
    wait_until(lambda: sum(request.is_over for request in requests) == 1)
    gate.allow(1)
    wait_until(lambda: len(gate.rows) == 2)
    leaves_late.close()
    wait_until(lambda: sum(request.is_over for request in requests) == 2)
    gate.allow()
    assert [answer.result() for answer in answers] == replies(learned_run, "knn")[:3]
    assert gate.rows[1:3] == [4, 3]  # neither reply took any more work
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_fails_harms_no_other(
    server, gate, clients, busy, learned_run, monkeypatch, caplog, stream
):
    engine, client = server
    system = engine.models["run"].system
    as_candidates = system._as_candidates

    def failing(query, *others):
        if query.context == ("Poison",):
            raise RuntimeError("secret training text")
        return as_candidates(query, *others)

    monkeypatch.setattr(system, "_as_candidates", failing)
    poisoned = clients.submit(ask, client, "run", ["Poison"], stream, extra_body={"evidence": True})
    answers = [clients.submit(ask, client, "run", context, stream) for context in contexts(learned_run)[:3]]
    wait_until(lambda: len(engine.queues["run"].waiting) == 4)
    gate.allow()
    assert [answer.result() for answer in answers] == replies(learned_run, "knn")[:3] and gate.rows[1] == 4
    with pytest.raises(openai.APIError, match="could not reply") as failure:
        poisoned.result()
    assert "secret" not in str(failure.value) and "secret training text" in caplog.text


def test_a_full_queue_refuses_a_request_at_once(server, gate, clients, busy, monkeypatch):
    engine, client = server
    monkeypatch.setattr("retort.serving.engine.MAX_WAITING_REQUESTS", 2)
    body = {"model": "run", "messages": as_messages(["Hello"])}
    waiting = [send(client, body), send(client, body)]
    wait_until(lambda: len(engine.queues["run"].waiting) == 2)
    with pytest.raises(openai.RateLimitError, match="2 requests are already waiting"):
        ask(client, "run", ["Hello"], stream=True)
    gate.allow()
    assert list(map(status_and_error, waiting)) == [(200, None)] * 2
