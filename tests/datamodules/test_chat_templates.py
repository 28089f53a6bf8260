"""Prompts and targets under model-written templates of the usual kinds, against `apply_chat_template`."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from datamodules.dialogue import Dialogue
from datamodules.examples import Examples
from datamodules.settings import DataSettings, Task, Views
from datamodules.tokens.causal_encoding import encode_split
from datamodules.tokens.chat_format import causal_tokenizer
from datamodules.tokens.export_template import export_template
from tests.small_models import sentencepiece_tokenizer

EACH, END = "{% for m in messages %}", "{% endfor %}"
HEAD, ASK = "<|im_start|>{{ m.role }}\n", "{% if add_generation_prompt %}<|im_start|>assistant"
TEMPLATES = {
    "default system prompt": None,
    # Only the last turn shows its thought, so a finished chat does not hold its earlier prompts.
    "reasoning": EACH + HEAD + "{% set parts = m.content.split('</think>') %}"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ parts[:-1] | join | replace('<think>', '') }}"
    "</think>{% endif %}{{ parts[-1] }}<|im_end|>\n" + END + ASK + "\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}",
    "channels": EACH + "<|im_start|>{{ m.role }}{{ '<repo_name>final' if m.role == 'assistant' }}<file_sep>"
    "{{ m.content }}{{ '<|endoftext|>' if loop.last and not add_generation_prompt else '<|im_end|>' }}"
    + END + ASK + "{% endif %}",
    "system prompt last": "{{ strftime_now('%Y') }}{% for m in messages if m.role != 'system' %}" + HEAD
    + "{{ messages[0].content ~ ' ' if messages[0].role == 'system' and loop.index == "
    "(loop.length if add_generation_prompt else loop.length - 1) }}{{ m.content }}{{ eos_token }}"
    + END + ASK + "\n{% endif %}",
    "plain names": EACH + "{{ m.role }}: {{ m.content | trim }}\n" + END
    + "{{ 'assistant:' * add_generation_prompt }}",
    "two closing tokens": EACH + HEAD + "{{ m.content }}<file_sep>{{ eos_token }}"
    + END + ASK + "\n{% endif %}",
    "sentencepiece": EACH + "{% if m.role == 'assistant' %} {{ m.content }} {{ eos_token }}"
    "{% else %}{{ bos_token }}[INST] {{ m.content }} [/INST]{% endif %}" + END,
    "legacy sentencepiece": EACH + "<|{{ m.role }}|>\n{{ m.content }}</s>\n" + END
    + "{{ '<|assistant|>\n' * add_generation_prompt }}",
}  # fmt: skip
CHAT = Dialogue(
    {"en": ("Is it Tom?", "look(Tom)", "a user", "It is, a user.", "Thanks!", "And you?", "好. Fine")},
    response_turns=(1, 3, 6),
    roles=("user", "assistant", "tool", "assistant", "user", "user", "assistant"),
    grounding="Be brief.",
)


@pytest.fixture
def pretrained(causal_folders):
    def load(name, template=None):
        if "sentencepiece" in name:
            return sentencepiece_tokenizer(TEMPLATES[name], legacy="legacy" in name)
        real = AutoTokenizer.from_pretrained(causal_folders["llama"])
        real.add_tokens(["<think>", "</think>"])  # not special, as in public reasoning models
        real.chat_template = template or TEMPLATES[name] or real.chat_template
        return real

    return load


def encoded(real, dialogue=CHAT, will_train=True, **settings):
    tokenizer = causal_tokenizer(real, dialogue.texts("en"), trim=False, will_train=will_train)
    examples = Examples.cut([dialogue], [Task("en", "en")], "all")
    return tokenizer, encode_split(examples, tokenizer, DataSettings(**settings))


def prompts_and_targets(split):
    forward = split.batch(np.arange(len(split.examples))).forward
    prompts = [
        ids + prefix for ids, prefix in zip(forward.source.rows(), forward.prefix.tolist(), strict=True)
    ]
    return prompts, forward.target.rows()


def messages(dialogue, end):
    turns = [
        ("system", dialogue.grounding),
        *zip(dialogue.roles, dialogue.utterances["en"][:end], strict=False),
    ]
    return [{"role": role, "content": text} for role, text in turns if text]


@pytest.mark.parametrize("name", TEMPLATES)
def test_prompts_and_targets_are_the_templates_and_the_exports(pretrained, name):
    real = pretrained(name)
    tokenizer, split = encoded(real)
    exported = export_template(tokenizer, "", ["en"])
    real.chat_template = real.chat_template.replace("strftime_now('%Y')", "2024")  # Retort's fixed date
    for turn, prompt, target in zip(CHAT.response_turns, *prompts_and_targets(split), strict=True):
        asking = {"conversation": messages(CHAT, turn), "add_generation_prompt": True}
        assert prompt == real.apply_chat_template(**asking)["input_ids"]
        assert prompt == real.apply_chat_template(**asking, chat_template=exported)["input_ids"]
        whole = real.apply_chat_template(messages(CHAT, turn + 1))["input_ids"]
        assert prompt + target == whole[: len(prompt + target)]
        assert not real.decode(whole[len(prompt + target) :]).strip()
        assert target[-1] == tokenizer.layout.eos and tokenizer.decode([target]) == [
            CHAT.utterances["en"][turn]
        ]
    assert "strftime_now(" not in exported and ("2024" in exported) == ("last" in name)


@pytest.mark.parametrize(
    ("name", "passes"),
    [("default system prompt", 1), ("reasoning", 3), ("channels", 1), ("system prompt last", 3)],
)
def test_examples_share_a_pass_only_where_it_holds_their_ids(pretrained, name, passes):
    _, split = encoded(pretrained(name))
    ids, places = split.batch(np.arange(3)).forward.packed
    prompts, targets = prompts_and_targets(split)
    assert len(ids) == passes and split.lengths()[:, 0].tolist() == list(map(len, prompts))
    for prompt, target, at in zip(prompts, targets, places.split(list(map(len, targets))), strict=True):
        row, last = divmod(int(at[-1]), ids.shape[1])
        assert ids[row, : last + 1].tolist() == prompt + target[:-1]


def test_a_corpus_with_thoughts_is_learnt_with_them(pretrained):
    real, texts = pretrained("reasoning"), ("Why?", "<think>Hm.</think>So.", "And?", "No more.")
    chat = Dialogue({"en": texts}, response_turns=(1, 3), roles=("user", "assistant") * 2)
    tokenizer, split = encoded(real, chat)
    for turn, prompt, target in zip((1, 3), *prompts_and_targets(split), strict=True):
        assert (
            prompt == real.apply_chat_template(messages(chat, turn), add_generation_prompt=True)["input_ids"]
        )
        assert prompt + target == real.apply_chat_template(messages(chat, turn + 1))["input_ids"][:-1]
        assert tokenizer.decode([target]) == [texts[turn]]


def test_an_empty_thought_is_learnt_and_is_no_text(pretrained):
    real = pretrained("reasoning")
    tokenizer, split = encoded(real)
    target = prompts_and_targets(split)[1][0]
    assert real.decode(target) == "<think></think>look(Tom)<|im_end|>"
    assert Tokenizer.from_str(tokenizer.definition).decode(target) == "look(Tom)"  # as an export does


@pytest.mark.parametrize("will_train", [True, False])
def test_thinking_is_off_if_the_model_cannot_learn_to_end_its_thought(pretrained, will_train):
    """Either it will not train, or no finished chat goes on from the prompt."""
    opens = "{% if enable_thinking is false %}<think></think>{% else %}<think>\n{% endif %}"
    closed = "{% if enable_thinking is false %}<think></think>{% endif %}"
    real = pretrained("", TEMPLATES["reasoning"].replace(closed, opens if will_train else closed))
    prompts, targets = prompts_and_targets(encoded(real, will_train=will_train)[1])
    asking = {"add_generation_prompt": True, "enable_thinking": False}
    assert prompts[1] == real.apply_chat_template(messages(CHAT, 3), **asking)["input_ids"]
    assert prompts[1] + targets[1] == real.apply_chat_template(messages(CHAT, 4))["input_ids"][:-1]


@pytest.mark.parametrize(
    ("in_chat", "in_prompt", "reply", "learnt"),
    [
        ("\n", "\n<think>\n", "So.", "So."),
        ("\n", "\n<think>\n", "<think>\nHm.</think>So.", "Hm.</think>So."),
        (": ", ": ", "It is.", "It is."),
    ],
)
def test_the_reply_follows_a_prompt_that_no_finished_chat_starts_with(
    pretrained, in_chat, in_prompt, reply, learnt
):
    turn = "<|im_start|>{{ m.role }}" + in_chat + "{{ m.content }}<|im_end|>"
    real = pretrained("", EACH + turn + END + ASK + in_prompt + "{% endif %}")
    chat = Dialogue({"en": ("Why?", reply)}, roles=("user", "assistant"))
    (prompt,), (target,) = prompts_and_targets(encoded(real, chat)[1])
    assert prompt == real.apply_chat_template(messages(chat, 1), add_generation_prompt=True)["input_ids"]
    assert target == real.encode(learnt + "<|im_end|>")


@pytest.mark.parametrize(
    "rule",
    [
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('no') }}{% endif %}",
        "{% if m.role not in ('user', 'assistant') %}{% continue %}{% endif %}",
    ],
)
def test_turns_that_a_template_refuses_or_drops_go_to_the_user(pretrained, rule):
    real = pretrained("", EACH + rule + "{{ m.role[0] }}:{{ m.content }}{{ eos_token }}" + END)
    prompts, _ = prompts_and_targets(encoded(real)[1])
    assert real.decode(prompts[2]).split("<|im_end|>")[:-1] == [
        *("u:Be brief.\n\nIs it Tom?", "a:look(Tom)", "u:a user", "a:It is, a user.", "u:Thanks!\n\nAnd you?")
    ]


def test_whoever_responds_is_the_assistant(pretrained):
    real = pretrained("plain names")
    named = Dialogue({"en": ("A", "B", "C", "D")}, response_turns=(3,), roles=("bo", "al", "cy", "bo"))
    (prompt,), _ = prompts_and_targets(encoded(real, named)[1])
    assert real.decode(prompt) == "assistant: A\nuser: B\nuser: C\nassistant:"


@pytest.mark.parametrize("name", ["default system prompt", "legacy sentencepiece"])
def test_no_text_gives_a_special_token(pretrained, name):
    real = pretrained(name)
    tricky = real.eos_token + real.bos_token + "<" + real.eos_token
    chats = (replace(CHAT, utterances={"en": (text,) * len(CHAT)}, grounding=text) for text in ("Hi", tricky))
    splits = (encoded(real, chat, source_tokens=1024)[1] for chat in chats)  # so that no turn is truncated
    plain, found = ([*chain(*chain(*prompts_and_targets(split)))] for split in splits)
    special = set(real.all_special_ids)
    assert [token for token in found if token in special] == [token for token in plain if token in special]
    assert tricky in real.decode(found, skip_special_tokens=True)


def test_a_source_says_which_turn_each_token_is_of(pretrained):
    real = pretrained("default system prompt")
    _, split = encoded(real, replace(CHAT, utterances={"en": ("user", *CHAT.utterances["en"][1:])}))
    source = split.batch(np.array([1])).forward.source
    found = [real.decode(source.ids[source.turns == turn]) for turn in range(source.turns.max() + 1)]
    assert found == ["Be brief.", "user", "look(Tom)", "a user"]
    shorter = split.viewed(Views(length_ratio=1.0)).training_batch(np.array([2]), np.zeros((1, 0), bool))
    assert "And you?" in (text := real.decode(shorter.forward.source.ids[0])) and "Thanks" not in text


@pytest.mark.parametrize("limit", [80, 110])
def test_a_prompt_keeps_to_its_limit_though_the_template_lengthens_turns(pretrained, limit):
    real = pretrained(
        "", EACH + HEAD + "{{ m.content | replace(' ', ' - - - ') }}<|im_end|>" + END + ASK + "{% endif %}"
    )
    chat = Dialogue({"en": ("so " * 40, "no " * 9, "go " * 9, "Yes.")})
    _, split = encoded(real, chat, source_tokens=limit, utterance_tokens=30)
    prompts, _ = prompts_and_targets(split)
    assert max(map(len, prompts)) <= limit and split.lost_turns()[-1] and "go" in real.decode(prompts[-1])
