import pytest

from datamodules.corpora import dailydialog, xdailydialog
from datamodules.dialogue import Dialogue, ReadRequest
from datamodules.examples import Examples, response_turns
from datamodules.settings import Task


def count(dialogues, task, turns):
    return len(Examples.cut(dialogues, [Task.parse(task)], turns))


def test_xdailydialog_counts(corpora):
    test = xdailydialog.read(ReadRequest(corpora / "xdailydialog-4lang", ("de", "en", "zh"))).splits["test"]
    assert [count(test, task, "all") for task in ("en-en", "zh-zh", "de-en")] == [6720] * 3
    assert [count(test, task, "released") for task in ("en-en", "de-en")] == [3032, 3688]
    train = xdailydialog.read(ReadRequest(corpora / "xdailydialog-3lang", ("it", "zh"))).splits["train"]
    assert count(train, "it-zh", "all") == 53_369


def test_dailydialog_counts_under_hdlds_division(corpora):
    splits = dailydialog.read(ReadRequest(corpora / "dailydialog", ("en",))).splits
    assert [count(splits[name], "en-en", "hdld") for name in ("train", "valid", "test")] == [
        41_434,
        3978,
        3659,
    ]


@pytest.mark.parametrize(
    ("task", "turns", "expected"),
    [
        ("zh-zh", "all", [1, 2, 3, 4, 5]),
        ("zh-zh", "released", [1, 3]),
        ("zh-en", "released", [1, 3, 5]),
        ("en-en", "hdld", [2, 3]),
        ("zh-zh", "hdld", [2, 3]),
    ],
)
def test_which_turns_are_responses(task, turns, expected):
    dialogue = Dialogue({"en": ("word " * 25,) * 6, "zh": ("好",) * 6})
    assert response_turns(dialogue, Task.parse(task), turns) == expected


def test_only_the_chosen_speakers_turns_are_responses():
    assert response_turns(Dialogue({"en": ("a",) * 5}, response_turns=(2, 4)), Task("en", "en"), "all") == [
        2,
        4,
    ]
