"""The page of `retort serve` in a real browser: chat, evidence and rating. A script gives the ratings."""

import json
import os
import signal

import pytest

from retort.trained import TrainedRun
from tests.browser import Browser, needs_chromium
from tests.processes import Process
from tests.retort.servers import server_process, serving

pytestmark = needs_chromium

MARKUP = "<img src=x onerror=alert(1)> &amp; <B>" + "long" * 30
REPLY = ".assistant:not([aria-busy=true]) .bubble"


@pytest.fixture(scope="module")
def shared_browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture
def phone(shared_browser):
    shared_browser.resize(360, 640)
    shared_browser.requests.clear()
    yield shared_browser
    assert shared_browser.errors == []


def send(browser, text):
    browser.type("#message", text)
    browser.press("Enter")


def assert_fits_and_has_no_markup(browser):
    widths = "[document.body, document.querySelector('main')].map((node) => node.scrollWidth)"
    assert max(browser.evaluate(widths)) <= 360
    assert browser.evaluate("document.querySelectorAll('img').length") == 0


def records(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_a_browser_chats_and_shows_the_training_responses_behind_each_token(phone, learned_run):
    trained = TrainedRun(learned_run.path)
    first = trained.explain([MARKUP])
    second = trained.explain([MARKUP, first.reply, "How are you?"])
    with serving(learned_run.path, f"{learned_run.path}:parrot", "--token", "secret") as address:
        phone.open(f"{address}/#token=wrong")
        phone.type("#token", "secret")
        phone.press("Enter")
        send(phone, MARKUP)
        phone.wait_for(REPLY)
        send(phone, "How are you?")
        phone.wait_for(REPLY, 2)
        assert phone.texts(".bubble") == [*second.context, second.reply]

        phone.click(".evidence summary", 1)
        assert phone.texts(".tokens label") == [token.text for token in second.tokens]
        assert any(token.origins for token in second.tokens)
        phone.press("Tab")
        for token in second.tokens:
            assert phone.texts(".response") == [origin.response for origin in token.origins]
            probabilities = list(map(float, phone.texts(".probabilities b")))
            assert probabilities == pytest.approx([token.model, token.knn, token.mixed], abs=0.006)
            phone.press("ArrowRight")
        assert_fits_and_has_no_markup(phone)

        # The parrot repeats the message, so this is markup in a model's reply.
        phone.evaluate("document.getElementById('model').focus()")
        phone.press("ArrowRight")
        send(phone, MARKUP)
        assert phone.wait_for(REPLY) == [MARKUP] and phone.texts(".evidence") == []

        origin = {"dialogue": 0, "context": MARKUP, "response": MARKUP, "share": 1}
        evidence = {
            "tokens": [{"text": MARKUP, "model": 0, "knn": 1, "mixed": 1, "origins": [origin]}],
            "exemplars": [{"id": MARKUP, "context": [MARKUP], "response": MARKUP}],
            MARKUP: [MARKUP],
        }
        phone.evaluate(
            "import('./static/evidence.js').then(({evidencePanel}) =>"
            f" document.querySelector('.assistant').append(evidencePanel({json.dumps(evidence)})))"
        )
        phone.click(".evidence summary")
        assert phone.texts(".evidence")[0].count(MARKUP) == 8
        assert_fits_and_has_no_markup(phone)
    assert all(request.startswith(f"{address}/") for request in phone.requests)


def test_a_browser_grades_by_keyboard_and_carries_on_after_the_server_is_killed(phone, small_run, tmp_path):
    arguments = [f"{small_run.path}:parrot", f"{small_run.path}:knn", "--rate", tmp_path, "--min-replies", 2]

    def chat_and_choose_a_grade(*keys):
        for count, text in enumerate([MARKUP, "Bye"], 1):
            assert phone.texts("#finish") == []
            send(phone, text)
            phone.wait_for(REPLY, count)
        phone.click("#finish")
        phone.press(*keys)
        assert_fits_and_has_no_markup(phone)

    with server_process(*arguments) as (server, address):
        phone.open(address)
        phone.type("[name=rater]", "Ann <b>")
        phone.press("Enter")
        phone.wait_until("location.search")
        phone.wait_for("#composer")
        chat_and_choose_a_grade("ArrowRight", "ArrowRight")
        phone.press("Enter")
        phone.wait_until("document.body.innerText.includes('ann <b>: 1 answer saved')")
        assert phone.texts(".bubble") == []
        chat_and_choose_a_grade(" ")
        os.kill(server.pid, signal.SIGKILL)
    phone.press("Enter")
    assert "cannot be reached" in phone.wait_for("#error:not(:empty)")[0]

    with Process("retort", "serve", *arguments, "--port", address.rpartition(":")[2]) as server:
        server.wait_until(lambda: address in server.output)
        phone.press("Enter")
        phone.wait_until("document.body.innerText.includes('2 answers saved')")
    saved = records(tmp_path / "conversations.jsonl")
    assert [record["rating"] for record in saved] == [2, 0]
    by_system = {record["system"].rpartition(":")[2]: record["messages"] for record in saved}
    assert [message["content"] for message in by_system["parrot"]] == [MARKUP, MARKUP, "Bye", "Bye"]
    assert by_system["knn"][1]["content"] == TrainedRun(small_run.path).reply([[MARKUP]])[0]


@pytest.mark.release
def test_a_browser_picks_between_two_replies(phone, small_run, tmp_path):
    systems = [f"{small_run.path}:{name}" for name in ("parrot", "constant")]
    with serving(*systems, "--rate", tmp_path, "--pairwise", "--token", "secret") as address:
        phone.open(f"{address}/?rater=ann#token=secret")
        send(phone, MARKUP)
        offered = phone.wait_for("#offered [dir]", 2)
        assert_fits_and_has_no_markup(phone)
        phone.open(f"{address}/?rater=ann")  # reloading gives no new draw
        assert phone.wait_for("#offered [dir]", 2) == offered
        phone.press(*["Tab"] * (1 + offered.index(MARKUP)), "Enter")
        assert phone.wait_for(REPLY) == [MARKUP]
        send(phone, "Bye")
        phone.click("#tie")
        phone.click("#new")
        phone.wait_until("!document.querySelector('.bubble')")
        assert phone.texts("#progress") == ["ann: 2 answers saved"]
    (pair,), (tie,) = records(tmp_path / "pairs.jsonl"), records(tmp_path / "ties.jsonl")
    assert pair["chosen"] == [{"role": "assistant", "content": MARKUP}] and "parrot" in pair["chosen_system"]
    assert [message["content"] for message in tie["prompt"]] == [MARKUP, MARKUP, "Bye"]
