from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from nltk import ngrams

from evaluation.predictions import read_predictions
from lightning_modules.inference.reranker import Candidate
from lightning_modules.methods.hdld.module import Hdld
from retort.experiment import build
from retort.pipeline.systems.mbr import Mbr, MbrOptions
from retort.pipeline.systems.mmi import Mmi, MmiOptions
from retort.run.folder import RunFolder
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json
from retort_core.text import word_tokens
from tests.retort.real_runs import SMALL, contexts, eval_here, replies, train_here

pytestmark = pytest.mark.usefixtures("without_report")

LEARNS = ["data.labels=false", "data.limit=4", "trainer.max_steps=30", "optim.lr=0.02", "knn=none"]


def test_mbrs_utility_is_the_sum_of_three_f1s_against_the_other_candidates():
    texts = ["yes yes yes please", "Yes, please", "no", "", "yes yes no thanks", "no"]

    def f1(one, other, order):
        ours, theirs = (Counter(ngrams(word_tokens(text), order)) for text in (one, other))
        return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())

    expected = [
        sum(f1(text, other, n) for other in texts[:at] + texts[at + 1 :] for n in (1, 2, 3))
        for at, text in enumerate(texts)
    ]
    assert Mbr(MbrOptions()).scores([], [Candidate(text, 0) for text in texts]) == pytest.approx(expected)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("run"), *LEARNS)


def test_mbr_is_a_further_system_and_serves_a_run_that_had_none(run, tmp_path):
    settings = ["rerank=mbr", "rerank.candidates=4"]
    again = eval_here(run.path, tmp_path / "again", *settings)
    assert replies(again) == replies(run) != replies(again, "model+mbr")
    assert TrainedRun(run.path, *settings).reply(contexts(run)) == replies(again, "model+mbr")


def test_mmi_adds_a_reversed_runs_score_of_the_last_utterance(run, tmp_path):
    backward = train_here(tmp_path / "backward", *LEARNS, "data.turns=reversed")
    assert replies(backward, "parrot")[0] == last_turns(run)[-1]
    settings = ["rerank=mmi", "rerank.candidates=4", f"rerank.backward={backward.path}"]
    tuned = eval_here(run.path, tmp_path / "tuned", *settings, "rerank.weight=3", "rerank.tune_examples=10")
    chosen, scorer = read_json(tuned.reranker_tuning("model+mmi")), TrainedRun(backward.path)
    expected = []
    for context, found in zip(contexts(run), TrainedRun(run.path).candidates(contexts(run), 4), strict=True):
        scores = scorer.score([[own.text] for own in found], [context[-1]] * len(found))
        totals = [
            own.log_probability + 3 * score + chosen["length_bonus"] * len(word_tokens(own.text))
            for own, score in zip(found, scores, strict=True)
        ]
        expected.append(found[totals.index(max(totals))].text)
    assert chosen["weight"] == 3 and replies(tuned, "model+mmi") == expected == TrainedRun(tuned.path).reply(
        contexts(run)
    )
    with pytest.raises(UserError, match=r"data\.turns=reversed"):
        eval_here(run.path, tmp_path / "forward", "rerank=mmi", f"rerank.backward={run.path}")
    with pytest.raises(UserError, match="must have the task en-de"):
        train_here(tmp_path / "other", *settings, "data.tasks=de-en")


def test_mmi_with_nothing_to_tune_on_keeps_the_users_value_and_fixes_the_other():
    assert Mmi(MmiOptions(length_bonus=2)).tune([]) == {"weight": 0.5, "length_bonus": 2}


def last_turns(run):
    """The responses of the first test dialogue."""
    return [row.reference for row in read_predictions(run.predictions("model")) if row.dialogue == "0"]


@pytest.mark.release
def test_mmi_takes_hdlds_own_backward_model(tmp_path):
    settings = ["model=hdld", "knn=none", "data.limit=2", "data.tasks=de-en", "trainer.max_steps=2"]
    run = eval_here(
        train_here(tmp_path / "run", *settings).path,
        tmp_path / "mmi",
        "rerank=mmi",
        "rerank.candidates=2",
        "rerank.tune_examples=4",
    )
    method, (_, data) = (
        Hdld.load_from_checkpoint(RunFolder(tmp_path / "run").last_checkpoint).eval(),
        build(*SMALL, *settings),
    )
    examples = data.examples["train"]
    row = int((examples.dialogue == 0).sum()) - 1  # whose future is its response alone
    batch = data.encoded("train").viewed(method.views).training_batch(np.array([row]), np.zeros((1, 3), bool))
    with torch.no_grad():
        expected = method.backward_backbone.score(replace(batch, forward=batch.backward)).tolist()
    mmi = TrainedRun(run.path).system.reranker
    found = mmi.backward_scores("de-en", [examples.response(row)], examples.past(row)[-1:])
    assert found == pytest.approx(expected, abs=1e-4)


def test_mmi_without_a_backward_model_is_refused_before_training(run, tmp_path):
    for attempt in (lambda: train_here(tmp_path, "rerank=mmi"), lambda: TrainedRun(run.path, "rerank=mmi")):
        with pytest.raises(UserError, match="needs a backward model"):
            attempt()
    assert not RunFolder(tmp_path).curves.exists()
