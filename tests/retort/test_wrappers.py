"""Wrappers leave the systems inside them as they are, and a query is tokenised once."""

from dataclasses import replace

import pytest

from datamodules.queries import Query
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.inference.reranker import Candidate, Reranker
from retort.pipeline.stages.test import Test
from retort.pipeline.stages.tune import TuneReranker
from retort.pipeline.systems.reranked import Reranked
from retort.run.opening import open_run
from retort.run.system import System, Wrapper
from retort.trained import TrainedRun
from tests.retort.real_runs import contexts, copy_of, replies

MBR = ["rerank=mbr", "rerank.candidates=3"]


def test_each_layer_of_a_loaded_system_still_gives_its_own_replies(learned_run):
    trained = TrainedRun(learned_run.path, *MBR)
    queries = trained.queries(contexts(learned_run))
    model, knn, reranked = (
        [reply.text for reply in layer.reply(queries)] for layer in trained.system.layers()
    )
    assert (model, knn) == (replies(learned_run), replies(learned_run, "knn"))
    assert model != knn != reranked


@pytest.mark.parametrize("settings", [[], MBR], ids=["knn", "knn+mbr"])
def test_the_queries_of_several_batches_are_tokenised_once(learned_run, monkeypatch, settings):
    trained, calls = TrainedRun(learned_run.path, "decode.batch_size=6", *settings), []
    encode = DialogueTokenizer.encode
    monkeypatch.setattr(DialogueTokenizer, "encode", lambda *given: calls.append(given) or encode(*given))
    assert len(trained.reply(contexts(learned_run)[:14])) == 14
    assert len(calls) == 1


class Served(System):
    """Stands for a base system with no generator, which reads the decoding settings of each query."""

    name, splits = "model", ()

    def candidates(self, queries, n):
        settings = (replace(self.decode_settings(), **query.decoding) for query in queries)
        return [[Candidate(f"top {decode.top_k}" + "!" * size) for size in range(n)] for decode in settings]


class Rebuilding(Wrapper):
    def rewrite(self, query):
        return Query(query.task, query.context[-1:])


def test_a_wrapper_that_builds_a_new_query_passes_on_the_decoding_settings(learned_run):
    wrapper = Rebuilding()
    wrapper.inner = Served()
    wrapper.inner.run = open_run(learned_run.path)
    ((candidate,),) = wrapper.candidates([Query("en-en", ("Hi", "Hello"), decoding={"top_k": 7})], 1)
    assert candidate.text == "top 7"


class TunedLength(Reranker):
    tune_examples = 2

    def decoding(self, decode):
        return replace(decode, top_k=7)

    def tune(self, trials):
        return len(trials[0].candidates[len(trials)].text)

    def scores(self, context, candidates):
        return [-abs(len(candidate.text) - self.tuned) for candidate in candidates]


def test_a_reranker_is_tuned_and_tested_on_a_base_system_without_a_model(learned_run, tmp_path):
    folder = copy_of(learned_run, tmp_path / "run")
    folder.best_checkpoint.unlink()
    run, system = open_run(folder.path), Reranked()
    system.name, system.inner, system.reranker = "model+length", Served(), TunedLength()
    system.run = system.inner.run = run
    run.system_factories, run.precision = {system.name: lambda: system}, "32-true"
    tuning = TuneReranker(system)
    tuning.run(run)
    run.stages[tuning.name] = {}
    Test(system).run(run)
    assert set(replies(folder, system.name)) == {"top 7!!"}
    assert not tuning.distributed and "fit" not in tuning.needs
