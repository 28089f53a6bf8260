"""`knn.index=auto` reaches its recall, whichever probes and re-ranking a preset brings."""

import pytest
import torch

from retrieval.datastore import Datastore
from retrieval.indexing import open_search
from retrieval.settings import KnnSettings
from tests.retrieval.stores import CPU
from tests.retrieval.test_search import searching, share_found


@pytest.mark.parametrize(
    "effort",
    [{"probes": 32, "rerank": 0}, {"probes": 1}, {"probes": 1000, "rerank": 1}],
    ids=["the paper's", "few probes", "many probes"],
)
def test_the_automatic_index_raises_an_effort_that_is_too_low(tmp_path, effort):
    points = torch.randn(3400, 32, generator=torch.Generator().manual_seed(0))
    keys, validation_queries, test_queries = points.split([3000, 200, 200])
    store = Datastore(searching(tmp_path, keys, validation_queries, **effort).store.folder)
    assert share_found(open_search(store, KnnSettings(**effort), CPU), keys, test_queries, 16) >= 0.9
    index = store.manifest["index"]
    assert index["factory"].endswith("x4fs") and index["recall"]["probes"] >= effort["probes"]


def test_an_index_of_an_earlier_release_searches_as_it_was_measured(tmp_path):
    keys, queries = torch.randn(3200, 32, generator=torch.Generator().manual_seed(0)).split([3000, 200])
    effort = {"probes": 32, "rerank": 0}
    named = searching(tmp_path, keys, queries, index="IVF64,PQ32x4fs", **effort)
    named.store.manifest["index"]["requested"] = "auto"
    reopened = open_search(named.store, KnnSettings(**effort), CPU)
    assert torch.equal(reopened(queries, 16).entries, named(queries, 16).entries)
