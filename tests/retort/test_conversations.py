"""The stages of `conversations=self` and `conversations=partner`: openings, turns, partners and resuming."""

import json
import os
import shutil
import signal
from dataclasses import replace

import pytest
import yaml

from datamodules.audit.audited import LOST_DATA_NOTE
from evaluation.conversations.conversation import read_conversations
from retort.config.composition import compose_config
from retort.config.overrides import parse_overrides
from retort.launch.locking import undo_claim
from retort.launch.planning import evaluation_job, training_job
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.run.score_record import ScoreRecord
from retort.trained import TrainedRun
from retort_core.errors import UserError
from tests.processes import Process
from tests.retort.real_runs import (
    ROOT,
    SMALL,
    copy_of,
    eval_here,
    manuals_ideas,
    resume_here,
    retort,
    run_here,
    train_here,
)
from tests.retort.test_llm_judge import completion, failure, server  # noqa: F401
from tests.retort.test_manual import commands, exit_code

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("without_report")

BASELINES = ("copy", "parrot", "random", "constant")
QUICK = ["knn=none", "data.test_examples=2"]
TWO_RANKS = ["trainer=ddp_cpu", "trainer.devices=2", "decode.batch_size=2"]


def held(folder, system="model"):
    return read_conversations(folder.conversations(system))


def texts(conversation):
    return [message["content"] for message in conversation.messages]


def transcripts(folder):
    return {path.stem: path.read_text() for path in folder.conversations("model").parent.glob("*.jsonl")}


def notes(folder):
    return " ".join(ScoreRecord.read(folder.score_record("model")).notes)


def served(server, section="conversations.partner"):
    """The settings of a model on the stand-in server. Its id is its section's name."""
    return [f"{section}.url={server.url}", f"{section}.id={section}", f"{section}.retries=0"]


def api_job(server, run_dir, *settings):
    """A run that trains nothing, and whose replies come from the stand-in server."""
    words = [
        "model=api",
        *served(server, "model"),
        "data.tasks=en-en",
        "data.limit=6",
        "data.test_examples=1",
    ]
    return training_job(parse_overrides([*words, f"run_dir={run_dir}", *settings]), "", None, None)


def counting(request):
    return completion(f"{request['model']} {len(request['messages'])}")


def sent_to(server, model):
    chats = (request["messages"] for request in server.requests if request["model"] == model)
    return [[tuple(message.values()) for message in chat] for chat in chats]


def test_self_chat_continues_novel_dialogues_as_a_chat_with_one_at_a_time_would(learned_run, tmp_path):
    settings = [
        "conversations=self",
        "conversations.count=3",
        "conversations.turns=3",
        "data.test_examples=2",
    ]
    folder = eval_here(learned_run.path, tmp_path, *settings)
    corpus = open_run(folder.path).corpus
    ids = [conversation.id for conversation in held(folder)]
    assert len(set(ids)) == 3 and corpus.in_subset("test", "novel")[list(map(int, ids))].all()
    dialogues = [list(corpus.splits["test"][int(number)].utterances["en"]) for number in ids]
    for system in ("model", "knn", "copy", "parrot", "constant"):
        trained, expected = TrainedRun(folder.path, system=system), [turns[:2] for turns in dialogues]
        for turns in expected * 3:
            turns += trained.reply([turns])
        assert list(map(texts, held(folder, system))) == expected, system
    assert len({reply for conversation in held(folder, "knn") for reply in conversation.replies}) > 1
    assert all(len(set(conversation.replies)) > 1 for conversation in held(folder, "random"))
    assert list(map(texts, held(folder, "people"))) == [turns[:5] for turns in dialogues]
    roles = ["assistant", "user", "assistant", "user", "assistant"]
    assert [message["role"] for message in held(folder)[0].messages] == roles


@pytest.fixture(scope="module")
def sampling(learned_run, shared_folder):
    """Settings in which the model samples and its partner is a run with kNN, and their transcripts."""
    settings = [*QUICK, "decode=sample", "conversations=partner", f"conversations.partner={learned_run.path}"]
    settings += ["conversations.count=3", "conversations.turns=3"]
    folder = shared_folder("sampled-conversations", lambda path: eval_here(learned_run.path, path, *settings))
    return settings, transcripts(RunFolder(folder))


def test_a_partner_replies_with_its_own_settings_between_the_systems_turns(learned_run, sampling):
    partner = TrainedRun(learned_run.path)
    assert sampling[1].keys() == {"model", "people", *BASELINES}
    for line in sampling[1]["model"].splitlines():
        turns = [message["content"] for message in json.loads(line)["messages"]]
        assert len(turns) == 2 + 3 + 2 and len(set(turns[2::2])) > 1
        assert turns[3::2] == partner.reply([turns[:3], turns[:5]])


@pytest.mark.parametrize(
    ("devices", "killed_in"),
    [
        # Two ranks write all of the model's conversations, and the first turns of `copy`'s.
        (TWO_RANKS, "copy"),
        pytest.param(TWO_RANKS, "model", marks=pytest.mark.release),
        pytest.param([], "model", marks=pytest.mark.release),
    ],
)
def test_two_ranks_a_kill_and_a_resume_with_other_batches_give_the_same_transcripts(
    learned_run, sampling, tmp_path, devices, killed_in
):
    (settings, expected), folder = sampling, RunFolder(tmp_path / "run")
    with Process(
        "retort", "eval", learned_run.path, *settings, *devices, f"run_dir={folder.path}"
    ) as process:
        process.wait_until(folder.conversations(killed_in).exists)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert f"converse {killed_in}" not in folder.read_record()["stages"]
    resuming = ["resume=true", f"run_dir={folder.path}", "trainer=default", "decode.batch_size=1"]
    run_here(training_job(parse_overrides(resuming), "", None, None))
    assert transcripts(folder) == expected


@pytest.mark.release
def test_an_export_is_the_same_partner_as_its_run(learned_run, sampling, tmp_path):
    settings, expected = sampling
    assert retort("export", learned_run.path, tmp_path / "export", "--knn").returncode == 0
    exported = f"conversations.partner={tmp_path / 'export'}"
    assert transcripts(eval_here(learned_run.path, tmp_path / "run", *settings, exported)) == expected


@pytest.mark.release
def test_a_run_for_both_directions_is_its_own_cross_lingual_partner(tmp_path):
    trained = train_here(tmp_path / "run", *QUICK, "data.tasks=zh-en,en-zh")
    settings = ["conversations=partner", f"conversations.partner={trained.path}", "conversations.turns=2"]
    folder = eval_here(trained.path, tmp_path / "talk", *settings, "conversations.count=2")
    dialogues, partner = open_run(folder.path).corpus.splits["test"], TrainedRun(trained.path)
    assert [conversation.task for conversation in held(folder, "copy")] == ["zh-en"] * 2 + ["en-zh"] * 2
    for conversation in held(folder, "copy"):
        reads, writes = conversation.task.split("-")
        context = [*dialogues[int(conversation.id)].utterances[writes][:2], conversation.replies[0]]
        assert [texts(conversation)[3]] == partner.reply([context], task=f"{writes}-{reads}")


def test_a_failing_partner_loses_no_turn_and_none_is_asked_for_again(server, tmp_path, monkeypatch):
    def down_at_its_second_turn(request):
        is_down = request["model"] != "model" and len(request["messages"]) > 3
        return failure(500, "Down") if is_down else counting(request)

    settings = ["conversations=partner", *served(server), "conversations.count=2", "conversations.turns=3"]
    job, folder = api_job(server, tmp_path / "run", *settings), RunFolder(tmp_path / "run")
    server.answer = down_at_its_second_turn
    with pytest.raises(UserError, match=r"The partner failed.*Down.*resume=true"):
        run_here(job)
    undo_claim(job, folder)  # as the command does after an error
    turns = ["model 2", "conversations.partner 3", "model 4", "conversations.partner 5", "model 6"]
    assert [texts(conversation)[2:] for conversation in held(folder)] == [turns[:3]] * 2

    server.answer, server.requests[:] = counting, []
    shutil.rmtree(tmp_path / "cache" / "api")  # so that only the saved conversations can spare a call
    changed = copy_of(folder, tmp_path / "changed")
    resume_here(folder)
    assert [texts(conversation)[2:] for conversation in held(folder)] == [turns] * 2
    assert [len(chat) for chat in sent_to(server, "model")] == [6, 6]

    # With another partner, the saved turns are outdated.
    words = ["resume=true", f"run_dir={changed.path}", *served(server, "model"), *served(server)]
    run_here(training_job(parse_overrides([*words, "conversations.partner.id=other"]), "", None, None))
    assert held(changed)[0].messages[3]["content"] == "other 3"
    assert open_run(changed.path).result("converse model") != open_run(folder.path).result("converse model")


def test_repeating_a_failed_eval_with_a_longer_timeout_keeps_its_work(small_run, server, tmp_path):
    settings = [
        *QUICK,
        "conversations=partner",
        *served(server),
        "conversations.count=1",
        "conversations.turns=2",
    ]
    server.answer = lambda _: failure(500, "Down")
    with pytest.raises(UserError, match="The partner failed"):
        eval_here(small_run.path, tmp_path / "run", *settings)
    path = RunFolder(tmp_path / "run").conversations("model")
    saved = json.loads(path.read_text())
    saved["messages"][2]["content"] = "A turn that the model would not write again"
    path.write_text(json.dumps(saved))
    server.answer = lambda _: failure(400, "Refused")
    with pytest.raises(
        UserError, match=r"ends with .*write again.*set conversations\.partner\.fallback_reply"
    ):
        eval_here(small_run.path, tmp_path / "run", *settings, "conversations.partner.timeout=99")
    assert sent_to(server, "conversations.partner")[-1][-1] == ("user", saved["messages"][2]["content"])

    folder = eval_here(small_run.path, tmp_path / "run", *settings, "conversations.partner.fallback_reply=Hm")
    assert texts(held(folder)[0])[3] == "Hm"
    warnings = ScoreRecord.read(folder.score_record("model")).warnings
    assert "In conversations, conversations.partner.fallback_reply replaced 1 of" in str(warnings)
    assert "fallback_reply replaced" in notes(folder)


CHATS = [
    [("system", "Be a baker."), ("user", "Any rye?"), ("tool", "{rye: 2}")],
    [("user", "Any cake?"), ("assistant", "No.")],
]


def openings_file(folder):
    lines = ({"messages": [{"role": role, "content": text} for role, text in chat]} for chat in CHATS)
    (folder / "openings.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return f"conversations.openings={folder / 'openings.jsonl'}"


@pytest.mark.parametrize("other_side", ["self", "partner"])
def test_the_other_side_sees_swapped_roles_and_only_self_chat_keeps_the_persona(server, tmp_path, other_side):
    server.answer = lambda _: completion("Yes.")
    settings = [f"conversations={other_side}", openings_file(tmp_path), "conversations.turns=2"]
    partner = served(server) if other_side == "partner" else []
    folder = run_here(api_job(server, tmp_path / "run", *settings, *partner, "model.fallback_reply=No."))
    chats = sent_to(server, "conversations.partner" if partner else "model")
    persona = [] if partner else [("system", "Be a baker.")]
    assert [*persona, ("assistant", "Any rye?"), ("user", "Yes.")] in chats
    assert [("assistant", "Any cake?"), ("user", "No.")] in chats
    assert [*CHATS[1], ("user", "Yes.")] in sent_to(server, "model")
    assert [conversation.replies for conversation in held(folder)] == [["Yes.", "Yes."]] * 2
    assert "people" not in transcripts(folder)
    if not partner:  # the parrot says the text of `fallback_reply`, although the server has refused nothing
        assert held(folder, "parrot")[1].replies == ["No.", "No."]
        assert "fallback_reply replaced" not in notes(folder)


def test_a_failure_before_any_turn_is_saved_does_not_advise_a_resume(server, tmp_path):
    server.answer = lambda request: counting(request) if request["model"] == "model" else failure(500, "Down")
    settings = ["conversations=partner", *served(server), openings_file(tmp_path)]
    with pytest.raises(UserError, match="The partner failed") as raised:
        run_here(api_job(server, tmp_path / "run", *settings))
    assert "resume" not in str(raised.value)


GREETER = """
from dataclasses import dataclass
from pathlib import Path

from lightning_modules.inference.reranker import Candidate
from retort.run.system import System


@dataclass
class Options:
    file: str = ""


class Greeter(System):
    def __init__(self, options: Options):
        self.options = options

    def load(self):
        self.greeting = Path(self.options.file).read_text()

    def candidates(self, queries, n):
        return [[Candidate(f"{self.greeting} {len(query.context)}")] for query in queries]
"""


def test_a_users_systems_converse_and_an_edit_of_a_partners_file_counts(learned_run, tmp_path):
    sizes, greeting = ["conversations.count=2", "conversations.turns=2"], tmp_path / "greeting.txt"
    greeting.write_text("Hi")
    with manuals_ideas(tmp_path) as ideas:
        (ideas / "greeter.py").write_text(GREETER)
        config = {"greeter": {"_target_": "greeter.Greeter", "file": str(greeting)}}
        (ideas / "systems" / "greeter.yaml").write_text(yaml.safe_dump(config))
        settings = [*QUICK, "systems=hint,greeter", "conversations=self", *sizes]
        partner = eval_here(learned_run.path, tmp_path / "partner", *settings, config_dir=ideas)
        assert [conversation.replies for conversation in held(partner, "greeter")] == [["Hi 2", "Hi 3"]] * 2
        hinted = TrainedRun(partner.path, system="model+hint", config_dir=ideas)
        for turns in map(texts, held(partner, "model+hint")):
            assert turns[2:] == hinted.reply([turns[:2], turns[:3]])

        settings = [*QUICK, "conversations=partner", f"conversations.partner={partner.path}", *sizes]
        settings.append("conversations.partner.system=greeter")
        folder = eval_here(learned_run.path, tmp_path / "run", *settings, config_dir=ideas)
        assert texts(held(folder)[0])[3] == "Hi 3"
        greeting.write_text("Hello")
        assert texts(held(resume_here(folder))[0])[3] == "Hello 3"


def test_a_partner_with_lost_ancestors_gets_a_caveat_and_a_reversed_one_is_refused(
    small_run, server, tmp_path
):
    partner, server.answer = copy_of(small_run, tmp_path / "partner"), counting
    replace(open_run(partner.path).stored_corpus, notes=[LOST_DATA_NOTE]).save(partner.corpus)
    settings = ["conversations=partner", f"conversations.partner={partner.path}", "conversations.turns=1"]
    settings.append("conversations.partner.system=model")
    folder = run_here(api_job(server, tmp_path / "run", *settings))
    assert "The partner's training data is unknown" in notes(folder)

    config = yaml.safe_load(partner.config.read_text())
    partner.config.write_text(yaml.safe_dump(config | {"data": config["data"] | {"turns": "reversed"}}))
    with pytest.raises(UserError, match="writes backwards"):
        run_here(api_job(server, tmp_path / "reversed", *settings))


def test_each_side_of_a_cross_lingual_task_reads_the_opening_in_its_language(server, tmp_path):
    server.answer = counting
    settings = ["data.tasks=zh-en", "conversations=partner", *served(server), "conversations.count=1"]
    settings += ["conversations.turns=2", "conversations.partner.instruction=Speak {language}."]
    folder = run_here(api_job(server, tmp_path / "run", *settings))
    (conversation,), (people,) = held(folder), held(folder, "people")
    dialogue = open_run(folder.path).corpus.splits["test"][int(conversation.id)].utterances
    english, chinese = dialogue["en"], dialogue["zh"]
    assert [text for _, text in sent_to(server, "conversations.partner")[0]] == [
        *("Speak Chinese.", *english[:2], "model 2")
    ]
    assert texts(conversation) == [*chinese[:2], "model 2", "conversations.partner 4", "model 4"]
    assert texts(people)[:4] == [*chinese[:2], english[2], chinese[3]]


def test_a_validation_run_opens_with_validation_dialogues_one_for_each_group(server, tmp_path):
    def chat(split, number):
        words = [f"{split}{number}{turn}" for turn in "abcd"]
        roles = ["user", "assistant"] * 2
        messages = [{"role": role, "content": word} for role, word in zip(roles, words, strict=True)]
        return json.dumps({"messages": messages, "topic_id": f"{split}{number // 2}"})

    (tmp_path / "data").mkdir()
    for split in ("train", "valid", "test"):
        (tmp_path / "data" / f"{split}.jsonl").write_text("\n".join(chat(split, n) for n in range(6)))
    server.answer = counting
    data = ["data=custom", f"data.root={tmp_path / 'data'}", "data.group_column=topic_id"]
    settings = [*data, "data.evaluate_on=valid", "conversations=self", "conversations.turns=1"]
    conversations = held(run_here(api_job(server, tmp_path / "run", *settings)))
    assert [int(conversation.id) // 2 for conversation in conversations] == [0, 1, 2]
    for conversation in conversations:  # the opening has three turns, so that the system is the assistant
        assert texts(conversation) == [*(f"valid{conversation.id}{turn}" for turn in "abc"), "model 3"]


def test_a_partners_training_data_gives_no_opening_and_a_changed_partner_counts(small_run, tmp_path):
    corpus = open_run(small_run.path).corpus
    novel = corpus.in_subset("test", "novel").nonzero()[0].tolist()
    (tmp_path / "data").mkdir()
    splits = {"train": [corpus.splits["test"][novel[0]]], "valid": corpus.splits["valid"][:1]}
    for split, (dialogue,) in (splits | {"test": splits["valid"]}).items():
        (tmp_path / "data" / f"{split}.txt").write_text(" __eou__ ".join(dialogue.utterances["en"]))
    data = ["data=custom", f"data.root={tmp_path / 'data'}"]
    partner = train_here(tmp_path / "partner", *data, *QUICK, "trainer.max_steps=1")
    settings = ["conversations=partner", f"conversations.partner={partner.path}", "conversations.turns=2"]
    folder = eval_here(small_run.path, tmp_path / "run", *QUICK, *settings)
    # The demo's dialogues are so alike that a few more count as paraphrases of the partner's one.
    assert set() < {int(conversation.id) for conversation in held(folder)} <= set(novel[1:])

    before, identity = transcripts(folder), open_run(folder.path).result("converse model")
    config = yaml.safe_load(partner.config.read_text())
    partner.config.write_text(yaml.safe_dump(config | {"decode": config["decode"] | {"max_tokens": 1}}))
    resume_here(folder)
    assert open_run(folder.path).result("converse model") != identity
    assert transcripts(folder)["parrot"] != before["parrot"]


@pytest.mark.release
@pytest.mark.parametrize("add_ons", [["exemplars=similar"], ["rerank=mbr", "rerank.candidates=2"]])
def test_a_chat_model_goes_on_past_its_context_limit(causal_folder, tmp_path, add_ons):
    model = [
        "model=gpt",
        f"model.pretrained={causal_folder}",
        "data.source_tokens=80",
        "data.utterance_tokens=16",
    ]
    folder = train_here(tmp_path, *model, *QUICK, *add_ons, "conversations=self", "conversations.turns=16")
    trained = TrainedRun(folder.path, system="model")
    for conversation in held(folder)[:2]:
        turns = texts(conversation)
        assert turns[2:] == trained.reply([turns[:length] for length in range(2, 18)])
    assert len(transcripts(folder)) == 2 + len(BASELINES) + 1


@pytest.mark.release
def test_an_empty_reply_is_a_turn_like_any_other(causal_folder, server, tmp_path):
    server.answer = lambda _: completion("")
    settings = ["conversations=partner", *served(server), "conversations.count=2", "conversations.turns=3"]
    folder = train_here(tmp_path / "run", "model=gpt", f"model.pretrained={causal_folder}", *QUICK, *settings)
    assert [texts(conversation)[3::2] for conversation in held(folder)] == [["", ""]] * 2
    assert [conversation.replies[1:] for conversation in held(folder, "parrot")] == [["", ""]] * 2


@pytest.mark.release
def test_the_manuals_commands_run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("retort.launch.queue.run_jobs", lambda jobs, _=1: run_here(*jobs) and 0)
    server.answer = counting
    for _, command, *words in commands(ROOT / "docs" / "conversations.md"):
        if command in ("train", "eval", "compare"):
            local = [word.replace("http://localhost:8080/v1", server.url) for word in words]
            assert exit_code([command, *local, *(SMALL if command == "train" else ())]) == 0
    assert len(list(tmp_path.glob("runs/*/conversations/knn.jsonl"))) == 3
    assert sent_to(server, "qwen")[0][0] == ("system", "Make small talk in English, one sentence at a time.")


def test_a_received_run_calls_its_partners_server_only_if_the_user_names_it(small_run, server, tmp_path):
    received = copy_of(small_run, tmp_path / "received")
    config = yaml.safe_load(received.config.read_text())
    config["conversations"] = {"name": "partner", "partner": {"url": server.url, "id": "m"}}
    received.config.write_text(yaml.safe_dump(config))
    resuming = {"resume": "true", "run_dir": str(received.path)}
    for make_job in (
        lambda overrides: evaluation_job(received.path, overrides, ""),
        lambda overrides: training_job(resuming | overrides, "", None, None),
        lambda overrides: training_job(overrides, "", None, received.config),
    ):
        with pytest.raises(UserError, match=f"If you trust it, add conversations.partner.url={server.url}"):
            make_job({})
        assert make_job({"conversations.partner.url": server.url}).values["conversations"]["partner"]["url"]
        assert not make_job({"conversations": "none"}).values["conversations"]["partner"]["url"]
    assert TrainedRun(received.path, system="parrot").reply([["Hello"]]) == ["Hello"]  # calls no partner


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("conversations.count=5", "Add conversations=self"),
        ("conversations=self conversations.partner=runs/a", "need conversations=partner"),
        ("conversations=partner", "needs either a run or a server"),
        (
            "conversations=partner conversations.partner=a conversations.partner.id=m",
            "either a run or a server",
        ),
        ("conversations=self conversations.turns=501", "from 1 to 500"),
        ("conversations=self conversations.partner.ulr=a", "Did you mean conversations.partner.url"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        compose_config(parse_overrides(settings.split()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("conversations=self data.tasks=en-en,zh-en", "partner for en-zh. To leave out this task"),
        ("conversations=self conversations.tasks=de-de", "conversations.tasks must be one of en-en"),
        ("conversations=self conversations.openings=absent.txt", "conversations.openings: .*absent.txt"),
        ("conversations=partner conversations.partner=absent", "conversations.partner: .*not a run folder"),
        ("conversations=partner conversations.partner={run} data.tasks=de-en", "en-de, but .* for en-en"),
        ("conversations=partner conversations.partner={run} conversations.partner.system=x", "one of model"),
    ],
)
def test_a_run_that_could_not_converse_stops_before_any_stage(small_run, server, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        run_here(api_job(server, tmp_path / "run", *settings.format(run=small_run.path).split()))
    assert RunFolder(tmp_path / "run").read_record()["stages"] == {}
