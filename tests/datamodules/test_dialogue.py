"""Grounding and roles: in a dialogue, its stored form, the audit and queries."""

import gzip
import hashlib
import json
from dataclasses import replace

import pytest

from datamodules.additions import with_additions
from datamodules.audit.audited import AUDIT_REVISION, AuditedCorpus
from datamodules.dialogue import SPLITS, Corpus, Dialogue
from datamodules.examples import Examples
from datamodules.queries import Query, examples_of
from datamodules.settings import DataSettings, Task

TASK = Task("en", "en")
PERSONA = "I keep bees on a roof above the old harbour and sell their honey on Sundays."


def talk(name, language="en", **fields):
    return Dialogue(
        {language: tuple(" ".join(f"{name}{turn}x{n}" for n in range(5)) for turn in "ab")}, **fields
    )


def test_a_stored_persona_becomes_the_grounding_and_keeps_its_examples_ids(tmp_path):
    header = {"dialogues": {"train": 1}, "leaked": {"train": []}, "notes": []}
    line = {"utterances": {"en": [PERSONA, "Hi", "Yes?"]}, "topic": 1, "acts": [0, 1, 2]}
    line |= {"response_turns": [2], "has_persona": True}
    (tmp_path / "corpus").write_bytes(gzip.compress(f"{json.dumps(header)}\n{json.dumps(line)}\n".encode()))
    (dialogue,) = AuditedCorpus.load(tmp_path / "corpus").splits["train"]
    assert dialogue == Dialogue({"en": ("Hi", "Yes?")}, 1, (1, 2), response_turns=(1,), grounding=PERSONA)
    examples = Examples.cut([replace(dialogue, topic=3)], [TASK], "all")
    assert (examples.id(0), examples.past(0), examples.response(0)) == ("0:2", (PERSONA, "Hi"), "Yes?")
    assert examples.labels(0) == {"topic": 3, "act": 2, "emotion": None}


def test_a_stored_dialogue_comes_back_and_its_hash_counts_the_grounding_first(tmp_path):
    line = {"bad_labels": False, "has_persona": True, "response_turns": [2]}
    line["utterances"] = {"de": ["Bienen", "Tag", "Ja?"], "en": ["Bees", "Hi", "Yes?"]}
    dialogue = Dialogue(
        {"de": ("Tag", "Ja?"), "en": ("Hi", "Yes?")},
        response_turns=(1,),
        roles=("user", "assistant"),
        grounding={"de": "Bienen", "en": "Bees"},
    )
    corpus = AuditedCorpus({split: [dialogue] for split in SPLITS}, {split: [] for split in SPLITS}, [])
    corpus.save(tmp_path / "corpus")
    assert AuditedCorpus.load(tmp_path / "corpus") == corpus
    assert corpus.hashes["test"] == hashlib.sha256(json.dumps(line).encode() + b"\n").hexdigest()


def test_the_audit_ignores_the_grounding():
    splits = {split: [talk(split, grounding=PERSONA)] for split in SPLITS}
    splits["test"].append(talk("train", grounding="Be brief."))
    audited = AuditedCorpus.audit(Corpus(splits), DataSettings())
    assert audited.leaked == {"train": [], "valid": [], "test": [1]} and not any(audited.paraphrases.values())


@pytest.mark.parametrize(("dedupe", "leaked"), [(False, [1, 2, 3]), (True, [0, 1, 2, 3])])
def test_a_new_audit_sees_training_ancestors_and_additions(dedupe, leaked):
    def both(name):
        return Dialogue(talk(name).utterances | talk(f"de{name}", "de").utterances)

    # The test split is another corpus's, which has only one of the languages.
    test = [talk(f"de{name}", "de") for name in ("new", "one", "old", "added", "other")]
    splits = {"train": [both("one"), both("two")], "valid": [both("three"), both("two")], "test": test}
    stale = AuditedCorpus(
        splits, {"train": [], "valid": [], "test": [0]}, [], earlier=[both("old")], audit_revision=0
    )
    stale = replace(with_additions(stale, [replace(test[3], added=True)], 0.25), leaked=stale.leaked)
    fresh = stale.reaudited(DataSettings(dedupe=dedupe))
    assert fresh.leaked == {"train": [], "valid": [1], "test": leaked}
    assert fresh.splits == stale.splits and fresh.audit_revision == AUDIT_REVISION


@pytest.mark.parametrize(
    ("turns", "roles", "expected"),
    [
        (3, None, "user assistant user"),
        (2, ("user", "assistant", "tool"), "assistant tool"),
        (5, ("user", "assistant", "tool"), "user assistant user assistant tool"),
        (3, ("assistant", "user"), "user assistant user"),
    ],
)
def test_a_query_with_a_changed_context_keeps_its_last_roles(turns, roles, expected):
    query = Query("en-en", ("Hi",) * turns, "Be brief.", roles=roles)
    assert examples_of([query], TASK).roles(0) == ("system", *expected.split())
