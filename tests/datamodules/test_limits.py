"""Limits that follow the data, and what becomes of text that is past them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.dialogue import Dialogue
from datamodules.examples import Examples
from datamodules.queries import examples_of, queries_of
from datamodules.settings import DataSettings, Limits, Task, Views
from datamodules.tokens.causal_encoding import encode_split
from datamodules.tokens.limits import MaxLengths, fit_limits, limits_for
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.backbones.backbone import Shape
from lightning_modules.backbones.starting_point import starting_tokenizer
from tests.small_models import small_model_settings

TASK = Task("en", "en")
NULL = DataSettings(labels=False)
SHORT = Dialogue({"en": ("Is it the one?", "It is the one.")})


def words(count):
    return " ".join(["the"] * count)


@pytest.fixture(scope="module", params=["scratch", "gpt2", "llama"])
def tokenizer(request, causal_folders):
    settings = small_model_settings(causal_folders.get(request.param))
    made = starting_tokenizer(settings, ["en"], [*SHORT.texts("en"), words(9)] * 2)
    return made.with_layout(language_tags={}, positions=1024)


def cut(*dialogues):
    return Examples.cut(dialogues, [TASK], "all")


def whole(split):
    return split.batch(np.arange(len(split.examples))).forward


def test_limits_hold_the_training_split_and_are_saved(tokenizer, tmp_path):
    long = Dialogue({"en": ("Go on.", words(200), "And?", words(190))}, grounding=words(40))
    examples = cut(long, *[SHORT] * 300)
    fit_limits(tokenizer, examples, NULL).save(tmp_path)
    fitted = DialogueTokenizer.load(tmp_path)
    split = encode_split(examples, fitted, NULL)
    assert not split.lost_turns().any() and not split.cut_responses().any()
    assert fitted.decode(whole(split).target.rows()[1:2]) == [words(200)]
    assert 200 < fitted.layout.limits.reply == fitted.layout.limits.utterance <= 256


def test_one_huge_turn_sets_no_limit_and_gets_no_false_end(tokenizer):
    examples = cut(Dialogue({"en": ("Go on.", words(1_250_000), "Stop.")}), *[SHORT] * 3)
    fitted, eos = fit_limits(tokenizer, examples, NULL), tokenizer.layout.eos
    assert fitted.layout.limits == Limits(source=512 if fitted.layout.causal else 256)
    split = encode_split(examples, fitted, NULL)
    assert split.cut_responses().tolist() == [True, False, False, False, False]
    first, *others = whole(split).target.rows()
    assert first == fitted.encode([words(200)])[0][:128] and all(ids[-1] == eos for ids in others)
    closed = whole(encode_split(examples, fitted.with_layout(legacy_truncation=True), NULL)).target.rows()[0]
    assert closed == [*first[:-1], eos]


@pytest.mark.parametrize("grounding", ["It is me.", "It is me. " * 50])
def test_the_grounding_stays_when_a_context_loses_turns(tokenizer, grounding):
    texts = tuple(f"Is it the one, {number}?" for number in range(40))
    settings = replace(NULL, source_tokens=150, utterance_tokens=90)
    split = encode_split(cut(Dialogue({"en": texts}, grounding=grounding)), tokenizer, settings)
    forward = whole(split)
    for row, source in enumerate(tokenizer.decode(forward.source.rows()[1:]), start=1):
        assert source.index("It is me.") < source.index(texts[row - 1])
        assert (texts[0] not in source) == split.lost_turns()[row]
    lengths = forward.source.lengths.numpy() + forward.prefix.shape[1] * tokenizer.layout.causal
    assert (
        split.lost_turns()[-1]
        and (lengths <= split.lengths()[:, 0]).all()
        and split.lengths()[:, 0].max() <= 150
    )


def test_queries_give_the_ids_of_their_examples(tokenizer):
    texts = tuple(f"Is it {words(number)}?" for number in range(9))
    roles = ("assistant", "user", "user", "assistant", "tool", "assistant", "system", "al", "assistant")
    dialogues = [
        Dialogue({"en": texts}, 2, (1, 0, 3) * 3, roles=speakers, grounding=grounding)
        for speakers in (None, roles)
        for grounding in (None, "It is me.")
    ]
    examples, settings = cut(*dialogues), replace(NULL, labels=True, source_tokens=100, utterance_tokens=20)
    asked = examples_of(queries_of(examples, range(len(examples)), ["topic", "act"]), TASK)
    direct, again = (whole(encode_split(one, tokenizer, settings)) for one in (examples, asked))
    assert again.source.rows() == direct.source.rows() and again.prefix.equal(direct.prefix)


@given(
    st.sampled_from([None, 128, 512, 1024, 32768]),
    st.booleans(),
    st.builds(
        MaxLengths, st.integers(2, 4096), st.integers(2, 4096), st.integers(2, 20_000), st.integers(5, 40)
    ),
)
def test_fitted_limits_suit_every_method(positions, causal, longest):
    limits, shape = limits_for(NULL, positions, causal, longest), Shape(not causal, positions, 1, False)
    data = NULL.within(limits)
    shape.require_room(data, Views(backward=not causal, dialogue=not causal))
    shape.require_room_for_reply("the reply", limits.reply, data)
    assert limits.source >= limits.utterance + longest.overhead
    assert limits.utterance >= min(longest.text, (positions or 10_000) // 2 - 1 - longest.overhead)
