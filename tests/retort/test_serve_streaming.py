"""Streamed text is never taken back: it is a prefix of the whole reply, whichever tokens follow."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from datamodules.tokens.chat_format import causal_tokenizer
from retort.run.opening import open_run
from retort.serving.streaming import before_possible_stop, before_stop, settled_text
from tests.datamodules.test_chat_templates import TEMPLATES

TEXT = "Héllo , it's 你好 🙂 ok\n\u00a0fine"


@pytest.fixture(params=["byte fallback", "byte level", "header"])
def tokenizer(request, small_run, causal_folders):
    if request.param == "byte fallback":
        return open_run(small_run.path).tokenizer
    pretrained = AutoTokenizer.from_pretrained(causal_folders["llama"])
    if request.param == "header":
        pretrained.chat_template = TEMPLATES["channels"]
    return causal_tokenizer(pretrained, [TEXT], trim=False, will_train=True)


def test_settled_text_starts_the_whole_reply(tokenizer):
    (ids,), rng = tokenizer.encode([TEXT]), random.Random(0)
    assert settled_text(tokenizer, ids) == tokenizer.decode([ids])[0] == TEXT
    for _ in range(150):
        # Insert stray tokens, as a sampling model does. They may split a character or come before a header.
        reply = list(ids)
        for _ in range(3):
            reply.insert(rng.randrange(len(reply)), rng.choice([*ids, tokenizer.layout.pad]))
        (whole,) = tokenizer.decode([reply])
        assert all(whole.startswith(settled_text(tokenizer, reply[:end])) for end in range(len(reply) + 1))


@given(st.text("ab", max_size=8), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_a_reply_ends_where_reading_it_letter_by_letter_first_meets_a_stop(text, stops):
    starts = [text[:end] for end in range(len(text) + 1)]
    read = next((start for start in starts if start.endswith(tuple(stops))), text)
    expected = min([read, *(read.removesuffix(stop) for stop in stops)], key=len)
    assert before_stop(text, stops) == expected
    assert all(expected.startswith(before_possible_stop(start, stops)) for start in starts)
