"""A group stays in one split, and a dialogue's split does not depend on the others."""

import random

import pytest

from datamodules.corpora import custom, dailydialog, opensubtitles, xdailydialog
from datamodules.corpora.custom import CustomOptions
from datamodules.corpora.opensubtitles import OpenSubtitlesOptions
from datamodules.corpora.splits import complete_splits
from datamodules.dialogue import Dialogue, ReadRequest
from retort_core.errors import UserError
from tests.datamodules.corpora.containers import CONTAINERS, lines, table


def pairs(conversations=60, column="conversation_id"):
    """Return four pairs for each conversation. A context starts with its conversation's number."""
    return [
        {column: number, "context": f"{number} q{number}x{at}", "response": f"a{number}x{at}"}
        for number in range(conversations)
        for at in range(4)
    ]


def read_root(root, **settings):
    return custom.read(ReadRequest(root, ("en",)), CustomOptions(**settings))


def numbers(corpus):
    return [{int(one.utterances["en"][0].split()[0]) for one in split} for split in corpus.splits.values()]


def assert_apart(train, valid, test):
    assert train and valid and test
    assert not (train & valid or train & test or valid & test)


def split_of_each(corpus):
    return {one.utterances["en"]: name for name, split in corpus.splits.items() for one in split}


@pytest.mark.parametrize(
    ("name", "column"), [("a.jsonl", "conversation_id"), ("a.csv", "Conv ID"), ("a.parquet", "dialogue_id")]
)
def test_pairs_that_share_a_conversation_id_stay_in_one_split(write, name, column):
    records = pairs(column=column)
    random.Random(0).shuffle(records)
    corpus = read_root(write({name: CONTAINERS[name](records)}) / name)
    assert_apart(*numbers(corpus))
    assert sum(map(len, corpus.splits.values())) == 240
    assert all(one.group == one.utterances["en"][0].split()[0] for one in corpus.splits["test"])


def test_a_greeting_that_every_conversation_has_does_not_join_them(write, warned):
    greetings = [
        {"conversation_id": n, "context": "Hello there!", "response": "Hi, friend."} for n in range(60)
    ]
    corpus = read_root(write({"a.jsonl": lines(pairs() + greetings)}))
    assert [len(split) % 5 for split in corpus.splits.values()] == [0, 0, 0]
    assert_apart(*({one.group for one in split} for split in corpus.splits.values()))
    assert not warned()


def test_chats_and_selected_records_keep_their_conversation_id(write):
    chats = [
        {"conv_id": one["conversation_id"], "messages": [one["context"], one["response"]]} for one in pairs()
    ]
    root = write({"a.jsonl": lines(chats)})
    assert_apart(*numbers(read_root(root)))
    assert_apart(*numbers(read_root(root, select="messages")))


@pytest.mark.parametrize("shape", ["pairs", "rows"])
def test_another_column_may_name_the_group(write, shape):
    records = [one | {"user": f"u{one['conversation_id'] // 3}"} for one in pairs()]
    if shape == "rows":
        records = [
            {"dialogue_id": at, "user": one["user"], "text": one[side]}
            for at, one in enumerate(records)
            for side in ("context", "response")
        ]
    corpus = read_root(write({"a.csv": table(records)}), group_column="User")
    assert_apart(*({number // 3 for number in split} for split in numbers(corpus)))


def test_groups_can_be_turned_off_and_a_mistyped_column_is_refused(write):
    root = write({"a.jsonl": lines(pairs())})
    train, _, test = numbers(read_root(root, group_column="none"))
    assert train & test
    with pytest.raises(UserError, match=r"data\.group_column is customer, but .* has no such field"):
        read_root(root, group_column="customer")


def test_two_conversations_cannot_fill_three_splits(write):
    with pytest.raises(UserError, match=r"too few groups of dialogues \(2\).*data\.group_column"):
        read_root(write({"a.jsonl": lines(pairs(2))}))


def test_the_sessions_of_a_chat_stay_together_unless_it_is_the_only_one(write):
    def sessions(chats):
        return [
            {"dialogue_id": n, "timestamp": f"2024-03-0{day} 09:0{at}", "text": f"{n} w{n}x{day}x{at}"}
            for n in range(chats)
            for day in range(1, 6)
            for at in range(2)
        ]

    root = write({"many.csv": table(sessions(30)), "one.csv": table(sessions(1))})
    assert_apart(*numbers(read_root(root / "many.csv", pause="6h")))
    assert all(read_root(root / "one.csv", pause="6h").splits.values())


def test_the_users_own_splits_keep_shared_groups_but_not_record_numbers(write):
    def groups(folder, records):
        files = {
            f"{folder}/{name}.jsonl": lines(records[at::3])
            for at, name in enumerate(("train", "dev", "test"))
        }
        return [{one.group for one in split} for split in read_root(write(files) / folder).splits.values()]

    assert groups("shared", pairs(3)) == [{"0", "1", "2"}] * 3
    numbered = [one | {"conversation_id": at // 3} for at, one in enumerate(pairs(3))]
    assert groups("numbered", numbered) == [{None}] * 3


READERS = {
    "chats.txt": read_root,
    "dialogues_text.txt": lambda root: dailydialog.read(ReadRequest(root, ("en",))),
    "dialogues_text_En.txt": lambda root: xdailydialog.read(ReadRequest(root, ("en",))),
    "films.txt": lambda root: opensubtitles.read(ReadRequest(root, ("en",)), OpenSubtitlesOptions()),
}


@pytest.mark.parametrize("name", READERS)
def test_removing_adding_and_reordering_lines_moves_no_other_dialogue(write, name):
    def splits(numbers):
        text = "".join(f"q{number} __eou__ a{number} __eou__\n" for number in numbers)
        return split_of_each(READERS[name](write({name: text})))

    before = splits(range(300))
    for edited in (range(1, 300), range(450), range(299, 99, -1)):
        after = splits(edited)
        assert [key for key in before if after.get(key, before[key]) != before[key]] == []


def test_the_way_that_accents_and_spaces_are_saved_moves_no_dialogue():
    def test_split(words):
        pool = [Dialogue({"en": (f"{words} q{number}", f"a{number}")}) for number in range(50)]
        return [
            one.utterances["en"][1] for one in complete_splits({"train": pool}, 0, "chats").splits["test"]
        ]

    assert test_split("un caf\xe9") == test_split("un\xa0cafe\u0301")


def test_a_group_stays_where_it_is_when_some_of_its_records_go(write):
    before = split_of_each(read_root(write({"a.jsonl": lines(pairs(200))})))
    after = split_of_each(read_root(write({"a.jsonl": lines(pairs(200)[1::2])})))
    assert after.items() <= before.items()


def test_each_carved_split_gets_about_a_tenth_and_never_under_half_of_that():
    def sizes(count, seed):
        pool = [Dialogue({"en": (f"q{number}", f"a{number}")}) for number in range(count)]
        return list(map(len, complete_splits({"train": pool}, seed, "chats").splits.values()))

    assert sizes(4_000, 0) == pytest.approx([3_200, 400, 400], abs=75)  # three standard deviations of train
    for seed in range(30):
        assert sizes(3, seed) == [1, 1, 1]
        assert min(sizes(40, seed)) >= 2
