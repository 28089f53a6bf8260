import pytest
import torch

from retort.run.folder import RunFolder
from retort_core.files import read_json
from retrieval.indexing import index_store, open_search
from retrieval.settings import KnnSettings
from tests.retort.real_runs import SMALL, curves, retort
from tests.retrieval.stores import by_differences, clustered, store_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("model", ["tiny", "adalabel", "hdld"])
def test_every_stage_runs_in_mixed_precision(tmp_path, model, precision):
    settings = [f"model={model}", f"trainer.precision={precision}", "trainer.accelerator=gpu", "knn=adaptive"]
    size = ["data.limit=60", "trainer.max_steps=60", "decode.beams=3"]
    # CUDA does not survive a fork.
    done = retort("train", *SMALL, *settings, *size, f"run_dir={tmp_path}", fresh=True)
    assert done.returncode == 0, done.stderr
    losses = [record["train/loss"] for record in curves(RunFolder(tmp_path)) if "train/loss" in record]
    assert losses[-1] < losses[0]
    assert read_json(RunFolder(tmp_path).metrics)["systems"]["knn"]["en-en"]["all"]["f1_char"] > 0


@pytest.mark.parametrize(("index", "least_recall"), [("exact", 1.0), ("auto", 0.85), ("IVF4096,PQ64", 0.85)])
def test_search_on_the_gpu_finds_the_nearest_keys(tmp_path, index, least_recall):
    device, keys, queries = torch.device("cuda", 0), clustered(20_000, 128), clustered(50, 128, seed=1)
    store = store_of(tmp_path, keys)
    index_store(store, KnnSettings(index=index), device, lambda: queries.to(device))
    found = open_search(store, KnnSettings(index=index), device)(queries.to(device), 8)
    assert all(column.is_cuda for column in found)
    expected = by_differences(keys, queries, 8).indices
    assert (found.entries.cpu()[:, :, None] == expected[:, None]).any(dim=1).float().mean() >= least_recall
