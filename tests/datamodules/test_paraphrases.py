import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from datamodules.additions import with_additions
from datamodules.audit import paraphrases
from datamodules.audit.audited import AuditedCorpus
from datamodules.audit.paraphrases import find_paraphrases
from datamodules.dialogue import Corpus, Dialogue
from datamodules.examples import DividedCorpus
from datamodules.settings import DataSettings
from retort_core.text import letter_tokens


def dialogue(*utterances):
    return Dialogue({"en": utterances})


def made_up(seed, count):
    random = np.random.default_rng(seed)
    return [
        dialogue(*(" ".join(f"w{n % 3000}" for n in random.zipf(1.1, 12)) for _ in range(2)))
        for _ in range(count)
    ]


def reworded(original):
    """The same words, with no 4-gram in common."""
    return dialogue(*(" ".join(reversed(text.split())) for text in original.utterances["en"]))


def subset_of(train, held_out):
    corpus = AuditedCorpus.audit(Corpus({"train": train, "valid": [], "test": [held_out]}), DataSettings())
    return next(name for name in ("leaked", "novel", "clean") if corpus.in_subset("test", name)[0])


def test_the_cosines_are_scikit_learns():
    train, held_out = [*made_up(0, 1100), dialogue("", "?")], [*made_up(1, 150), dialogue("unknown", "words")]
    texts = [[" ".join(own.utterances["en"]) for own in split] for split in (train, held_out)]
    vectorizer = TfidfVectorizer(analyzer=letter_tokens, sublinear_tf=True)
    cosines = (vectorizer.fit_transform(texts[0]) @ vectorizer.transform(texts[1]).T).toarray()
    found = find_paraphrases(train, held_out)
    assert [own.cosine for own in found] == pytest.approx(cosines.max(axis=0), abs=1e-5)
    assert [own.closest for own in found] == [*cosines.argmax(axis=0)[:-1], None]


def test_one_shared_word_is_no_paraphrase_of_a_tiny_training_set():
    known = dialogue("The gate squeaks.", "Again?", "Yes.", "Oil the hinge.")
    assert subset_of([known], dialogue("Is the oven on?", "Since noon.")) == "novel"
    assert subset_of([known], dialogue("Squeaks the gate, Tom?", "Yes, again.", "The hinge: oil!")) == "clean"


def test_unknown_words_count_in_the_cosine_once_they_are_most_of_a_dialogue():
    train, held_out = ["a b c", "a d"], ["a b x y z", "c x y y"]
    vectorizer = TfidfVectorizer(analyzer=str.split, sublinear_tf=True, vocabulary=list("abcdxyz"))
    cosines = (vectorizer.fit_transform(train) @ vectorizer.transform(held_out).T).toarray().max(axis=0)
    found = find_paraphrases(list(map(dialogue, train)), list(map(dialogue, held_out)))
    assert [similarity.cosine for similarity in found] == pytest.approx(cosines, abs=1e-5)


def test_a_large_corpus_loses_no_paraphrase_that_is_made_of_common_words():
    random = np.random.default_rng(0)
    words = random.zipf(1.2, (21_300, 10)) % 400
    texts = [" ".join(f"w{n}" for n in own) for own in words.tolist()]
    train, held_out = texts[:21_000], texts[21_000:]
    vectorizer = TfidfVectorizer(analyzer=str.split, sublinear_tf=True)
    cosines = (vectorizer.fit_transform(train) @ vectorizer.transform(held_out).T).toarray().max(axis=0)
    found = find_paraphrases(list(map(dialogue, train)), list(map(dialogue, held_out)))
    ours, reached = np.array([own.cosine for own in found]), cosines >= 0.5
    assert 30 < reached.sum() < 270 and (ours >= 0.5).tolist() == reached.tolist()
    assert ours[reached] == pytest.approx(cosines[reached], abs=1e-5)


@pytest.mark.parametrize("common", [1, 20])
def test_skipping_common_words_changes_no_paraphrase_and_no_removal(monkeypatch, common):
    train = made_up(0, 300)
    halves = [dialogue(own.utterances["en"][0], "w1 w2 w3") for own in train[::3]]
    held_out = [*halves, dialogue("w1 w2"), dialogue(""), *made_up(1, 20)]

    def verdicts():
        found = find_paraphrases(train, held_out)
        alike = {n: (own.closest, round(own.cosine, 4)) for n, own in enumerate(found) if own.cosine >= 0.5}
        return alike, paraphrases.without_paraphrases(train, held_out)

    alike, kept = verdicts()
    monkeypatch.setattr(paraphrases, "_COMMON_DIALOGUES", common)
    monkeypatch.setattr(paraphrases, "_PAIRS_PER_BATCH", 500)
    assert verdicts() == (alike, kept) and 0 < len(alike) < len(held_out)


@pytest.fixture
def corpus():
    train = made_up(0, 200)
    test = [train[0], reworded(train[1]), *made_up(1, 3)]
    return Corpus({"train": train, "valid": [*map(reworded, train[2:4]), *made_up(2, 48)], "test": test})


@pytest.mark.parametrize(("dedupe", "removed"), [(False, 0), ("true", 1), ("novel", 4)])
def test_dedupe_removes_copies_or_paraphrases_too_and_keeps_the_subsets(corpus, dedupe, removed):
    audited = AuditedCorpus.audit(corpus, DataSettings(dedupe=dedupe))
    assert audited.splits["train"] == corpus.splits["train"][removed:]
    assert (audited.leaked["test"], audited.paraphrases["test"]) == ([0], [1])


def test_an_added_paraphrase_ends_a_dialogues_novelty(corpus):
    added = with_additions(
        AuditedCorpus.audit(corpus, DataSettings()), [reworded(corpus.splits["test"][3])], 0.25
    )
    assert added.in_subset("test", "novel").tolist() == [False, False, True, False, True]


@pytest.mark.parametrize(("valid", "enough"), [(slice(12), True), (slice(11), False), (slice(2, 5), True)])
def test_a_choice_takes_ten_novel_examples_unless_there_are_no_others(corpus, valid, enough):
    corpus.splits["valid"] = corpus.splits["valid"][valid]
    divided = DividedCorpus(AuditedCorpus.audit(corpus, DataSettings()), DataSettings())
    assert divided.can_choose_on("novel") == enough and divided.can_choose_on("clean")


UNRELATED = {
    "hindi": [("पीली दीवार थी", "मीठा नीर"), ("पाली दावार था", "माठा नार")],
    "emoji": [("🌧️", "☂️"), ("🎂", "🎉")],
    "words and emoji": [("ok 🌧️", "☂️"), ("ok 🎂", "🎉")],
    "punctuation": [(":)", ";)"), ("?!", "...")],
    "japanese": [
        ("あしたのかいぎはなんじからですか。", "じゅうじからだとおもいます。しりょうをもってきてください。"),
        ("このりんごはいくらですか。", "ひとつひゃくえんです。とてもあまいですから、たべてみてください。"),
    ],
    "thai": [
        ("พรุ่งนี้ประชุมกี่โมงครับ", "สิบโมงครับ กรุณานำเอกสารมาด้วยนะครับ"),
        ("มะม่วงนี้ราคาเท่าไรครับ", "ลูกละยี่สิบบาทครับ หวานมากเลยนะครับ"),
    ],
}


@pytest.mark.parametrize("name", UNRELATED)
def test_unrelated_dialogues_stay_clean_in_any_script_and_a_copy_does_not(name):
    known, other = (dialogue(*own) for own in UNRELATED[name])
    assert subset_of([known], other) != "leaked" and subset_of([known], known) == "leaked"


@pytest.mark.parametrize(("name", "ending"), [("japanese", "ね"), ("thai", "จ้ะ")])
def test_a_particle_does_not_hide_a_copy_without_spaces(name, ending):
    known, other = UNRELATED[name]
    train = [dialogue(*known), dialogue(*other)]
    assert subset_of(train, dialogue(*(text.rstrip("。") + ending for text in known))) == "leaked"
    assert subset_of(train[:1], train[1]) == "novel"
