import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from datamodules.audit.audited import AuditedCorpus
from datamodules.batching import PassCosts
from datamodules.corpora import demo
from datamodules.datamodule import BatchSpec, SplitLoader
from datamodules.dialogue import SPLITS, Dialogue, ReadRequest
from datamodules.settings import DataSettings, Views
from retort_core.errors import UserError
from tests.small_models import data_module, demo_corpus, small_setup

TALK = Dialogue(
    {"en": ("one", "two two", "three", "four four", "five"), "de": ("eins", "zwei", "drei", "vier", "fünf")},
    topic=9,
    acts=(0, 0, 0, 1, 0),
    emotions=(0, 0, 0, 4, 0),
)
LABELS = "<topic:finance> <act:question> <emotion:happiness>"


def data_of(views=None, **settings):
    """Each word of TALK is one token, and example 2 has its fourth utterance as the response."""
    corpus = AuditedCorpus({split: [TALK, TALK] for split in SPLITS}, {split: [] for split in SPLITS}, [])
    _, data = small_setup(corpus=corpus, tasks=["en-de"], **settings)
    data.default_spec = BatchSpec(views or Views())
    return data


def words(data, padded, mask=None):
    ids = padded.ids[0][padded.mask[0] if mask is None else mask[0]]
    return " ".join(data.tokenizer.piece(token).lstrip("▁") for token in ids.tolist())


def training_example(data, row=2, hidden=(False, False, False)):
    return data.train_dataloader().split.training_batch(np.array([row]), np.array([hidden]))


def test_the_source_is_the_responses_labels_then_the_past_then_the_tag():
    data = data_of()
    forward = data.encoded("test").batch(np.array([2])).forward
    assert words(data, forward.source) == f"{LABELS} one </s> two two </s> three </s> <language:de>"
    assert words(data, forward.target) == "vier </s>"
    hidden = training_example(data, hidden=(False, True, False)).forward
    assert words(data, hidden.source).startswith("<topic:finance> <act:unknown> <emotion:happiness> one")


@pytest.mark.parametrize(("limit", "past"), [(11, "one </s> two two </s> "), (10, "two two </s> "), (8, "")])
def test_a_long_source_loses_its_oldest_utterances_only(limit, past):
    data = data_of(source_tokens=limit, utterance_tokens=3)
    assert words(data, training_example(data).forward.source) == f"{LABELS} {past}three </s> <language:de>"


def test_the_backward_model_reads_the_future_reversed_and_tagged_with_the_pasts_language():
    data = data_of(Views(backward=True, dialogue=True))
    batch = training_example(data)
    assert words(data, batch.backward.source) == "fünf </s> vier </s> <language:en>"
    assert words(data, batch.backward.target) == "three </s>"
    assert words(data, batch.backward.source, batch.backward.nearest) == "vier </s>"
    whole = batch.dialogue
    assert (
        words(data, whole.source)
        == f"{LABELS} one </s> two two </s> three </s> vier </s> fünf </s> <language:de>"
    )
    assert [words(data, whole.source, mask) for mask in (whole.last_of_past, whole.response)] == [
        "three </s>",
        "vier </s>",
    ]


def test_a_method_sees_where_turns_end_and_what_follows_the_response():
    data = data_of(Views(future=True))
    batch = training_example(data, row=1)
    source = batch.forward.source
    assert [words(data, source, source.turns == turn) for turn in (0, 1)] == ["one </s>", "two two </s>"]
    assert source.turns[0].tolist() == [-1, -1, -1, 0, 0, 1, 1, 1, -1]
    assert words(data, batch.future) == "vier </s> fünf </s> <language:de>"
    assert words(data, training_example(data, row=3).future) == "<language:de>"
    assert all(batch.future is None for batch in (*data.val_dataloader(), *data.test_dataloader()))


def test_an_utterance_is_cut_once_and_the_future_loses_its_farthest_utterances():
    data = data_of(Views(backward=True), utterance_tokens=2, future_tokens=5, labels=False)
    batch = training_example(data, row=1)
    assert words(data, batch.forward.source) == "one </s> two </s> <language:de>"
    assert words(data, batch.backward.target) == "two two"
    assert words(data, batch.backward.source) == "vier </s> drei </s> <language:en>"


@pytest.mark.parametrize(("ratio", "past", "future"), [(1.0, 2, 2), (3.0, 3, 1), (0.5, 1, 2), (1.5, 3, 2)])
def test_the_length_ratio_trims_the_longer_side_in_training_only(ratio, past, future):
    data = data_of(Views(backward=True, length_ratio=ratio))
    batch = training_example(data)
    assert [words(data, side.source).count("</s>") for side in (batch.forward, batch.backward)] == [
        past,
        future,
    ]
    assert words(data, data.train_dataloader().split.batch(np.array([2])).forward.source).count("</s>") == 3


def test_promised_lengths_are_the_batches_own():
    _, data = small_setup(tasks=["en-zh", "it-it"], source_tokens=40, utterance_tokens=20, future_tokens=30)
    split = data.encoded("train").viewed(Views(backward=True, length_ratio=2.0, future=True))
    rows = np.arange(len(data.examples["train"]))
    batch = split.training_batch(rows, np.zeros((len(rows), 3), bool))
    sequences = (batch.forward.source, batch.forward.target, batch.backward.source, batch.backward.target)
    actual = torch.stack([sequence.lengths for sequence in (*sequences, batch.future)], dim=1).numpy()
    np.testing.assert_array_equal(split.lengths(training=True), actual)


def test_each_utterance_is_tokenised_once():
    _, data = small_setup(tasks=["en-en", "de-en", "en-de"])
    seen, encode = [], data.tokenizer.encode
    data.tokenizer.encode = lambda texts: seen.extend(texts) or encode(texts)
    list(data.train_dataloader()), list(data.train_dataloader().epoch(1)), list(data.batches("train"))
    dialogues = data.corpus.splits["train"]
    distinct = [{text for own in dialogues for text in own.utterances[language]} for language in ("en", "de")]
    assert sorted(seen) == sorted(text for texts in distinct for text in texts)


def test_steps_can_start_anywhere_and_ranks_take_equally_many():
    _, data = small_setup(batch_size=4, batch_tokens=None, label_dropout=0.5)
    loader = data.train_dataloader()

    def sources(epoch, start=0):
        return [
            [own.forward.source.ids.tolist() for own in step.batches] for step in loader.epoch(epoch, start)
        ]

    assert sources(1, len(loader) - 2) == sources(1)[-2:] != sources(0)[-2:]
    parts = [list(loader.epoch(0, 0, rank, 3)) for rank in range(3)]
    batches = [batch for part in parts for step in part for batch in step.batches]
    real = np.concatenate([batch.rows for batch in batches if not batch.filler])
    assert sorted(real) == list(range(len(data.examples["train"])))
    for step in zip(*parts, strict=True):
        directions = [batch.forward for own in step for batch in own.batches]
        assert sum(side.token_weight * int(side.target.mask.sum()) for side in directions) == pytest.approx(1)


@pytest.mark.parametrize("ranks", [1, 2, 3, 9])
def test_a_pass_gives_seven_examples_once_on_any_number_of_ranks(ranks):
    split, batches = data_of().encoded("test"), np.split(np.arange(7), [3, 5, 6])
    dealt = [
        batch
        for rank in range(ranks)
        for batch in SplitLoader(None, "test", split, batches).share(rank, ranks)
    ]
    assert sorted(row for batch in dealt if not batch.filler for row in batch.rows) == list(range(7))
    assert len(dealt) == max(4, ranks)


def test_a_split_without_examples_is_named():
    data = data_of()
    short = replace(
        data.corpus, splits=data.corpus.splits | {"valid": [Dialogue({"en": ("a",), "de": ("b",)})]}
    )
    with pytest.raises(UserError, match="valid split"):
        data_module(short, data.tokenizer, data.settings)


def test_dedupe_keeps_the_original_clean_subset():
    corpus = demo.read(ReadRequest(None, ("en",)))
    plain, deduped = (AuditedCorpus.audit(corpus, DataSettings(dedupe=switch)) for switch in (False, True))
    assert plain.leaked == deduped.leaked and plain.leaked["test"]
    assert plain.hashes["test"] == deduped.hashes["test"] and plain.hashes["train"] != deduped.hashes["train"]
    assert not AuditedCorpus.audit(replace(corpus, splits=deduped.splits), DataSettings()).leaked["test"]


def test_a_stored_corpus_comes_back_whole_or_is_named_as_damaged(tmp_path):
    path, corpus = tmp_path / "corpus.jsonl.gz", demo_corpus(6)
    corpus.save(path)
    assert AuditedCorpus.load(path) == corpus
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(UserError, match=re.escape(path.name)):
        AuditedCorpus.load(path)


def test_passes_that_are_large_enough_split_a_step_without_changing_it():
    _, data = small_setup(batch_size=16, batch_tokens=None)
    steps = []
    for enough in (None, 100):
        data.default_spec = BatchSpec(costs=PassCosts(extra_pass=2000, enough_tokens=enough))
        steps.append(next(iter(data.train_dataloader())).batches)
    (whole,), parts = steps
    assert sorted(row for part in parts for row in part.rows) == sorted(whole.rows)
    assert max(part.forward.source.ids.numel() for part in parts) <= 100 < whole.forward.source.ids.numel()
    assert {part.forward.token_weight for part in parts} == {whole.forward.token_weight}
