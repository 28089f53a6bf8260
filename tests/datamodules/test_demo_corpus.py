"""The demo corpus: where its files come from, and what they are built to show."""

import pytest
import sacrebleu

from datamodules.corpora import demo
from datamodules.dialogue import ReadRequest
from evaluation.scores.baselines import BASELINES, Task, TrainingExamples, labelled_replies
from retort_core.errors import UserError
from tests.small_models import demo_corpus


def test_the_generator_writes_the_shipped_files(tmp_path):
    from datamodules.corpora.demo_generator import write_corpus

    write_corpus(tmp_path)
    written, shipped = (
        {path.name: path.read_text("utf-8") for path in folder.glob("*.txt")}
        for folder in (tmp_path, demo.FOLDER)
    )
    assert len(shipped) == 12 and written == shipped


def test_the_demo_is_read_in_four_languages_and_says_what_it_is(tmp_path, caplog):
    corpus = demo.read(ReadRequest(None, ("de", "it", "zh")))
    assert [len(split) for split in corpus.splits.values()] == [100, 48, 48]
    assert set(corpus.splits["test"][0].utterances) == {"en", "de", "it", "zh"}
    (note,) = corpus.notes
    assert all(words in note for words in ("demo", "generated", "model-written", "built to show"))
    assert not caplog.records
    with pytest.raises(UserError, match=r"data\.root is set.*data=custom"):
        demo.read(ReadRequest(tmp_path, ("en",)))


@pytest.mark.parametrize("split", ["valid", "test"])
def test_each_held_out_split_has_enough_novel_and_leaked_dialogues_for_verdicts(split):
    corpus = demo_corpus(None)
    counts = {name: corpus.in_subset(split, name).sum() for name in ("novel", "clean", "leaked")}
    assert counts == {"novel": 32, "clean": 36, "leaked": 12}


def test_no_held_out_dialogue_is_in_both_splits_or_twice_in_one():
    splits = demo_corpus(None).splits
    held_out = [dialogue.utterances["en"] for dialogue in (*splits["valid"], *splits["test"])]
    assert len(set(held_out)) == len(held_out)


def responses_and_labels(dialogues):
    responses, labels = [], []
    for dialogue in dialogues:
        for turn in range(1, len(dialogue)):
            responses.append(dialogue.utterances["en"][turn])
            known = {"topic": dialogue.topic, "act": dialogue.acts[turn], "emotion": dialogue.emotions[turn]}
            labels.append(frozenset(known.items()))
    return responses, labels


def test_the_labels_do_not_give_the_reply_away():
    splits = demo_corpus(None).splits
    (known, known_labels), (references, labels) = (
        responses_and_labels(splits[name]) for name in ("train", "test")
    )
    task = Task(TrainingExamples([[]] * len(known), known), [[]] * len(references), seed=0)
    replies = labelled_replies(BASELINES["random"], task, known_labels, labels)
    assert sacrebleu.corpus_bleu(replies, [references]).score < 10
