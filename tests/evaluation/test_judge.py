"""A judge's training data and its language model. `tests/retort/test_measure.py` trains whole judges."""

from itertools import islice
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BloomConfig

from evaluation.judge import likelihood
from evaluation.judge.contrasts import TRUE, UNUSED, WRONG, ContrastiveBatches, TaskDialogue
from evaluation.judge.likelihood import LikelihoodGain
from evaluation.judge.wording import normalised_text, repetition
from retort_core.errors import UserError
from tests.small_models import demo_corpus


def task_dialogue(contexts, responses=None):
    return TaskDialogue(contexts.split(), (responses or contexts).split(), range(1, len(contexts.split())))


@pytest.mark.parametrize(
    ("task_dialogues", "context", "expected"),
    [
        (
            [task_dialogue("hi tea? yes good"), task_dialogue("sure? yes")],
            ["hi", "tea?"],
            {"yes": TRUE, "good": WRONG["other_turn"], "tea?": WRONG["repeated"], "sure?": UNUSED},
        ),
        (
            [
                task_dialogue("hallo tee? ja gut", "hi tea? yes good"),
                task_dialogue("sicher? ja", "sure? yes"),
            ],
            ["sicher?"],
            {"yes": TRUE, "good": WRONG["unrelated"], "sicher?": WRONG["repeated"], "hallo": UNUSED},
        ),
    ],
)
def test_a_contrast_marks_what_each_text_is_to_each_context(task_dialogues, context, expected):
    (batch,) = ContrastiveBatches([task_dialogues], 100, 0)
    row = [[batch.texts[place] for place in own] for own in batch.contexts].index(context)
    assert {text: batch.kinds[row, batch.texts.index(text)] for text in expected} == expected
    assert (batch.kinds == TRUE).sum(axis=1).tolist() == [1] * 4


def test_true_replies_come_in_other_lengths_and_punctuation_than_the_corpus_has():
    task_dialogues = [TaskDialogue(*[[f"q{n}?", f"Yes, {n}. It is so."]] * 2, [1]) for n in range(200)]
    (batch,) = ContrastiveBatches([task_dialogues], 200, 0)
    true = [batch.texts[place] for place in (batch.kinds == TRUE).argmax(axis=1)]
    forms = {"".join(letter for letter in text if not letter.isdigit()) for text in true}
    assert forms == {"yes, . it is so.", "yes, .", "yes . it is so", "yes "}


def test_a_judge_cannot_see_habits_of_spacing_and_case():
    assert {
        normalised_text(text)
        for text in ("I don’t know, Tom.", "i do n't know , tom .", "I don ' t know , Tom .")
    } == {"i don't know, tom."}
    assert normalised_text("我 很 好 ，谢谢") == normalised_text("我很好，谢谢") == "我很好,谢谢"


@pytest.mark.parametrize(
    ("reply", "share"),
    [("Not far.", 0), ("IS IT , far ?", 2 / 3), ("Far, good day.", 1 / 3), ("go on, go on", 1 / 4), ("", 0)],
)
def test_repetition_counts_pairs_of_words_from_the_context_and_the_reply(reply, share):
    assert repetition(["Is it far?", "Good day."], reply) == pytest.approx(share)


def test_the_gain_is_that_of_plain_transformers_on_each_text_by_itself(causal_folder, monkeypatch):
    model, tokenizer = (kind.from_pretrained(causal_folder) for kind in (AutoModelForCausalLM, AutoTokenizer))

    def gain_of(prompt, reply):
        before, alone, after = (
            tokenizer.encode(text, add_special_tokens=False) for text in (prompt, "B:", f" {reply}")
        )
        before, after = before[-likelihood.CONTEXT_TOKENS :], after[: likelihood.REPLY_TOKENS]
        ours, theirs = (
            model(torch.tensor([start + after])).logits[0, len(start) - 1 :].log_softmax(dim=1)
            for start in (before, alone)
        )
        gains = [(ours - theirs)[place, token].item() for place, token in enumerate(after)]
        return fmean(
            min(gain, 0) if token in before else gain for token, gain in zip(after, gains, strict=True)
        )

    monkeypatch.setattr(likelihood, "_with_usual_case", str)
    dialogues = [one.utterances["en"] for one in islice(demo_corpus(None).splits["train"], 12)]
    cases = [((turns[0], "Oh?"), reply) for turns in dialogues for reply in (turns[1], turns[2], "Yes.")]
    expected = [gain_of(f"B: {context[0]}\nA: Oh?\nB:", reply) for context, reply in cases]
    gain = LikelihoodGain(str(causal_folder))
    gain.check()
    assert gain(*zip(*cases, strict=True)) == pytest.approx(expected, abs=1e-4)
    assert len({round(one, 2) for one in expected}) > 20


def test_a_language_model_that_cannot_share_a_pass_is_refused(causal_folders, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(causal_folders["gpt2"])
    tokenizer.save_pretrained(tmp_path)
    config = BloomConfig(vocab_size=len(tokenizer), hidden_size=8, n_layer=1, n_head=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="cannot be a judge's language model"):
        LikelihoodGain(str(tmp_path)).check()
