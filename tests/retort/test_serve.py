"""`retort serve` gives the official `openai` client the replies of `retort generate`."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial

import openai
import pytest

from retort.cli import main
from retort.run.system import Wrapper
from retort.serving.models import name_models
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.terminal import unescape_controls, visible
from tests.marks import for_release
from tests.retort.real_runs import ROOT, code_blocks, contexts, replies, train_here
from tests.retort.servers import as_messages, ask, client_of, server_process, serving_here

MBR = ["rerank=mbr", "rerank.candidates=3"]


@pytest.fixture
def generate(capsys):
    def printed_replies(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            main(["generate", *map(str, words)])
        return list(map(unescape_controls, capsys.readouterr().out.split("\n")[:-1]))

    return printed_replies


@pytest.fixture(scope="module")
def client(learned_run):
    systems = {name: TrainedRun(learned_run.path, system=name) for name in ("knn", "random")}
    with serving_here(**systems, mbr=TrainedRun(learned_run.path, *MBR)) as (_, client):
        yield client


def at_once(client, model, some_contexts, **options):
    """Ask for all replies together. Every other one is streamed, and each seed is its context's position."""

    def reply(position):
        return ask(client, model, some_contexts[position], position % 2 == 1, seed=position, **options)

    with ThreadPoolExecutor(len(some_contexts)) as clients:
        return list(clients.map(reply, range(len(some_contexts))))


def test_the_command_gives_generates_replies_streamed_or_not_and_alone_or_16_at_once(learned_run, generate):
    run, name, sixteen = learned_run.path, learned_run.path.name, contexts(learned_run)[:16]
    expected = generate(run, learned_run.predictions("knn"))[:16]
    assert len(set(expected)) > 3 and expected != replies(learned_run)[:16]
    with server_process(run, f"{run}:model") as (process, address), client_of(address) as client:
        assert process.output.endswith(f"Serving {name}, {name}:model at {address}\n")
        assert [model.id for model in client.models.list()] == [name, f"{name}:model"]
        for stream in (False, True):
            assert [ask(client, name, context, stream) for context in sixteen[:4]] == expected[:4]
            with ThreadPoolExecutor(16) as clients:
                assert list(clients.map(partial(ask, client, name, stream=stream), sixteen)) == expected
        assert at_once(client, f"{name}:model", sixteen) == replies(learned_run)[:16]
        os.kill(process.pid, signal.SIGINT)
        stopped = process.wait()
    assert stopped.returncode == 130 and "Traceback" not in stopped.stderr


@pytest.mark.parametrize(
    ("model", "options", "settings"),
    [
        ("knn", {"temperature": 1.5, "top_p": 0.95}, ["decode.temperature=1.5", "decode.top_p=0.95"]),
        ("mbr", {"temperature": 2, "max_tokens": 5}, [*MBR, "decode.temperature=2", "decode.max_tokens=5"]),
        ("mbr", {"temperature": 0}, MBR),
    ],
)
def test_a_requests_options_are_generates_settings(client, learned_run, generate, model, options, settings):
    expected = generate(learned_run.path, learned_run.predictions("knn"), *settings)[:8]
    assert at_once(client, model, contexts(learned_run)[:8], **options) == expected
    assert expected != replies(learned_run, "knn")[:8]


@pytest.mark.parametrize("setting", ["decode.beams=3", *for_release("exemplars=similar", "decode=sample")])
def test_other_ways_of_decoding_give_generates_replies(learned_run, generate, setting):
    expected = generate(learned_run.path, learned_run.predictions("knn"), setting)[:8]
    with serving_here(run=TrainedRun(learned_run.path, setting)) as (_, client):
        assert at_once(client, "run", contexts(learned_run)[:8]) == expected


@pytest.mark.release
def test_a_causal_model_gives_generates_replies(causal_folder, tmp_path, generate, without_report):
    run = train_here(tmp_path / "run", "model=gpt", f"model.pretrained={causal_folder}", "knn.weight=0.1")
    expected = generate(run.path, run.predictions("knn"), "decode.max_tokens=24")[:16]
    with serving_here(run=TrainedRun(run.path)) as (_, client):
        served = at_once(client, "run", contexts(run)[:16], max_tokens=24)
    assert list(map(visible, served)) == list(map(visible, expected))  # `generate` prints a line break as \n
    assert len(set(expected)) > 8


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(client, learned_run):
    same = contexts(learned_run)[:1] * 6
    for model in ("knn", "random"):
        alone = [ask(client, model, same[0], seed=seed, temperature=2) for seed in range(6)]
        assert at_once(client, model, same, temperature=2) == alone and len(set(alone)) > 2
    assert len({ask(client, "knn", same[0], temperature=2) for _ in range(4)}) > 1


def test_messages_are_read_as_generate_reads_them(client, learned_run, generate, tmp_path):
    first, second, *_ = max(contexts(learned_run), key=len)
    chats = [
        [("system", first), ("developer", "Be brief."), ("user", second)],
        [("user", first), ("assistant", ""), ("user", f" {second}\ud83d")],
        [("assistant", first), ("user", second), ("assistant", first)],
    ]
    records = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    # A sample is sensitive to every token of its context.
    expected = generate(learned_run.path, tmp_path / "chats.jsonl", "decode.temperature=2")
    for seed, record in enumerate(records):
        body = json.dumps(record | {"model": "knn", "seed": seed, "temperature": 2}).encode()
        answer = client.post("/chat/completions", content=body, cast_to=object)
        assert answer["choices"][0]["message"]["content"] == expected[seed]


def test_usage_and_finish_reason_describe_the_reply(client, learned_run):
    trained = TrainedRun(learned_run.path, "decode.max_tokens=60")
    (query,) = trained.queries(contexts(learned_run)[:1])
    (whole,) = trained.answer([query])
    prompt_tokens = trained.system.batch_of([query]).forward.source.count
    request = partial(client.chat.completions.create, model="knn", messages=query.messages)
    for limit, tokens, reason in ((2, 2, "length"), (60, len(whole.ids), "stop")):
        answer = request(max_completion_tokens=limit)
        *_, last, usage = request(max_tokens=limit, stream=True, stream_options={"include_usage": True})
        assert answer.choices[0].finish_reason == last.choices[0].finish_reason == reason
        assert answer.usage == usage.usage and usage.choices == []
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (prompt_tokens, tokens)


@pytest.mark.parametrize("model", ["knn", "mbr"])
def test_a_reply_ends_before_a_stop_sequence(client, learned_run, model):
    context = contexts(learned_run)[0]
    whole = ask(client, model, context, seed=0)
    stop = whole[len(whole) // 2 - 2 :][:5]
    for stream in (False, True):
        assert ask(client, model, context, stream, seed=0, stop=stop) == whole.partition(stop)[0] != ""
        assert ask(client, model, context, stream, seed=0, stop=[whole[-3:] + "never"]) == whole


def test_the_evidence_is_that_of_explain(client, learned_run):
    context = contexts(learned_run)[2]
    expected = [asdict(token) for token in TrainedRun(learned_run.path).explain(context).tokens]
    request = partial(client.chat.completions.create, model="knn", messages=as_messages(context))
    *_, last_chunk = request(stream=True, extra_body={"evidence": True})
    for answer in (request(extra_body={"evidence": True}), last_chunk):
        assert answer.choices[0].evidence == {"tokens": expected}
    assert any(token["origins"] for token in expected) and "evidence" not in request().to_json()


def test_an_export_is_served_like_its_run(client, learned_run, tmp_path):
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(learned_run.path), str(tmp_path / "export"), "--knn"])
    request = {"model": "knn", "messages": as_messages(contexts(learned_run)[2])}
    with serving_here(knn=TrainedRun(tmp_path / "export")) as (_, export_client):
        from_run, from_export = (
            server.chat.completions.create(**request, extra_body={"evidence": True}).choices[0]
            for server in (client, export_client)
        )
    assert from_export == from_run and from_run.evidence["tokens"]


class Shouting(Wrapper):
    def candidates(self, queries, n):
        return [[replace(best, text=best.text.upper())] for best, *_ in super().candidates(queries, n)]


class Forgetful(Wrapper):
    def rewrite(self, query):
        return type(query)(query.task, query.context[-1:])


@pytest.mark.parametrize(("wrapper", "is_streamed"), [(Shouting, False), (Forgetful, True)])
def test_a_wrapper_streams_only_if_it_leaves_the_reply_alone(learned_run, wrapper, is_streamed):
    trained, outer, context = TrainedRun(learned_run.path), wrapper(), contexts(learned_run)[2]
    outer.inner, outer.name, trained.system = trained.system, "knn+idea", outer
    with serving_here(run=trained) as (_, client):
        chunks = client.chat.completions.create(model="run", messages=as_messages(context), stream=True)
        pieces = [piece for chunk in chunks if (piece := chunk.choices[0].delta.content)]
    assert ["".join(pieces)] == trained.reply([context]) and (len(pieces) > 1) == is_streamed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 2}, "n is not supported"),
        ({"frequency_penalty": 0.5}, "frequency_penalty is not supported"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 5000}, "max_tokens must be at most"),
        ({"stop": list("abcde")}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": as_messages(["Hi"]) * 1001}, "at most 1000"),
        ({"messages": as_messages([" "])}, "at least one message with text"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
        ({"extra_body": {"task": "zh-en"}}, "task must be one of en-en"),
        ({"extra_body": {"act": "question"}}, "without labels"),
    ],
)
def test_a_bad_request_gets_an_error_that_names_the_field(client, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.chat.completions.create(**{"model": "knn", "messages": as_messages(["Hi"])} | options)


def test_neutral_and_extreme_options_are_accepted(client):
    neutral = {"n": 1, "presence_penalty": 0, "stop": None, "user": "someone", "top_p": 1, "seed": -(10**30)}
    assert ask(client, "knn", ["Hi"], temperature=1e-40, **neutral) == ask(client, "knn", ["Hi"])


def test_the_manuals_example_prints_a_reply(client, learned_run, capsys):
    (example,) = code_blocks(ROOT / "docs" / "serving.md")
    names = {}
    before, url, after = example.partition("http://127.0.0.1:8000/v1")
    assert url  # otherwise the example would call a server that this test did not start
    exec(f"{before}{client.base_url}{after}".replace("scratch", "knn"), names)
    (expected,) = TrainedRun(learned_run.path).reply([[names["messages"][0]["content"]]])
    assert capsys.readouterr().out == f"{expected}\n"


def test_an_unknown_model_is_not_found(client):
    assert client.models.retrieve("knn").tasks == ["en-en"]
    with pytest.raises(openai.NotFoundError, match="The models are knn, random, mbr"):
        ask(client, "gpt", ["Hi"])


def test_models_are_named_after_their_folders(tmp_path):
    (tmp_path / "12:30").mkdir()
    assert name_models(["runs/a/", "runs/a:knn+mbr", f"{tmp_path}/12:30"]) == {
        "a": ("runs/a/", None),
        "a:knn+mbr": ("runs/a", "knn+mbr"),
        "12:30": (f"{tmp_path}/12:30", None),
    }
    assert list(name_models(["runs/a/seed=0", "runs/b/seed=0"])) == ["a/seed=0", "b/seed=0"]
    with pytest.raises(UserError, match="a is named twice"):
        name_models(["runs/a", "./runs/a"])
