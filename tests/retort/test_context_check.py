import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from datamodules.shuffling import with_other_contexts
from evaluation.scores.context_use import context_use
from retort.pipeline.stages.context import check_context
from tests.small_models import data_module, small_setup


@torch.no_grad()
def checked(backbone, data):
    def scored(_, batches):
        pairs = (zip(batch.rows, backbone.eval().score(batch).tolist(), strict=True) for batch in batches)
        return dict(sorted(pair for own in pairs for pair in own))

    return check_context(data, scored)


def test_each_response_keeps_its_labels_and_gets_another_dialogues_past():
    _, data = small_setup(tasks=["en-en", "de-zh"])
    examples, rows = data.examples["test"], data.divided.sample("test", 20)
    shuffled = with_other_contexts(examples, rows)
    assert sorted(map(shuffled.past, range(len(rows)))) == sorted(map(examples.past, rows))
    for new, row in enumerate(rows):
        own, other = examples.dialogues[examples.dialogue[row]], shuffled.dialogues[new]
        assert (shuffled.response(new), shuffled.task_of(new)) == (
            examples.response(row),
            examples.task_of(row),
        )
        assert (other.topic, other.acts[shuffled.turn[new]]) == (own.topic, own.acts[examples.turn[row]])
        past = shuffled.past(new)
        assert past != own.utterances[examples.task_of(row).context][: len(past)]


def test_perplexity_is_the_models_own_and_a_model_blind_to_its_source_has_ratio_one():
    backbone, data = small_setup(limit=24)
    seeing = checked(backbone, data)["en-en"]
    novel = np.flatnonzero(data.divided.in_subset("test", "novel"))
    forward = data.encoded("test").batch(novel).forward
    inputs = torch.cat([forward.prefix, forward.target.ids[:, :-1]], dim=1)
    logits = backbone.eval().model(forward.source.ids, forward.source.mask, decoder_input_ids=inputs).logits
    loss = cross_entropy(logits[forward.target.mask], forward.target.tokens).item()
    assert seeing["n"] == len(novel) < data.divided.in_subset("test", "clean").sum()
    assert seeing["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4) and seeing["ratio"] != 1

    for layer in backbone.decoder.layers:
        torch.nn.init.zeros_(layer.encoder_attn.out_proj.weight)
    blind = checked(backbone, data)["en-en"]
    assert [blind["ratio"], *blind["ratio_interval"]] == [1, 1, 1]


@pytest.mark.parametrize("novel", [0, 1, 2])
def test_it_takes_two_novel_dialogues_and_no_copy_stands_in(novel):
    backbone, data = small_setup()
    corpus = replace(data.corpus, leaked={"test": list(range(novel, 6))}, paraphrases={"test": []})
    found = checked(backbone, data_module(corpus, data.tokenizer, data.settings))
    shorter = min(map(len, corpus.splits["test"][:2])) - 1
    assert {task: own["n"] for task, own in found.items()} == ({"en-en": 2 * shorter} if novel == 2 else {})


def test_the_interval_holds_the_true_ratio_when_a_dialogues_examples_move_together():
    random, dialogues, held = np.random.default_rng(0), np.repeat(np.arange(100), 5), 0
    for _ in range(200):
        gaps = 10 * math.log(1.2) + np.repeat(random.normal(size=100), 5)
        low, high = context_use(np.full(500, 30.0), 30 + gaps, np.full(500, 10), dialogues)["ratio_interval"]
        held += low <= 1.2 <= high
    assert 180 <= held <= 198
