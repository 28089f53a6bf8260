"""What `llm_judge` does when a server filters a reply, refuses a setting or gives no grades."""

import hashlib
import json
import logging
import math

import pytest

from evaluation.learned.llm_judge import LlmJudge, LlmJudgeOptions
from evaluation.metric import Replies
from evaluation.predictions import Prediction
from retort.commands.measure import measure
from retort_core.errors import UserError
from retort_core.files import read_json, remove, write_json
from tests.retort.made_up_runs import command_output, compared, made_up_run
from tests.retort.test_llm_judge import completion, failure, grades, reply_in, server  # noqa: F401

# ruff: noqa: F811

CHANCES = {"2": 0.7, "1": 0.2, "0": 0.1}
EXPECTED = pytest.approx(1.6)


def capped(request):
    if request.get("top_logprobs", 0) > 5:
        return failure(400, "Requested sample logprobs of 10, which is greater than max allowed: 5")
    return completion("2", CHANCES if request.get("logprobs") else None)


def refusing(name, status=400):
    def answer(request):
        if name in request:
            return failure(status, f"Unsupported parameter: '{name}'")
        return completion("2", CHANCES if request.get("logprobs") else None)

    return answer


@pytest.mark.parametrize(
    "body", [{}, {"choices": []}, {"choices": None}, {"choices": [{"finish_reason": "content_filter"}]}]
)
def test_a_filtered_reply_is_one_ungraded_reply(server, body):
    server.answer = lambda request: (200, body) if reply_in(request) == "rude" else completion("1")
    for _ in range(2):
        assert grades(server, ["rude", "a", "b", "c"]) == [None, 1, 1, 1]


def test_a_cap_on_top_logprobs_keeps_the_probabilities_and_a_rerun_is_free(server, caplog):
    caplog.set_level(logging.INFO)
    server.answer = capped
    assert grades(server, list("abcde")) == [EXPECTED] * 5
    assert '"top_logprobs": 5' in caplog.text
    server.requests.clear()
    assert grades(server, list("abcde")) == [EXPECTED] * 5 and not server.requests


def test_the_limit_on_tokens_is_never_lifted(server):
    server.answer = refusing("max_tokens")
    assert grades(server, ["a", "b"], max_tokens=12) == [EXPECTED] * 2
    server.answer = lambda _: failure(400, "max_tokens and max_completion_tokens are not supported")
    with pytest.raises(UserError, match=r"refused every call.*not supported"):
        grades(server, ["a"], max_tokens=12, model="another")
    assert {one.get("max_tokens", one.get("max_completion_tokens")) for one in server.requests} == {12}


def test_a_403_stops_the_judge_only_if_it_is_about_no_setting(server):
    server.answer = refusing("logprobs", 403)
    assert grades(server, ["a", "b"]) == [2, 2]
    server.answer = lambda _: failure(403, "This key has been revoked")
    with pytest.raises(UserError, match=r"revoked.*OPENAI_API_KEY"):
        grades(server, ["c"])


def test_answers_from_before_a_fallback_are_not_mixed_with_later_ones(server):
    server.answer = lambda _: completion("0", {"0": 1.0})
    grades(server, ["a"])
    server.answer = refusing("logprobs")
    assert grades(server, ["a", "b"]) == [2, 2]


@pytest.mark.release
def test_runs_that_were_sent_different_settings_are_not_compared(server, tmp_path):
    runs = [made_up_run(tmp_path / name, {"knn.name": "none"}, dialogues=2) for name in ("one", "two")]
    for run, answer in zip(runs, (refusing("nothing"), refusing("temperature")), strict=True):
        server.answer = answer
        remove(tmp_path / "cache")
        command_output(measure, run.path, *server.settings)
    with pytest.raises(UserError, match="different models or settings"):
        compared(*(run.path for run in runs))


def test_extra_body_is_sent_as_typed_and_has_its_own_answers(server, tmp_path):
    server.answer = lambda request: completion("0" if "template" in request else "2")
    run, found = made_up_run(tmp_path / "run", {"knn.name": "none"}, dialogues=2), []
    for settings in ([], ["metrics.llm_judge.extra_body.template.thinking=false"]):
        command_output(measure, run.path, *server.settings, *settings)
        found.append(read_json(run.metrics))
    assert server.requests[-1]["template"] == {"thinking": False}
    assert [one["systems"]["model"]["en-en"]["all"]["llm_judge"] for one in found] == [2, 0]
    assert len({one["metrics"]["llm_judge"]["identity"] for one in found}) == 2


@pytest.mark.parametrize(
    ("answer", "had_logprobs", "is_reused"),
    [
        (refusing("nothing"), True, True),
        (refusing("logprobs"), False, True),
        (lambda _: completion("2"), False, True),
        (refusing("nothing"), False, False),
        (capped, False, False),
        (refusing("max_tokens"), True, False),
    ],
)
def test_answers_cached_without_their_settings_are_reused_if_those_were_the_same(
    server, tmp_path, answer, had_logprobs, is_reused
):
    server.answer = lambda _: completion("0")
    grades(server, list("abcd"))
    remove(tmp_path / "cache")
    tokens = [["0", [["0", math.log(1)]]]] if had_logprobs else []
    for request in server.requests:
        name = hashlib.sha256(json.dumps([server.url, "m", 8, request["messages"]]).encode()).hexdigest()
        write_json(
            tmp_path / "cache" / "llm_judge" / name[:2] / f"{name[2:]}.json", {"text": "0", "tokens": tokens}
        )
    server.answer = answer
    server.requests.clear()
    # One call learns what the server accepts.
    assert grades(server, list("abcd")).count(0) == (3 if is_reused else 0)
    assert len(set(map(reply_in, server.requests))) == (1 if is_reused else 4)


@pytest.mark.parametrize("thought", [None, "<think>\nLet me see"])
def test_a_judge_that_only_thinks_is_stopped_after_three_calls(server, thought):
    def answer(request):
        if request["max_tokens"] > 50:
            return completion("1")
        return 200, {"choices": [{"finish_reason": "length", "message": {"content": thought}}]}

    server.answer = answer
    with pytest.raises(UserError, match=r"metrics\.llm_judge\.max_tokens is 8") as error:
        grades(server, list("abcdef"))
    assert repr(thought or "") in str(error.value) and len(server.requests) == 3
    assert grades(server, list("abcdef"), max_tokens=100) == [1] * 6


def test_a_judge_is_stopped_for_giving_no_grades_but_not_for_missing_many(server):
    with pytest.raises(UserError, match=r"no grade.*'word 0'"):
        grades(server, [f"word {number}" for number in range(60)])
    assert len(server.requests) == 20
    replies = [*(f"word {number}" for number in range(30)), "1", "1 = borderline", "2"]
    assert grades(server, replies * 2)[-4:] == [None, 1, 1, 2]


def test_the_judge_sees_grounding_as_background_however_long_the_context(server):
    server.answer = lambda _: completion("1")
    turns = [("system", "Be a baker."), ("user", "Hello."), ("assistant", "Welcome."), ("user", "Any rye?")]
    row = Prediction("0:4", "en-en", [text for _, text in turns], "", "Yes.", False)
    row.messages = [{"role": role, "content": text} for role, text in turns]
    LlmJudge(LlmJudgeOptions(server.url, "m", context_turns=2)).values(Replies([row]))
    expected = 'Context:\nBackground (not spoken): "Be a baker."\nB: "Welcome."\nA: "Any rye?"\n\n'
    assert expected in server.requests[0]["messages"][0]["content"]
