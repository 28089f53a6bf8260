"""Dialogues of one conversation are one unit in the bootstrap, and leak if training has any of them."""

import gzip
import json
import random
from itertools import chain

import pytest

from datamodules.audit.audited import AuditedCorpus
from retort.commands.outside import examples
from retort.config.overrides import parse_overrides
from retort.launch.importing import import_replies
from retort.run.opening import open_run
from tests.retort.made_up_runs import command_output, compared
from tests.retort.small_studies import results, study_file, study_here

pytestmark = pytest.mark.usefixtures("without_report")


def pairs(conversation, count, name=None):
    """No two of these pairs share a word, so only their id relates them."""
    name = name or conversation
    return [
        {
            "conversation_id": conversation,
            "context": f"{name}q{n} {name}w{n}",
            "response": f"{name}r{n} {name}s{n}",
        }
        for n in range(count)
    ]


def corpus(folder, **splits):
    folder.mkdir(parents=True)
    for split, records in splits.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return ["data=custom", f"data.root={folder}"]


def imported(folder, settings, replies):
    (folder / "replies.txt").write_text("\n".join(replies))
    overrides = parse_overrides([*settings, f"run_dir={folder / 'run'}"])
    return import_replies(folder / "replies.txt", overrides, None, False)


@pytest.fixture
def divided(tmp_path):
    """The conversation `a` goes on in the test split."""
    train, test = [*pairs("a", 3), *pairs("b", 2)], [*pairs("a", 2, "later"), *pairs("d", 2)]
    return corpus(tmp_path / "data", train=train, valid=pairs("c", 2), test=test)


def test_a_held_out_pair_whose_conversation_is_in_training_is_leaked(divided):
    rows = [json.loads(line) for line in command_output(examples, *divided).splitlines()]
    assert [(row["leaked"], row["novel"]) for row in rows] == [(True, False)] * 2 + [(False, True)] * 2


def test_dedupe_removes_the_rest_of_a_held_out_conversation_from_training(divided):
    lines = command_output(examples, *divided, "data.dedupe=true", "--split", "train").splitlines()
    assert [json.loads(line)["reference"] for line in lines] == ["br0 bs0", "br1 bs1"]


def test_groups_are_stored_and_audited_again_but_change_no_hash(divided, tmp_path):
    run = open_run(imported(tmp_path, divided, ["yes"] * 4).path)
    assert any("2 validation or test dialogues share" in note for note in run.notes)
    assert run.corpus.reaudited(run.config.data).leaked["test"] == [0, 1]
    (tmp_path / "plain").mkdir()
    plain = imported(tmp_path / "plain", [*divided, "data.group_column=none"], ["yes"] * 4)
    ungrouped = AuditedCorpus.load(plain.corpus)
    assert ungrouped.hashes == run.corpus.hashes and ungrouped.leaked["test"] == []


def interval(folder, conversations, size):
    """A system gets some conversations all right and the others all wrong."""
    is_right = random.Random(0).choices([True, False], k=conversations)
    test = [pairs(f"talk{number}", size) for number in range(conversations)]
    settings = corpus(folder / "data", train=pairs("a", 3), valid=pairs("b", 2), test=chain(*test))
    replies = [
        pair["response"] if right else "not this"
        for right, conversation in zip(is_right, test, strict=True)
        for pair in conversation
    ]
    line = compared(imported(folder, settings, replies).path)["en-en", "all", "replies", "f1_word"]
    return [float(line[end]) for end in ("low", "high") if line[end]]


def test_more_pairs_from_the_same_conversations_do_not_narrow_an_interval(tmp_path):
    single = interval(tmp_path / "single", conversations=20, size=1)
    assert len(single) == 2 and interval(tmp_path / "several", conversations=20, size=5) == pytest.approx(
        single
    )


@pytest.mark.release
def test_a_study_resamples_the_same_groups_and_keeps_no_id(tmp_path):
    expected = interval(tmp_path, conversations=12, size=3)
    settings = {"data": "custom", "data.root": str(tmp_path / "data"), "data.limit": None}
    rows = {"Mine": {"replies": [str(tmp_path / "replies.txt")]}}
    study_here(study_file(tmp_path, settings=settings, rows=rows), tmp_path / "out")
    line = results(tmp_path / "out")["en-en", "all", "Mine", "f1_word"]
    assert [float(line["low"]), float(line["high"])] == pytest.approx(expected)
    (kept,) = (tmp_path / "out" / "scores" / "Mine").rglob("*.gz")
    assert b"talk0" not in gzip.decompress(kept.read_bytes())


def test_too_few_conversations_get_no_interval_however_many_pairs_they_have(tmp_path):
    assert interval(tmp_path, conversations=4, size=5) == []
