"""An export replies as its run does, through nothing but `transformers`."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from retort.commands.exporting import export_run
from retort.trained import TrainedRun
from retort_core.text import closed_up
from tests.retort.real_runs import code_blocks, contexts, train_here
from tests.small_models import save_small_model, sentencepiece_tokenizer

pytestmark = pytest.mark.usefixtures("without_report")

UNTRAINED = ["model=gpt", "trainer.max_steps=0", "knn=none", "data.limit=3"]
CHATS = [["I ’ m here , Tom ."], ["Tea ( green ) ?", "Yes , please ."], ["Hi", "It ' s $ 5 !", "Why\nnot ?"]]
# As a reasoning model's: the last reply opens with a header, and earlier ones do not.
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ ' final:' * loop.last }} {{ m.content }}</s>"
    "{% else %}<s>[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)


def messages(context):
    roles = [("user", "assistant")[distance % 2] for distance in reversed(range(len(context)))]
    return [{"role": role, "content": text} for role, text in zip(roles, context, strict=True)]


def plain_replies(folder, chats, **arguments):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    found = []
    for chat in chats:
        inputs = tokenizer.apply_chat_template(
            messages(chat), add_generation_prompt=True, return_tensors="pt", **arguments
        )
        ids = model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"])
        found.append(
            tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
        )
    return found


def card_reply(folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = {}
    exec(code_blocks(folder / "README.md")[0], names)
    return names["reply"]


@pytest.fixture(scope="module")
def tokenised(tmp_path_factory):
    """A corpus with spaces before its punctuation, as DailyDialog has."""
    path = tmp_path_factory.mktemp("corpus") / "chats.jsonl"
    path.write_text(
        "".join(json.dumps([f"It ’ s {n} , Tom .", f"Is it {n + 1} ?"]) + "\n" for n in range(20))
    )
    return ["data=custom", f"data.root={path}"]


@pytest.fixture(scope="module")
def closing(causal_folders, tokenised, tmp_path_factory):
    folder = tmp_path_factory.mktemp("closing")
    run = train_here(folder / "run", *UNTRAINED, *tokenised, f"model.pretrained={causal_folders['llama']}")
    export_run(run.path, folder / "plain")
    return run, folder / "plain", AutoTokenizer.from_pretrained(folder / "plain")


def test_spaces_are_closed_up_as_in_the_run(closing, monkeypatch):
    run, folder, _ = closing
    expected = TrainedRun(run.path).reply(CHATS)
    assert plain_replies(folder, CHATS) == expected and len(set(expected)) == len(CHATS)
    reply = card_reply(folder, monkeypatch)
    assert [reply(chat, "en") for chat in CHATS] == expected


@given(
    st.lists(st.sampled_from([*"  ''’’.,($)%_1éI", "s", "LL", "am", "clock", " ’ t", "it ' s"]), max_size=14)
)
def test_the_template_closes_up_any_text_as_retort_does(closing, parts):
    text = "".join(parts).strip()
    written = closing[2].apply_chat_template(messages([text]), tokenize=False, add_generation_prompt=True)
    assert written.endswith(f"user\n{closed_up(text)}<|im_end|>\n<|im_start|>assistant\n")


def test_a_whole_chat_ends_as_under_the_base_models_template(closing, causal_folders):
    base = AutoTokenizer.from_pretrained(causal_folders["llama"])
    chat = [*messages(["Hi"]), {"role": "assistant", "content": "Hello."}]
    for turns in (chat, chat[:1], chat[:1] * 2):
        assert closing[2].apply_chat_template(turns, tokenize=False) == base.apply_chat_template(
            turns, tokenize=False
        )


def sentencepiece_model(folder):
    tokenizer = sentencepiece_tokenizer(TEMPLATE, legacy=False)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.release
def test_sentencepiece_keeps_its_spaces(tmp_path, monkeypatch):
    base = sentencepiece_model(tmp_path / "base")
    run = train_here(tmp_path / "run", *UNTRAINED, "data.labels=false", f"model.pretrained={base}")
    differences = export_run(run.path, tmp_path / "plain")
    expected, reply = TrainedRun(run.path).reply(CHATS), card_reply(tmp_path / "plain", monkeypatch)
    assert plain_replies(tmp_path / "plain", CHATS) == expected == [reply(chat, "en") for chat in CHATS]
    assert len(differences) == 2 and "Long contexts" in differences[0] and "'final:'" in differences[1]


def test_labels_and_tags_are_in_the_template_and_stay_out_of_a_further_runs_prompts(causal_folders, tmp_path):
    settings = [*UNTRAINED, "data.tasks=en-en,en-de", "data.limit=2", "trainer.max_steps=1"]
    settings.append("data.label_dropout=0")  # so that the default labels are not the unknown ones
    run = train_here(tmp_path / "run", *settings, f"model.pretrained={causal_folders['gpt2']}")
    export_run(run.path, tmp_path / "plain")
    trained, labels = TrainedRun(run.path), "<topic:work><act:question><emotion:none>"
    chosen = {"task": "en-de", "topic": "work", "act": "question", "emotion": "none"}
    assert plain_replies(tmp_path / "plain", CHATS) == trained.reply(CHATS, task="en-en")
    assert plain_replies(tmp_path / "plain", CHATS, language="de", labels=labels) == trained.reply(
        CHATS, **chosen
    )
    again = train_here(
        tmp_path / "again", *settings, "trainer.max_steps=0", f"model.pretrained={tmp_path / 'plain'}"
    )
    assert TrainedRun(again.path).reply(CHATS, **chosen) == trained.reply(CHATS, **chosen)


@pytest.mark.parametrize("family", ["gpt2", pytest.param("bart", marks=pytest.mark.release)])
def test_repetition_rules_spare_the_prompt_or_are_named(causal_folders, tmp_path, monkeypatch, family):
    model = [*UNTRAINED, f"model.pretrained={causal_folders['gpt2']}", "decode.beams=2"]
    if family == "bart":  # whose decoder starts with its end token
        base = save_small_model("bart", tmp_path / "base")
        model = [f"model.pretrained={base}", "knn=none", "data.limit=3", "trainer.max_steps=0"]
    rules = ["decode.repetition_penalty=3", "decode.no_repeat_ngram=1", "data.labels=false"]
    run = train_here(tmp_path / "run", *model, *rules)
    differences = export_run(run.path, tmp_path / "plain")
    reply, chats = card_reply(tmp_path / "plain", monkeypatch), contexts(run)[:6]
    assert [reply(chat, "en") for chat in chats] == TrainedRun(run.path).reply(chats)
    assert "decode.repetition_penalty=3" in differences[0] in (tmp_path / "plain" / "README.md").read_text()
