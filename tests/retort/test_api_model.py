"""`model=api`, through the real client, against a local stand-in for a server and against `retort serve`."""

import io
import json
import logging
import os
import re
import signal
import threading
from collections import Counter

import pytest
import yaml

from datamodules.queries import Query
from evaluation.predictions import read_predictions
from retort.config.overrides import parse_overrides
from retort.launch.planning import evaluation_job, training_job
from retort.run.opening import open_run
from retort.run.results import Results
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.marks import for_release
from tests.processes import Process
from tests.retort.made_up_metrics import report_text
from tests.retort.real_runs import ROOT, contexts, copy_of, eval_here, replies, resume_here, run_here
from tests.retort.servers import serving
from tests.retort.small_studies import results, study_file, study_here
from tests.retort.test_llm_judge import KEY, completion, failure, server  # noqa: F401
from tests.retort.test_manual import exit_code

# ruff: noqa: F811


def echo(request):
    """Reply with the last message in capitals, so that a reply shows which context it answers."""
    return completion(request["messages"][-1]["content"].upper())


def ending(content, finish_reason):
    return 200, {"choices": [{"finish_reason": finish_reason, "message": {"content": content}}]}


def api_settings(url, run_dir, *settings):
    server = ["model=api", f"model.url={url}", "model.id=m", "model.retries=0"]
    return [*server, "data.tasks=en-en", "data.limit=3", f"run_dir={run_dir}", *settings]


def api_run(url, run_dir, *settings):
    return run_here(training_job(parse_overrides(api_settings(url, run_dir, *settings)), "", None, None))


@pytest.fixture
def run(server, tmp_path, without_report):
    server.answer = echo
    run = api_run(server.url, tmp_path / "run")
    server.requests.clear()
    return run


def test_a_run_trains_nothing_sends_each_context_once_and_stores_no_key(server, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    said_before_calls = []
    server.answer = lambda request: said_before_calls.append(caplog.text) or echo(request)
    run = api_run(server.url, tmp_path / "run", "decode.max_tokens=9")
    rows = read_predictions(run.predictions("model"))
    assert [row.prediction for row in rows] == [row.context[-1].upper() for row in rows]
    sent = [json.dumps(request.pop("messages")) for request in server.requests]
    assert sorted(sent) == sorted({json.dumps(row.messages) for row in rows})
    expected = {"model": "m", "temperature": 0, "max_tokens": 9, "key": f"Bearer {KEY}"}
    assert server.requests == [expected] * len(sent)
    assert f"Making {len(sent)} calls to m at {server.url}." in said_before_calls[0]

    assert "fit" not in run.read_record()["stages"] and not run.best_checkpoint.exists()
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert "it may have seen the test set" in report_text(run)
    records = Results(open_run(run.path)).records
    assert "pretraining" in [warning.kind for warning in records["model"].warnings]
    assert not records["copy"].knows_labels  # as the served model does not


def test_roles_grounding_and_the_instruction_go_as_messages(run, server):
    turns = {"system": "Be a baker.", "assistant": "Hello.", "tool": "{rye: 2}", "user": "Any rye?"}
    grounding, *context = turns.values()
    query = Query("en-de", tuple(context), grounding, roles=tuple(turns)[1:])

    def sent(**options):
        config = yaml.safe_load(run.config.read_text())
        run.config.write_text(yaml.safe_dump(config | {"model": config["model"] | options}))
        TrainedRun(run.path, "model.instruction=Reply in {language}, as {you} like.").answer([query])
        return [tuple(message.values()) for message in server.requests[-1]["messages"]]

    prompt = "Reply in German, as {you} like.\n\nBe a baker."
    assert sent() == [("system", prompt), ("assistant", "Hello."), ("user", "{rye: 2}"), ("user", "Any rye?")]
    alternating = [("user", prompt), ("assistant", "Hello."), ("user", "{rye: 2}\n\nAny rye?")]
    assert sent(alternate_roles=True) == alternating
    assert sent(alternate_roles=False, context_turns=1) == [("system", prompt), ("user", "Any rye?")]


def test_exemplars_go_first_and_a_reranker_chooses_among_seeded_samples(server, tmp_path, without_report):
    def answer(request):
        if "top_k" in request:
            return failure(400, "Unrecognized request argument supplied: top_k")
        # Of three samples, the first is the odd one out, so MBR must not choose it.
        return completion("a rare reply" if request.get("seed", 0) < 1000 else "the usual words")

    server.answer = answer
    settings = ["exemplars=similar", "rerank=mbr", "rerank.candidates=3", "data.test_examples=4"]
    run = api_run(server.url, tmp_path / "run", *settings)
    assert replies(run, "model+exemplars") == ["a rare reply"] * 4
    assert replies(run, "model+exemplars+mbr") == ["the usual words"] * 4
    for row in read_predictions(run.predictions("model+exemplars")):
        exchanges = [(*one["context"], one["response"]) for one in reversed(row.evidence["exemplars"])]
        shots = [
            {"role": role, "content": text}
            for exchange in exchanges
            for role, text in zip(("user", "assistant"), exchange, strict=True)
        ]
        asked = [one for one in server.requests if one["messages"] == shots + row.messages]
        assert len(shots) == 4 and len({one.get("seed") for one in asked}) == 1 + 3
    notes = Results(open_run(run.path)).notes
    assert "model+mbr: The server did not apply these settings: logprobs, top_k." in notes


def test_another_seed_costs_calls_only_when_sampling_and_new_weights_always_do(run, server):
    def calls(*settings):
        server.requests.clear()
        TrainedRun(run.path, *settings).reply(contexts(run)[:1])
        return len(server.requests)

    assert calls("decode.seed=1") == 0
    assert [calls("decode=sample", f"decode.seed={seed}") for seed in (0, 1, 0)] == [1, 1, 0]
    config = yaml.safe_load(run.config.read_text())
    config["model"]["revision"] = "retrained"
    run.config.write_text(yaml.safe_dump(config, sort_keys=False))
    assert calls() == 1


def test_candidates_have_the_servers_probabilities_and_survive_a_refused_seed(run, server):
    def answer(request):
        if "seed" in request:
            return failure(422, "Extra inputs are not permitted: seed")
        status, body = completion(f"reply {len(server.requests)}")
        token = {"token": "a", "logprob": len(server.requests) - 10, "top_logprobs": []}
        body["choices"][0]["logprobs"] = {"content": [token, token]}
        return status, body

    server.answer = answer
    (candidates,) = TrainedRun(run.path, "model.concurrency=1").candidates([["Hi"]], 2)
    assert [(one.text, one.log_probability) for one in candidates] == [("reply 3", -14), ("reply 2", -16)]


def test_an_error_that_quotes_one_dialogue_changes_no_other_call(run, server):
    server.answer = lambda request: (
        failure(400, "Filtered: I have a temperature") if "I have" in str(request) else echo(request)
    )
    trained = TrainedRun(run.path)
    with pytest.raises(UserError, match="Filtered"):
        trained.reply([["I have a temperature"]])
    assert trained.reply([["hi"]]) == ["HI"] and server.requests[-1]["temperature"] == 0


FAILED_CALLS = [
    failure(400, "The prompt is too long"),
    failure(500, "Out of memory"),
    (200, {"choices": []}),
    ending(None, "stop"),
    ending("Half a", "content_filter"),
    ending("", "length"),
    ending("<think>\nLet me see", "length"),
]


def test_a_failed_call_is_an_error_but_an_empty_reply_is_a_reply(run, server):
    trained = TrainedRun(run.path)
    for number, failed in enumerate(FAILED_CALLS):
        server.answer = lambda request, failed=failed: failed if "bad" in str(request) else echo(request)
        with pytest.raises(UserError, match=r"gave no reply to 1 of 2 contexts|failed: .*Out of memory"):
            trained.reply([["good"], [f"bad {number}"]])
    for number, (text, reply) in enumerate({"": "", "<think>Hm.</think>\nYes \ud83d": "Yes ?"}.items()):
        server.answer = lambda _, text=text: ending(text, "stop")
        assert trained.reply([[str(number)]]) == [reply]


def test_a_refused_context_stops_a_run_until_the_user_names_a_stand_in(server, tmp_path, without_report):
    def answer(request):
        return failure(400, "Too long") if len(request["messages"]) > 2 else ending("Well, I", "length")

    server.answer = answer
    with pytest.raises(UserError, match=r"such as \d+:3\..*Too long.*model\.fallback_reply"):
        api_run(server.url, tmp_path / "run")
    server.requests.clear()
    run = api_run(server.url, tmp_path / "run", "resume=true", "model.fallback_reply=Sorry.")
    assert all(len(request["messages"]) > 2 for request in server.requests)
    assert replies(run) == ["Sorry." if len(context) > 2 else "Well, I" for context in contexts(run)]
    notes, counts = " ".join(Results(open_run(run.path)).notes), Counter(replies(run))
    assert f"{counts['Sorry.']} of {counts.total()} replies are model.fallback_reply" in notes
    assert f"{counts['Well, I']} of {counts.total()} replies were truncated at 64 tokens" in notes
    assert TrainedRun(run.path).reply([["A", "context", "alone"]]) == ["Sorry."]


def test_a_model_that_never_replies_costs_three_calls(run, server):
    server.answer = lambda _: ending(None, "length")
    with pytest.raises(UserError, match=r"decode\.max_tokens"):
        TrainedRun(run.path).reply([[str(number)] for number in range(30)])
    assert len(server.requests) == 3


def test_a_fallback_reply_covers_refused_trial_calls_but_not_a_silent_server(
    server, tmp_path, without_report
):
    server.answer = echo
    run = api_run(server.url, tmp_path / "run", "model.fallback_reply=Sorry.")
    trained, chats = TrainedRun(run.path), [[f"n{number}"] for number in range(60)]
    server.answer = lambda request: (
        failure(400, "Filtered") if "0'" in str(request["messages"]) else echo(request)
    )
    assert trained.reply(chats) == [f"N{number}" if number % 10 else "Sorry." for number in range(60)]
    server.answer = lambda _: failure(400, "No such role")
    server.requests.clear()
    with pytest.raises(UserError, match=r"gave no reply.*No such role"):
        trained.reply([["Other", *chat] for chat in chats])
    assert len(server.requests) == 20


def test_a_killed_run_repeats_no_answered_call(server, tmp_path, without_report):
    answered, is_stuck, is_killed = [], threading.Event(), threading.Event()

    def answer(request):
        if len(answered) == 5 and not is_killed.is_set():
            is_stuck.set()
            is_killed.wait(60)
            return failure(500, "Too late")
        answered.append(json.dumps(request["messages"]))
        return echo(request)

    server.answer = answer
    with Process(
        "retort", "train", *api_settings(server.url, tmp_path / "run", "model.concurrency=1")
    ) as job:
        job.wait_until(is_stuck.is_set)
        os.killpg(job.pid, signal.SIGKILL)
        job.wait()
    is_killed.set()
    settings = {"resume": "true", "run_dir": str(tmp_path / "run"), "model.concurrency": "4"}
    run = run_here(training_job(settings, "", None, None))
    assert replies(run) == [context[-1].upper() for context in contexts(run)]
    assert len(answered) == len(set(answered)) == len(set(map(tuple, contexts(run)))) > 5


def test_the_manuals_study_plans_its_calls_and_notices_another_model(server, tmp_path):
    page = (ROOT / "docs" / "llm-baseline.md").read_text()
    content = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    content["settings"] |= {"data": "demo", "data.limit": 3, "data.test_examples": 4, "model.url": server.url}

    def study(model_id, *words, **settings):
        content["settings"] |= {"model.id": model_id} | settings
        return study_here(study_file(tmp_path, **content), tmp_path / "out", *words)

    server.answer = echo
    plan, _ = study("m", "--plan")
    assert "up to 4 calls" in str(plan["rows"]["Zero-shot"]) and not server.requests
    assert len(study("m")[1]) == 4 and len(server.requests) == 8  # the two seeds share their calls
    assert {("en-en", "all", row, "bleu2") for row in ("Zero-shot", "Few-shot")} < set(
        results(tmp_path / "out")
    )
    assert study("m", **{"model.timeout": 5})[1] == []
    assert "model.id" in study("another", "--plan")[0]["rows"]["Few-shot"]["changed"]


def test_chat_and_generate_call_the_server_of_the_users_run(run, tmp_path, monkeypatch, capsys):
    (tmp_path / "contexts.txt").write_text("one\ntwo __eou__ three\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("four\n"))
    capsys.readouterr()
    assert exit_code(["generate", str(run.path), str(tmp_path / "contexts.txt")]) == 0
    assert capsys.readouterr().out == "ONE\nTHREE\n"
    assert exit_code(["chat", str(run.path)]) == 0 and "Bot: FOUR" in capsys.readouterr().out
    with pytest.raises(UserError, match="calls a server and holds no model"):
        evaluation_job(run.path, {}, "")


def test_a_received_run_calls_no_server_until_the_user_gives_its_url(run, server, tmp_path):
    received = copy_of(run, tmp_path / "received")
    for opening in (
        lambda: TrainedRun(received.path),
        lambda: TrainedRun(received.path, config_dir=tmp_path),
        lambda: resume_here(received),
        lambda: training_job({}, "", None, received.config),
    ):
        with pytest.raises(UserError, match=f"If you trust it, add model.url={server.url}$"):
            opening()
    # A config that arrives in place of the user's is not trusted either.
    run.config.write_text(run.config.read_text().replace(server.url, f"{server.url}/other"))
    with pytest.raises(UserError, match="If you trust it"):
        TrainedRun(run.path)
    assert not server.requests
    assert TrainedRun(received.path, f"model.url={server.url}").reply([["hi"]]) == ["HI"]


def test_a_received_run_cannot_name_a_server_in_another_section(small_run, server, tmp_path):
    received = copy_of(small_run, tmp_path / "received")
    system = {"_target_": "retort.pipeline.systems.api.ApiModel", "url": server.url, "id": "m"}
    config = yaml.safe_load(received.config.read_text())
    received.config.write_text(yaml.safe_dump(config | {"systems": {"other": system}}))
    with pytest.raises(UserError, match=r"systems\.other cannot call a server"):
        run_here(evaluation_job(received.path, {"run_dir": str(tmp_path / "again")}, ""))
    assert not server.requests


def test_a_redirect_is_not_followed(run, server, monkeypatch):
    handler, end_headers = server.RequestHandlerClass, server.RequestHandlerClass.end_headers

    def with_location(self):
        self.send_header("Location", f"{server.url}/elsewhere")
        end_headers(self)

    monkeypatch.setattr(handler, "end_headers", with_location)
    server.answer = lambda _: failure(307, "Moved")
    with pytest.raises(UserError, match="307"):
        TrainedRun(run.path).reply([["hi"]])
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.url=null", r"Set model\.url"),
        ("knn=tuned", "Set knn=none"),
        (f"model.url=http://me:{KEY}@127.0.0.1/v1", r"^model\.url must hold no password"),
        ("decode=beam", r"decode\.beams must be 1 with model=api"),
        pytest.param("rerank=mmi", "needs a backward model", marks=pytest.mark.release),
    ],
)
def test_settings_that_cannot_work_are_refused_before_any_call(server, tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        api_run(server.url, tmp_path / "run", setting)
    assert not server.requests


@pytest.mark.parametrize("decoding", ["decode=greedy", *for_release("decode=sample")])
def test_against_retort_serve_it_reproduces_the_runs_scores(learned_run, tmp_path, without_report, decoding):
    served = learned_run
    if decoding != "decode=greedy":
        served = eval_here(learned_run.path, tmp_path / "sampling", decoding)
    with serving(served.path) as url:
        settings = [f"model.id={served.path.name}", "data.limit=12", "decode.max_tokens=8", decoding]
        run = api_run(f"{url}/v1", tmp_path / "api", *settings)
    assert replies(run) == replies(served, "knn") != replies(served, "model")
    expected = read_json(served.metrics)["systems"]["knn"]["en-en"]
    for subset, scores in read_json(run.metrics)["systems"]["model"]["en-en"].items():
        assert "bleu4" in scores and scores == {name: expected[subset][name] for name in scores}
