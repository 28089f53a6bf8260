import sys
from importlib import import_module
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from retort_core.errors import UserError
from retort_core.files import read_json
from retrieval.datastore import Datastore, ShardWriter
from retrieval.index_choice import check_for_gpu, choose_index
from retrieval.indexing import INDEX_FILE, check_index, index_store, open_search
from retrieval.search import ExactSearch
from retrieval.settings import KnnSettings
from tests.pretend_device import DEVICE, pretend_device
from tests.retrieval.stores import CPU, PROVENANCE, by_differences, clustered, store_of


def searching(folder, keys, queries=None, **settings):
    settings = KnnSettings(**settings)
    store = store_of(folder, keys)
    index_store(store, settings, CPU, lambda: keys[:50] + 0.01 if queries is None else queries)
    return open_search(store, settings, CPU)


@pytest.mark.parametrize("clusters", [1, 3])
def test_exact_search_tells_close_keys_apart_as_float64_differences_do(tmp_path, clusters):
    torch.manual_seed(0)
    keys = 30 * (1 - torch.arange(20_000)[:, None] % clusters) + 0.003 * torch.randn(20_000, 16)
    queries = keys[::500] + 0.0005 * torch.randn(40, 16)
    expected = by_differences(keys, queries, 8)
    in_float32 = (keys.square().sum(1) - 2 * queries @ keys.T).argmin(dim=1)
    assert (in_float32 != expected.indices[:, 0]).float().mean() > 0.5, "the case should be a hard one"
    found = ExactSearch(store_of(tmp_path, keys))(queries, 8)
    assert torch.equal(found.entries, expected.indices)
    assert torch.equal(found.tokens, expected.indices + 1)
    torch.testing.assert_close(found.distances, expected.values.float(), atol=0, rtol=1e-5)


@pytest.mark.parametrize("k", [1, 16, 300])
def test_exact_search_on_a_device_finds_the_same_neighbours_without_float64_or_a_wait(tmp_path, k):
    class NoFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            assert getattr(result, "dtype", None) != torch.float64
            return result

    keys, queries = 100 + clustered(40_000, 12), 100 + clustered(9, 12, seed=1)
    search, expected = ExactSearch(store_of(tmp_path, keys)), by_differences(keys, queries, k)
    with torch.autocast("cpu"), NoFloat64():
        on_host = search(queries, k)
    with pretend_device() as device:
        search(on_device := queries.to(DEVICE), k)
        before = device.waits.total()
        found = search(on_device, k)
        assert device.waits.total() == before
        found = found.to(CPU)
    for neighbours in (on_host, found):
        assert torch.equal(neighbours.entries.sort().values, expected.indices.sort().values)


def test_neighbours_say_where_they_came_from(tmp_path):
    keys, shard = clustered(3, 4), ShardWriter(tmp_path / "shard", "float32")
    shard.add(0, keys, torch.arange(3), np.arange(12).reshape(3, 4))
    origins = ExactSearch(Datastore.merge(tmp_path / "store", [shard], PROVENANCE, ""))(keys[2:], 4).origins
    assert [column[0, 0] for column in origins] == [8, 9, 10, 11] and origins.dialogue[0, 3] == -1


@pytest.mark.parametrize("index", ["auto", "IVF4096,PQ64"])
@pytest.mark.parametrize(
    ("entries", "width"),
    [(1, 16), (100, 16), (100, 13), (1500, 30), pytest.param(10_000, 13, marks=pytest.mark.release)],
)
def test_stores_of_any_size_and_width_find_their_neighbours(tmp_path, capfd, index, entries, width):
    keys, queries = clustered(entries, width), clustered(50, width, seed=1)
    search = searching(tmp_path / "données", keys, index=index)
    assert (search.store.folder / INDEX_FILE).exists() == (entries > 1000)
    found, expected = search(queries, 4), by_differences(keys, queries, 4)
    assert found.entries.shape == (50, 4)
    recall = (found.entries[:, :, None] == expected.indices[:, None]).any(dim=1).float().mean()
    assert recall > 0.7 if entries > 1000 else recall == 1
    real = found.entries >= 0
    true_distances = (keys[found.entries] - queries[:, None]).square().sum(dim=2)
    torch.testing.assert_close(found.distances[real], true_distances[real])
    assert not capfd.readouterr().err


@pytest.mark.parametrize(("index", "rerank"), [("exact", 0), ("Flat", 0), ("Flat", 4)])
def test_a_missing_neighbour_is_infinitely_far(tmp_path, index, rerank):
    found = searching(tmp_path, clustered(3, 8), index=index, rerank=rerank)(clustered(2, 8, seed=1), 5)
    assert found.distances[:, :3].isfinite().all() and found.distances[:, 3:].isinf().all()
    assert found.entries[:, 3:].tolist() == [[-1, -1]] * 2


@pytest.mark.parametrize("index", ["HNSW16", "IVF8,SQ8", "OPQ2_8,IVF8,PQ2x4", "PCA8,Flat"])
def test_other_faiss_indexes_pass_the_check_and_work(tmp_path, index):
    check_index(KnnSettings(index=index), CPU)
    keys = clustered(400, 12)
    found = searching(tmp_path, keys, index=index, rerank=16)(keys[:20], 2)
    assert found.entries[:, 0].tolist() == list(range(20))


def test_the_index_is_fitted_to_the_store_and_the_log_says_so(caplog):
    caplog.set_level("INFO")
    assert choose_index("IVF4096,PQ64", 2_000_000, 1024, on_gpu=False) == "IVF4096,PQ64"
    assert not caplog.text
    assert choose_index("IVF4096,PQ64", 3900, 100, on_gpu=False) == "IVF100,PQ50"
    assert "Using IVF100,PQ50" in caplog.text
    assert choose_index("IVF4096,PQ64", 200, 128, on_gpu=False) == "exact"
    assert "so the search is exact" in caplog.text


def test_the_automatic_index_finds_the_neighbours_of_a_narrow_model(tmp_path):
    # As in a real store, a frequent token's keys lie close together.
    torch.manual_seed(0)
    keys = torch.randn(20, 128).repeat(100, 1) + 0.15 * torch.randn(2000, 128)
    assert searching(tmp_path, keys[200:], keys[:200]).store.manifest["index"]["recall"]["value"] > 0.9


@pytest.mark.release
def test_the_automatic_index_finds_the_neighbours_when_a_few_dimensions_dwarf_the_rest(tmp_path, caplog):
    # As in GPT-2, whose largest dimension varies over 2,000 times as much as a usual one.
    torch.manual_seed(0)
    keys = torch.randn(4200, 8) @ torch.randn(8, 256) / 8**0.5
    keys[:, :4] = 30 * torch.randn(4200, 4)

    def index_of(name, keys, **settings):
        return searching(tmp_path / name, keys[200:], keys[:200], **settings).store.manifest["index"]

    automatic = index_of("auto", keys)
    assert automatic["recall"]["value"] > 0.9 and not caplog.text
    unrotated = index_of("unrotated", keys, index=automatic["factory"].removeprefix("RR,"))
    assert unrotated["recall"]["value"] < automatic["recall"]["value"] - 0.1
    assert index_of("even", keys[:, 4:])["factory"].startswith("IVF")


def share_found(search, keys, queries, k):
    found, expected = search(queries, k).entries, by_differences(keys, queries, k).indices
    return (found[:, :, None] == expected[:, None]).any(dim=1).float().mean().item()


def test_the_automatic_index_searches_harder_until_its_recall_is_enough_and_a_named_one_does_not(tmp_path):
    # Without clusters, the nearest keys lie in many lists.
    keys, queries, others = torch.randn(3400, 32, generator=torch.Generator().manual_seed(0)).split(
        [3000, 200, 200]
    )
    store = Datastore(searching(tmp_path, keys, queries).store.folder)
    reopened = open_search(store, KnnSettings(), CPU)
    assert share_found(reopened, keys, others, 16) >= 0.9 and share_found(reopened, keys, others, 1) >= 0.9
    assert store.manifest["index"]["factory"].endswith("x4fs")

    as_released = KnnSettings(index=store.manifest["index"]["factory"], probes=16, rerank=3)
    built = (store.folder / INDEX_FILE).stat().st_ino
    index_store(store, as_released, CPU, lambda: queries)
    share = share_found(open_search(store, as_released, CPU), keys, queries, 16)
    assert store.manifest["index"]["recall"]["value"] == pytest.approx(share, abs=1e-3) and share < 0.8
    assert (store.folder / INDEX_FILE).stat().st_ino == built


@pytest.mark.parametrize(("spread", "factory"), [(0.02, "SQ8"), (1e-4, "exact")])
def test_the_automatic_index_gives_way_to_a_finer_one(tmp_path, spread, factory):
    # Its codes are fitted to the widely spread keys, and cannot tell those of the dense cluster apart.
    torch.manual_seed(0)
    keys, queries = torch.randn(3000, 16), spread * torch.randn(50, 16)
    keys[:1500] *= spread
    search = searching(tmp_path, keys, queries)
    assert share_found(search, keys, queries, 16) >= 0.9
    assert search.store.manifest["index"]["factory"].endswith(factory)
    assert (search.store.folder / INDEX_FILE).exists() == (factory != "exact")


def test_the_automatic_index_depends_on_the_device():
    assert choose_index("auto", 200_000, 768, on_gpu=False) == "IVF1024,PQ192x4fs"
    assert choose_index("auto", 200_000, 768, on_gpu=True) == "IVF1024,PQ96"


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"k": 1024, "rerank": 3}, "knn.k"),
        ({"probes": 4096}, "knn.probes"),
        ({"index": "PQ8x4fs"}, "knn.index"),
    ],
)
def test_what_a_gpu_index_cannot_do_is_refused(settings, key):
    check_for_gpu(KnnSettings(), 1024)
    with pytest.raises(UserError, match=key):
        check_for_gpu(KnnSettings(**settings), 16)


def test_a_string_that_faiss_cannot_parse_is_refused():
    with pytest.raises(UserError, match=r"knn\.index=IVF64,PZ8"):
        check_index(KnnSettings(index="IVF64,PZ8"), CPU)


def test_a_truncated_index_is_named(tmp_path):
    store = searching(tmp_path, clustered(100, 8), index="Flat").store
    path = store.folder / INDEX_FILE
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(UserError, match=r"index\.faiss is damaged"):
        open_search(store, KnnSettings(), CPU)


def test_exact_search_never_imports_faiss(tmp_path):
    keys, exact = clustered(2000, 8), KnnSettings(index="exact")
    with patch.dict(sys.modules, faiss=None):  # which makes importing it an error
        for name in [name for name in sys.modules if name.partition(".")[0] == "retrieval"]:
            del sys.modules[name]
        indexing, store = import_module("retrieval.indexing"), store_of(tmp_path, keys)
        indexing.index_store(store, exact, CPU, lambda: keys[:50])
        assert indexing.open_search(store, exact, CPU)(keys[:2], 1).entries.tolist() == [[0], [1]]
        with pytest.raises(ImportError):
            import_module("retrieval.faiss_index")


@pytest.mark.parametrize("probes", [1, 32])
def test_the_manifests_recall_is_that_of_the_held_out_queries(tmp_path, probes):
    keys, queries = torch.randn(300, 8, generator=torch.Generator().manual_seed(0)).split(256)
    search = searching(tmp_path, keys, queries, index="IVF6,Flat", probes=probes)
    share = share_found(search, keys, queries, 16)
    recorded = read_json(search.store.folder / "manifest.json")["index"]["recall"]
    assert recorded == {"k": 16, "probes": probes, "rerank": 3, "value": pytest.approx(share, abs=1e-3)}
    assert (share == 1) == (probes == 32)


def test_any_copy_of_a_nearest_key_counts_toward_recall(tmp_path):
    keys = clustered(10, 8).repeat(40, 1)
    assert searching(tmp_path, keys, index="Flat").store.manifest["index"]["recall"]["value"] == 1
