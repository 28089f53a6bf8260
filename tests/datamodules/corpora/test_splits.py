import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.audit.overlap import find_overlaps
from datamodules.corpora import splits
from datamodules.corpora.splits import complete_splits
from datamodules.dialogue import SPLITS, Dialogue
from retort_core.errors import UserError


def family(number, copies=1):
    """Dialogues that differ only in their last word."""
    opening = " ".join(f"f{number}w{index}" for index in range(10))
    return [Dialogue({"en": (opening, f"ending{copy}")}) for copy in range(copies)]


def families(copies):
    return [dialogue for number, count in enumerate(copies) for dialogue in family(number, count)]


def openings(dialogues):
    return {dialogue.utterances["en"][0] for dialogue in dialogues}


@settings(max_examples=25)
@given(copies=st.lists(st.integers(1, 3), min_size=15, max_size=40), seed=st.integers(-5, 2**40))
def test_each_dialogue_lands_once_and_beside_its_copies(copies, seed):
    pool = families(copies)
    train, valid, test = complete_splits({"train": pool}, seed, "chats").splits.values()
    assert sorted(train + valid + test, key=pool.index) == pool
    assert train == sorted(train, key=pool.index)
    assert valid and test
    assert sum(len(openings(split)) for split in (train, valid, test)) == len(copies)


def test_the_seed_decides_and_the_log_says_so(caplog):
    caplog.set_level(logging.INFO)
    pool = families([1] * 20)
    corpus = complete_splits({"train": pool}, 0, "chats")
    # Pinned, because another hash would move every user's dialogues.
    assert corpus.splits["valid"] + corpus.splits["test"] == [pool[at] for at in (1, 7, 8, 9, 12, 16)]
    assert corpus.notes == caplog.messages
    assert "data.split_seed=0: train 14, valid 1, test 5" in corpus.notes[0]
    assert complete_splits({"train": pool}, 1, "chats").splits != corpus.splits


@pytest.mark.parametrize(
    ("present", "sizes"),
    [
        (["train", "valid", "test"], [20, 20, 20]),
        (["train", "test"], [17, 3, 20]),
        (["train", "valid"], [17, 20, 3]),
        (["valid", "test"], [17, 3, 20]),
        (["test"], [14, 1, 5]),
    ],
)
def test_only_missing_splits_are_carved(present, sizes):
    corpus = complete_splits({split: families([1] * 20) for split in present}, 0, "chats")
    assert [len(corpus.splits[split]) for split in SPLITS] == sizes
    assert bool(corpus.notes) == (len(present) < 3)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("holders", [22, 150])
def test_a_shared_greeting_causes_no_leak_and_no_single_group(holders, seed):
    greeting = "thank you for calling the help desk today"
    pool = [
        Dialogue({"en": (greeting if index < holders else "hi", f"a{index} b{index} c{index}")})
        for index in range(200)
    ]
    train, valid, test = complete_splits({"train": pool}, seed, "chats").splits.values()
    assert min(len(valid), len(test)) >= 10  # half of the expected 20
    assert not any(each.leaked for each in find_overlaps(train, valid + test))


def test_copies_outside_the_candidates_keep_a_dialogue_in_train(monkeypatch):
    monkeypatch.setattr(splits, "MAX_CANDIDATES", 60)
    monkeypatch.setattr(splits, "MAX_HELD_OUT", 5)
    train, valid, test = complete_splits({"train": families([1, 2] * 100)}, 0, "chats").splits.values()
    assert (len(valid), len(test)) == (5, 5)
    assert not openings(train) & openings(valid + test)


def test_a_corpus_of_copies_is_split_with_a_warning(warned):
    corpus = complete_splits({"train": family(0, 10)}, 0, "chats")
    assert [len(split) for split in corpus.splits.values()] == [5, 2, 3]
    assert warned() == corpus.notes and "expect leaks" in corpus.notes[0]


def test_three_dialogues_are_the_least():
    corpus = complete_splits({"train": families([1] * 3)}, 0, "chats")
    assert [len(split) for split in corpus.splits.values()] == [1, 1, 1]
    with pytest.raises(UserError, match=r"chats has too few dialogues \(2\)"):
        complete_splits({"train": families([1] * 2)}, 0, "chats")
