"""The benchmarks compare like with like. Their timings are no business of a test."""

import faiss
import numpy as np
import pytest

from retort.commands.exporting import export_run
from speed.causal import compare_decoding
from speed.conversations import compare_conversations
from speed.decoding import PAPER, Decoders
from speed.hdld import compare_hdld
from speed.measuring import typical
from speed.search import compare_exact, compare_indexes
from speed.time_to_quality import trial
from speed.training import retort_training, stock_training
from tests.marks import for_release
from tests.retort.real_runs import SMALL, train_here


def test_a_few_typical_steps_cost_what_the_epoch_does():
    costs = np.random.default_rng(0).lognormal(size=1000)
    assert costs[typical(costs, 4)].mean() == pytest.approx(costs.mean(), rel=0.02)


def test_the_baselines_give_retorts_replies_and_the_true_recall(tmp_path, without_report):
    knn = ["knn.k=16", "knn.weight=0.2", "knn.temperature=10", "knn.index=Flat"]
    run = train_here(tmp_path / "run", *knn, "trainer.max_steps=30", "optim.lr=0.02")
    decoders = Decoders(run, examples=40)
    index = faiss.IndexFlatL2(decoders.store.width)
    index.add(decoders.store.keys.astype(np.float32))
    plain, mixed = decoders.ours(None)[0], decoders.ours(PAPER)[0]
    assert plain == decoders.stock(by_length=True)[0]
    assert plain != mixed == decoders.stock(by_length=False, index=index)[0]
    search = compare_indexes(decoders.store, decoders.held_out_keys(4), "IVF4,PQ2x3", tmp_path)["search"]
    assert 0 < search["baseline"]["recall"] < 0.9 < search["ours"]["recall"]
    assert compare_exact(decoders.store, decoders.held_out_keys(4))["ours"]["recall"] == 1


def test_both_sides_of_gpt_decode_write_the_same_tokens(causal_folders):
    settings = ["model=gpt", f"model.pretrained={causal_folders['gpt2']}", "data.tasks=en-en", "data.limit=2"]
    ours = compare_decoding(9, [*settings, "decode.max_tokens=3"])["ours"]
    assert (ours["replies"], ours["same_tokens_as_generate"]) == (9, 1) and ours["tokens_per_reply"] > 1


@pytest.mark.parametrize("family", ["llama", *for_release("gpt2")])
def test_both_sides_of_conversations_write_the_same_transcripts(
    causal_folders, family, tmp_path, without_report
):
    model = [
        "model=gpt",
        f"model.pretrained={causal_folders[family]}",
        "data.labels=false",
        "trainer.max_steps=0",
    ]
    figures = compare_conversations(train_here(tmp_path, *model, "knn=none", "data.test_examples=1"), 3, 4, 3)
    assert figures["baseline"]["same_transcripts_as_retort"] == 1
    assert figures["ours"]["conversations"] == 3 and figures["ours"]["tokens_per_turn"] > 1


def test_both_sides_of_a_training_benchmark_take_full_steps(tmp_path, without_report):
    export_run(train_here(tmp_path / "run", "knn=none").path, tmp_path / "plain")
    settings = [*SMALL, f"model.pretrained={tmp_path / 'plain'}"]
    sides = [retort_training(settings, 2, True), stock_training(settings, 2, True, grouped=True)]
    assert [side["examples"] for side in sides] == [16, 16]
    hdld = compare_hdld([*SMALL, "model=hdld"], 1)
    assert (hdld["ours"]["examples"], hdld["baseline"]["examples"]) == (16, 8)


def test_with_adamw_and_one_batch_both_sides_of_time_to_quality_train_the_same_model(monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    settings = [*SMALL, "model=transformer", "model.dropout=0", "data.labels=false", "optim=adamw"]
    settings += ["data.batch_size=1000"]
    # Three steps have no warm-up, whose first step has a rate of zero in `transformers`.
    stock, retort = (trial(side, settings, 0.02, 3)["perplexity"] for side in ("stock", "retort"))
    assert (
        stock == pytest.approx(retort, rel=1e-4)
        and stock < 0.9 * trial("retort", settings, 1e-9, 3)["perplexity"]
    )
