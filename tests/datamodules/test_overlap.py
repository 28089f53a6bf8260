import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.audit import copy_search
from datamodules.audit.copy_search import CopySearch
from datamodules.audit.grams import PhraseTable
from datamodules.audit.overlap import Overlap, deduplicate, find_overlaps
from datamodules.corpora import dailydialog, xdailydialog
from datamodules.dialogue import Dialogue, ReadRequest
from retort_core.errors import UserError
from retort_core.text import letter_tokens, word_tokens

GREETING = "thank you for calling the help desk"


def english(*utterances):
    return Dialogue({"en": utterances})


def words(prefix, count):
    return " ".join(f"{prefix}x{index}" for index in range(count))


def gram_set(dialogue):
    tokens = [token for text in dialogue.utterances["en"] for token in letter_tokens(text)]
    tokens = tokens or word_tokens(" ".join(dialogue.utterances["en"]))
    return {tuple(tokens[start : start + 4]) for start in range(max(1, len(tokens) - 3))}


def all_shares(train, held_out):
    """By sets: each held-out dialogue's share in every training one, or None if it is all stock phrases."""
    train_grams = [gram_set(dialogue) for dialogue in train]
    frequency = Counter(gram for grams in train_grams for gram in grams)
    stock = {gram for gram, count in frequency.items() if count > 20 and count > len(train) / 100}
    for dialogue in held_out:
        own = gram_set(dialogue) - stock
        yield [len(own & grams) / len(own) for grams in train_grams] if own else None


def brute_force(train, held_out, threshold=0.25):
    return [
        Overlap(1.0, None, True)
        if shares is None
        else Overlap(
            best := max(shares, default=0.0), shares.index(best) if best else None, best >= threshold
        )
        for shares in all_shares(train, held_out)
    ]


def from_sentence_pool(seed, count):
    """Dialogues that share sentences of every frequency, from unique to stock."""
    generator = random.Random(seed)
    pool = [words(index, 2 + index % 7) for index in range(400)]
    weights = [1 / (rank + 1) for rank in range(len(pool))]
    return [english(*generator.choices(pool, weights, k=generator.randint(1, 8))) for _ in range(count)]


DIALOGUES = st.lists(
    st.lists(st.text("aB 你?", max_size=14), min_size=1, max_size=3).map(lambda texts: english(*texts)),
    max_size=12,
)


@given(train=DIALOGUES, held_out=DIALOGUES, threshold=st.sampled_from([0.1, 0.25, 0.5, 1.0]))
def test_equals_brute_force_on_arbitrary_text(train, held_out, threshold):
    assert find_overlaps(train, held_out, threshold) == brute_force(train, held_out, threshold)


def test_equals_brute_force_with_stock_phrases_and_many_batches(monkeypatch):
    monkeypatch.setattr(copy_search, "_PAIRS_PER_BATCH", 300)
    train, held_out = from_sentence_pool(0, 2500), from_sentence_pool(1, 150)
    expected = brute_force(train, held_out)
    assert {(each.leaked, each.closest is None) for each in expected} >= {(True, True), (False, False)}
    assert find_overlaps(train, held_out) == expected


@pytest.mark.parametrize("threshold", [0.25, 0.6])
def test_deferring_common_phrases_changes_no_verdict(monkeypatch, threshold):
    monkeypatch.setattr(copy_search, "_COMMON_DIALOGUES", 1)
    monkeypatch.setattr(copy_search, "_PAIRS_PER_RECOUNT", 50)
    train, held_out = from_sentence_pool(2, 600), from_sentence_pool(3, 300)
    found, exact = find_overlaps(train, held_out, threshold), brute_force(train, held_out, threshold)
    assert [each for each in found if each.leaked] == [each for each in exact if each.leaked]
    for ours, theirs, shares in zip(found, exact, all_shares(train, held_out), strict=True):
        assert ours.leaked == theirs.leaked
        assert ours.closest is None or ours.share == shares[ours.closest]


def test_the_threshold_is_inclusive_and_counts_one_training_dialogue():
    train = [english("a b c d"), english("d e f g")]
    assert find_overlaps(train, [english("A, b!", "c d e f g")]) == [Overlap(0.25, 0, True)]
    assert find_overlaps(train, [english("a b c d e f g h")]) == [Overlap(0.2, 0, False)]


@pytest.mark.parametrize(
    ("holders", "total", "stock"), [(20, 100, False), (21, 100, True), (21, 2100, False), (22, 2100, True)]
)
def test_stock_phrases_pass_both_limits(holders, total, stock):
    train = [english(GREETING if index < holders else "", f"n{index}") for index in range(total)]
    assert find_overlaps(train, [english(GREETING, "my printer")])[0].leaked != stock


def test_a_stock_phrase_yields_no_pairs_to_compare():
    train = [english(GREETING, words(index, 3)) for index in range(300)]
    held_out = [english(GREETING, words(index, 3)) for index in range(299, 330)]
    search = CopySearch(PhraseTable.build(held_out, train), np.arange(31), np.arange(31, 331), 0.25)
    assert search.visits().tolist() == [1] + [0] * 30


def test_parallel_dialogues_are_judged_in_english():
    train = [Dialogue({"de": (words("a", 9),), "en": (words("b", 9),)})]
    held_out = [
        Dialogue({"de": (words("a", 9),), "en": (words("c", 9),)}),
        Dialogue({"de": (words("d", 9),), "en": (words("b", 9),)}),
    ]
    assert [each.leaked for each in find_overlaps(train, held_out)] == [False, True]


@pytest.mark.parametrize("common", [1, 200])
def test_deduplicate_removes_what_brute_force_removes(monkeypatch, common):
    monkeypatch.setattr(copy_search, "_COMMON_DIALOGUES", common)
    train, held_out = from_sentence_pool(4, 500), from_sentence_pool(5, 60)
    expected = train
    while leaking := {
        index
        for shares in all_shares(expected, held_out)
        for index, share in enumerate(shares or [])
        if share >= 0.25
    }:
        expected = [dialogue for index, dialogue in enumerate(expected) if index not in leaking]
    assert 0 < len(expected) < len(train)
    kept = deduplicate(train, held_out, 0.25)
    assert kept == expected
    assert all(each.closest is None for each in find_overlaps(kept, held_out) if each.leaked)


def test_deduplicate_repeats_when_a_phrase_stops_being_stock():
    copy, unrelated = english(GREETING, words("own", 3)), english(words("other", 9))
    train = [copy, unrelated, *(english(GREETING, f"n{index}") for index in range(20))]
    assert deduplicate(train, [copy], 0.25) == [unrelated]


@pytest.mark.parametrize("threshold", [0, 1.5, float("nan")])
def test_a_bad_threshold_names_its_key(threshold):
    with pytest.raises(UserError, match=r"data\.leak_threshold"):
        find_overlaps([], [], threshold)


@pytest.mark.parametrize(
    ("reader", "folder", "language", "leaked"),
    [
        (dailydialog, "dailydialog", "en", (266, 323)),
        pytest.param(xdailydialog, "xdailydialog-3lang", "zh", (178, 217), marks=pytest.mark.release),
        (xdailydialog, "xdailydialog-4lang", "de", (26, 45)),
    ],
)
def test_leaks_in_the_real_corpora(corpora, reader, folder, language, leaked):
    train, valid, test = reader.read(ReadRequest(corpora / folder, (language,))).splits.values()
    flags = [each.leaked for each in find_overlaps(train, valid + test)]
    assert (sum(flags[: len(valid)]), sum(flags[len(valid) :])) == leaked
