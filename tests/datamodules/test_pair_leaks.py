"""Both replies of a training pair count as training text, in a corpus and in `data.preferences`."""

import json
from dataclasses import replace

import pytest

from datamodules.additions import read_additions
from datamodules.audit.audited import AuditedCorpus
from datamodules.corpora.custom import CustomOptions
from datamodules.dialogue import Corpus, Dialogue
from datamodules.examples import DividedCorpus
from datamodules.preferences import with_preferences
from datamodules.settings import DataSettings
from retort_core.errors import UserError


def words(name, count=12):
    """Return a text that shares no word with that of any other name."""
    return " ".join(f"{name}x{number}" for number in range(count))


def reworded(text):
    return " ".join(reversed(text.split()))


def chat(*turns, rejected=None):
    return Dialogue({"en": turns}, rejected=rejected)


def subsets(corpus, split):
    leaked, novel = (corpus.in_subset(split, name) for name in ("leaked", "novel"))
    return [
        "leaked" if one else "novel" if other else "clean" for one, other in zip(leaked, novel, strict=True)
    ]


PAIRS = [chat(f"p{number}", words(f"c{number}"), rejected=words(f"r{number}")) for number in range(5)]
HELD_OUT = [
    chat("a", words("r0")),
    chat("b", reworded(words("r1"))),
    chat("p2", words("new"), rejected=words("newer")),
    chat("d", words("fresh")),
]
CORPUS = Corpus({"train": PAIRS, "valid": HELD_OUT, "test": HELD_OUT})


def test_rejected_replies_and_shared_prompts_are_leaks():
    audited = AuditedCorpus.audit(CORPUS, DataSettings())
    for corpus in (audited, audited.reaudited(DataSettings())):
        assert subsets(corpus, "valid") == subsets(corpus, "test") == ["leaked", "clean", "leaked", "novel"]


@pytest.mark.parametrize(("dedupe", "kept"), [(True, [1, 3, 4]), ("novel", [3, 4])])
def test_dedupe_removes_the_pairs_that_leak(dedupe, kept):
    audited = AuditedCorpus.audit(CORPUS, DataSettings(dedupe=dedupe))
    assert audited.splits["train"] == [PAIRS[number] for number in kept]
    assert subsets(audited, "test") == ["leaked", "clean", "leaked", "novel"]


def test_a_stored_corpus_keeps_rejected_replies_and_the_hashes_of_its_text(tmp_path):
    train = [*PAIRS, replace(PAIRS[0], grounding="Be brief.", rejected={"en": "No."})]
    corpus = AuditedCorpus({"train": train}, {}, [])
    corpus.save(tmp_path / "corpus.gz")
    assert AuditedCorpus.load(tmp_path / "corpus.gz").splits == corpus.splits
    plain = AuditedCorpus({"train": [replace(pair, rejected=None) for pair in train]}, {}, [])
    assert plain.hashes == corpus.hashes and not plain.rejected_hashes and corpus.rejected_hashes


def write_pairs(path, pairs):
    records = (
        {"prompt": list(prompt), "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in pairs
    )
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def test_dialogues_for_the_datastore_lose_their_rejected_replies(tmp_path):
    write_pairs(tmp_path / "a.jsonl", [(["Tea?"], "Yes.", "No.")])
    (added,) = read_additions({"en": tmp_path / "a.jsonl"}, CustomOptions())
    assert added.texts("en") == ("Tea?", "Yes.") and added.rejected is None


TRAIN = [chat(words(f"t{number}", 4), words(f"u{number}", 40), "Bye.") for number in range(30)]


def test_attached_pairs_add_only_their_own_leaks(tmp_path):
    held_out = [
        chat("a", words("c0")),
        chat("b", words("r1")),
        chat("c", reworded(words("t2", 4))),  # close to one prompt, but not to the dialogue that it is from
        chat("d", reworded(words("outside"))),
    ]
    corpus = Corpus({"train": TRAIN, "valid": held_out, "test": held_out})
    pairs = [(TRAIN[number].texts("en")[:1], f"c{number}", "r") for number in range(2, 9)]
    pairs += [(TRAIN[number].texts("en")[:1], words(f"c{number}"), words(f"r{number}")) for number in (0, 1)]
    write_pairs(tmp_path / "train.jsonl", [*pairs, ([words("outside")], "Yes.", "No.")])
    write_pairs(
        tmp_path / "valid.jsonl", [(["e"], words("r0"), "No."), (TRAIN[20].texts("en")[:2], "f", "g")]
    )
    settings = DataSettings(preferences=str(tmp_path), limit=25)
    plain = AuditedCorpus.audit(corpus, settings)
    audited = AuditedCorpus.audit(with_preferences(corpus, settings), settings)
    assert subsets(plain, "test") == ["novel"] * 4
    assert subsets(audited, "test") == ["leaked", "leaked", "novel", "clean"]
    assert subsets(audited, "valid_pairs") == ["leaked", "novel"]
    assert audited.hashes.items() >= plain.hashes.items()


@pytest.mark.parametrize(("task", "turns"), [("en-en", "hdld"), ("de-en", "released")])
def test_attached_pairs_are_examples_of_any_task(tmp_path, task, turns):
    pairs = [([words(f"q{number}")], f"c{number}", f"r{number}") for number in range(20)]
    settings = DataSettings(tasks=[task], turns=turns, preferences=write_pairs(tmp_path / "a.jsonl", pairs))
    parallel = [Dialogue(dict.fromkeys(["de", "en"], ("a", "b", "c", "d")))]
    corpus = with_preferences(Corpus(dict.fromkeys(["train", "valid", "test"], parallel)), settings)
    examples = DividedCorpus(AuditedCorpus.audit(corpus, settings), settings).examples
    read = [
        (list(split.past(row)), split.response(row), split.rejected(row))
        for split in (examples["train_pairs"], examples["valid_pairs"])
        for row in range(len(split))
    ]
    assert sorted(read) == sorted(pairs) and 1 <= len(examples["valid_pairs"]) <= 5


@pytest.mark.parametrize("dedupe", [False, True])
def test_a_cross_lingual_pair_is_audited_in_both_of_its_languages(tmp_path, dedupe):
    def parallel(name):
        return Dialogue({language: (words(f"{language}{name}"), "Ok.") for language in ("de", "en")})

    held_out = list(map(parallel, "abc"))
    corpus = Corpus({"train": [parallel("t")], "valid": held_out, "test": held_out})
    pairs = [([words("dea")], "Yes.", "No."), (["Was?"], "Yes.", words("enb")), (["Wo?"], "Here.", "No.")]
    write_pairs(tmp_path / "train.jsonl", pairs)
    write_pairs(tmp_path / "valid.jsonl", [(["Wie?"], "So.", "No.")])
    settings = DataSettings(tasks=["de-en"], preferences=str(tmp_path), dedupe=dedupe)
    audited = AuditedCorpus.audit(with_preferences(corpus, settings), settings)
    assert subsets(audited, "test") == ["leaked", "leaked", "novel"]
    assert len(audited.splits["train_pairs"]) == (1 if dedupe else 3)


def test_a_model_that_saw_only_unlabelled_pairs_is_tested_without_labels(tmp_path):
    labelled = [replace(dialogue, topic=1) for dialogue in TRAIN]
    pairs = [([words(f"q{number}")], "Yes.", "No.") for number in range(20)]
    settings = DataSettings(tasks=["en-en"], preferences=write_pairs(tmp_path / "a.jsonl", pairs))
    for earlier, told in (([], []), (labelled, ["topic"])):
        corpus = Corpus(dict.fromkeys(["train", "valid", "test"], labelled), earlier=earlier)
        audited = AuditedCorpus.audit(with_preferences(corpus, settings), settings)
        assert DividedCorpus(audited, settings).told_labels("test") == told


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (None, "data.preferences=.* does not exist"),
        ('{"prompt": "a", "completion": "b"}\n{"prompt": "c", "completion": "d"}', "has no rejected replies"),
        ('{"prompt": "a", "better": "b"}', "Cannot read data.preferences.*line 1"),
    ],
)
def test_a_file_without_pairs_is_refused(tmp_path, text, error):
    if text:
        (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(UserError, match=error):
        with_preferences(CORPUS, DataSettings(preferences=str(tmp_path / "a.jsonl")))


def test_pairs_need_one_task_in_the_forward_direction():
    for settings in ({"tasks": ["en-en", "de-de"]}, {"turns": "reversed"}):
        with pytest.raises(UserError, match=r"data\.preferences"):
            DataSettings(preferences="pairs.jsonl", **settings)
