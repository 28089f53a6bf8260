"""An unknown-word token is real output: one word that matches nothing."""

import json

import pytest
from nltk.translate.bleu_score import SmoothingFunction, corpus_bleu

from datamodules.tokens.tokenizer import DialogueTokenizer, TokenLayout, train_words
from evaluation.counts import score_replies
from evaluation.predictions import Prediction
from evaluation.scores.catalogue import METRICS
from evaluation.scores.subsets import DialogueCounts
from lightning_modules.inference.reranker import Candidate
from retort.commands.outside import examples, import_
from retort.commands.score import score
from retort.pipeline.systems.mbr import Mbr, MbrOptions
from tests.retort.made_up_runs import command_output

REPLIES = ["we sell {0} tea and {0} cake", "the {0} bus is late", "see you at noon"]
REFERENCES = ["we sell {0} tea and lemon cake", "the night bus is late again", "see you at {0} then"]


def filled(texts, word):
    return [text.format(word) for text in texts]


@pytest.mark.parametrize("token", ["_UNK", "<unk>", "[UNK]", "__unk__"])
@pytest.mark.parametrize("protocol", ["words", "released"])
def test_the_token_scores_as_a_word_that_no_reference_has(tmp_path, token, protocol):
    files = {tmp_path / "replies.txt": REPLIES, tmp_path / "references.txt": REFERENCES}
    for path, texts in files.items():
        path.write_text("\n".join(filled(texts, token)))
    scores = json.loads(command_output(score, *files, "--protocol", protocol, "--json"))
    replies, references = filled(REPLIES, "x"), filled(REFERENCES, "q")  # no other word has these letters
    del scores["signature"]
    assert scores == score_replies(replies, references, "en", protocol)
    expected = corpus_bleu(
        [[text.split()] for text in references],
        [text.split() for text in replies],
        (0.5, 0.5),
        SmoothingFunction().method1,
    )
    assert scores["bleu2"] == pytest.approx(100 * expected)
    assert "unknown-word token, such as <unk>: 2 of 3." in command_output(score, *files)


def test_every_built_in_metric_follows_the_rule():
    def scores(in_reply, in_reference):
        pairs = zip(filled(REFERENCES, in_reference), filled(REPLIES, in_reply), strict=True)
        rows = [Prediction(f"{row}:1", "en-en", ["hi"], *pair, False) for row, pair in enumerate(pairs)]
        return DialogueCounts.of(rows, METRICS).scores()

    assert scores("<unk>", "<unk>") == scores("x", "q")


def test_imported_replies_are_scored_and_a_note_counts_the_tokens(tmp_path):
    chats = [
        [f"where is crate {number} ?", f"crate {number} is on shelf {number * 7}"] for number in range(30)
    ]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    data = ["data=custom", f"data.root={tmp_path / 'chats.jsonl'}"]
    count = len(command_output(examples, *data).splitlines())
    (tmp_path / "replies.txt").write_text("on _UNK _UNK\n" + "on the shelf\n" * (count - 1))
    output = command_output(import_, tmp_path / "replies.txt", *data, f"run_dir={tmp_path / 'run'}")
    scores = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert scores["systems"]["model"]["en-en"]["all"]["length"] == 3
    assert "unknown-word token, such as <unk>: 1 from model." in " ".join(output.split())


def test_a_models_own_unknown_words_stay_in_its_replies():
    layout = TokenLayout(1, 2, [], {}, {}, {}, first_new_id=0)
    tokenizer = DialogueTokenizer(train_words(["we sell tea"], 20).to_str(), layout)
    (ids,) = tokenizer.encode(["today we sell hot green tea"])
    assert tokenizer.decode([[*ids, layout.eos, layout.pad]]) == ["<unk> we sell <unk> <unk> tea"]


def test_mbr_gives_no_credit_for_sharing_unknown_words():
    def utilities(*texts):
        return Mbr(MbrOptions()).scores([], [Candidate(text, 0.0) for text in texts])

    assert utilities("a <unk> cup", "a <unk> pot", "a cup") == utilities("a x cup", "a y pot", "a cup")
