"""Batches of preference pairs. A rejected reply must be encoded exactly as it would be as a response."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from datamodules.audit.audited import AuditedCorpus
from datamodules.batching import PassCosts
from datamodules.datamodule import BatchSpec
from datamodules.dialogue import SPLITS, Dialogue
from datamodules.exemplars import Exemplar, with_exemplars
from datamodules.settings import Views
from retort_core.errors import UserError
from tests.small_models import data_module, small_model_settings, small_setup

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


def pair(context, chosen, rejected, **fields):
    turns = (*context, chosen)
    return Dialogue({"en": turns}, response_turns=(len(context),), rejected=rejected, **fields)


# Each context continues the one before it, so a causal model could share their sequences.
PAIRS = [
    pair(WORDS[:size], " ".join(WORDS[size : size + 1 + size % 3]), " ".join(WORDS[::-1][:size]), topic=size)
    for size in range(1, 9)
]


def corpus_of(dialogues):
    return AuditedCorpus(dict.fromkeys(SPLITS, dialogues), {split: [] for split in SPLITS}, [])


def data_of(dialogues, pretrained=None, **settings):
    _, data = small_setup(small_model_settings(pretrained), corpus=corpus_of(dialogues), **settings)
    data.default_spec = BatchSpec(Views(rejected=True), PassCosts(extra_pass=1))
    return data


@pytest.mark.parametrize("family", [None, "gpt2", "llama"])
def test_a_rejected_reply_is_encoded_and_truncated_like_a_response(family, causal_folders):
    limits = {"utterance_tokens": 5, "source_tokens": 60 if family == "llama" else 14}
    data = data_of(PAIRS, causal_folders.get(family), labels=False, **limits)
    swapped = [pair(each.texts("en")[:-1], each.rejected, None) for each in PAIRS]
    plain = data_module(corpus_of(swapped), data.tokenizer, data.settings).encoded("valid")
    assert plain.cut_responses().any() and plain.lost_turns().any()
    batches = list(data.pairs("valid"))
    assert sorted(np.concatenate([batch.rows for batch in batches])) == list(range(len(PAIRS)))
    for batch in batches:
        chosen, rejected = data.encoded("valid").batch(batch.rows).forward, plain.batch(batch.rows).forward
        for actual, expected in ((batch.forward, chosen), (batch.rejected, rejected)):
            assert actual.source.rows() == expected.source.rows()
            assert torch.equal(actual.prefix, expected.prefix)
            assert actual.target.rows() == expected.target.rows()
            if family:
                read, wanted = (side.packed.ids.flatten()[side.packed.places] for side in (actual, expected))
                assert torch.equal(read, wanted) and len(actual.packed.ids) == len(batch.rows)
        if family:
            replies = chosen.target.lengths + rejected.target.lengths - 2
            assert batch.pair_width == (chosen.source.lengths + chosen.prefix.shape[1] + replies).max()


@pytest.mark.parametrize("family", [None, "gpt2"])
@pytest.mark.parametrize(("ranks", "device_tokens"), [(1, 1000), (1, 20), (2, 30), (4, 1000)])
def test_means_do_not_depend_on_passes_or_devices(family, ranks, device_tokens, causal_folders):
    settings = {"batch_size": 5, "batch_tokens": None, "device_tokens": device_tokens}
    steps = data_of(PAIRS, causal_folders.get(family), **settings).train_dataloader()
    for parts in zip(*(steps.epoch(0, 0, rank, ranks) for rank in range(ranks)), strict=True):
        batches = [batch for part in parts for batch in part.batches]
        rows = np.concatenate([batch.rows for batch in batches if not batch.filler])
        assert sum(batch.pair_mean(torch.tensor(batch.rows)) for batch in batches) == pytest.approx(
            rows.mean()
        )
        for name in ("forward", "rejected"):
            sides = [getattr(batch, name) for batch in batches]
            assert sum(side.mean(torch.ones(side.target.count)) for side in sides) == pytest.approx(1)


def test_a_pass_has_room_for_both_replies():
    long_rejected = [pair([word], "one", " ".join(WORDS * 3)) for word in WORDS]
    data = data_of(long_rejected, device_tokens=300)
    batches = [batch for step in data.train_dataloader().epoch(0) for batch in step.batches]
    for batch in [*batches, *data.pairs("valid")]:
        assert batch.forward.target.count + batch.rejected.target.count <= 300
    assert max(len(batch.rows) for batch in batches) > 1


def test_a_pair_has_the_same_input_in_training_as_for_the_reference():
    data = data_of(PAIRS, label_dropout=0.9)

    def sources(batches):
        return {
            row: ids
            for batch in batches
            for row, ids in zip(batch.rows, batch.forward.source.rows(), strict=True)
        }

    trained = sources(batch for step in data.train_dataloader().epoch(0) for batch in step.batches)
    assert trained == sources(data.pairs("train"))


def test_unusable_pairs_are_counted_and_left_out(caplog):
    dialogues = [
        pair(["one"], "two", None),
        pair(["one"], "two", "two"),
        pair(["one"], "two three four five", "two three four six"),
        pair(["one"], "two", ""),
        Dialogue({"en": ("one", "two", "three")}, rejected="four"),
    ]
    data = data_of(dialogues, utterance_tokens=3)
    (step,) = data.train_dataloader().epoch(0)
    assert [batch.rows.tolist() for batch in step.batches] == [[5]]
    assert data.examples["train"].response(5) == "three"
    counts = "2 without a rejected reply; 1 with an empty reply; 2 whose replies are equal"
    assert f"Training on 1 of 6 examples. Left out: {counts}" in caplog.text
    (dummy,) = data.pairs("valid").share(1, 2)
    assert dummy.filler and dummy.rows.tolist() == [5]


def test_a_method_that_needs_pairs_is_refused_if_there_are_none():
    data = data_of([replace(each, rejected=None) for each in PAIRS])
    with pytest.raises(UserError, match=r"no usable pair\. Left out: 8 without a rejected reply\."):
        data.train_dataloader()
    assert len(data.pairs("test")) == 0 and list(data.pairs("test")) == []


def test_exemplars_leave_a_rejected_reply_with_its_own_response():
    data = data_of(
        [Dialogue({"en": ("one", "two", "three")}, rejected="four")], future_tokens=2, utterance_tokens=2
    )
    examples = with_exemplars(data.encoded("train"), [[Exemplar("0:1", ("five",), "six")]] * 2)
    assert [examples.rejected(row) for row in range(2)] == [None, "four"]
