from dataclasses import replace

import numpy as np
import pytest
import torch

from retort_core.errors import UserError
from retort_core.files import write_json
from retrieval.datastore import Datastore, ShardWriter
from tests.retrieval.stores import PROVENANCE, clustered, store_of


@pytest.mark.parametrize("shard_count", [1, 2, 7])
def test_entries_come_in_order_of_place_however_they_were_sharded(tmp_path, shard_count):
    keys, tokens, origins = clustered(20, 6), torch.arange(20), np.arange(80).reshape(20, 4)
    shards = [ShardWriter(tmp_path / str(number), "float32") for number in range(shard_count)]
    for place, rows in enumerate(np.split(np.arange(20), [1, 4, 12, 13])):
        shards[place % shard_count].add(place, keys[rows], tokens[rows], origins[rows])
    store = Datastore.merge(tmp_path / "store", shards, PROVENANCE, "train-hash")
    for stored, given in ((store.keys, keys), (store.tokens, tokens), (store.origins, origins)):
        np.testing.assert_array_equal(stored, given)


@pytest.mark.parametrize("field", ["weights", "tokenizer", "key_layer"])
def test_a_store_of_another_model_is_refused_by_name(tmp_path, field):
    folder = store_of(tmp_path, clustered(5, 4)).folder
    assert len(Datastore(folder, PROVENANCE)) == 5
    with pytest.raises(UserError, match=f"in its {field}"):
        Datastore(folder, replace(PROVENANCE, **{field: "other"}))


def test_only_the_stores_own_split_is_refused(tmp_path):
    store = store_of(tmp_path, clustered(5, 4))
    store.refuse_own_split("test-hash")
    with pytest.raises(UserError, match="would find itself"):
        store.refuse_own_split("train-hash")


def test_keys_beyond_float16_are_refused_and_fit_float32(tmp_path):
    keys = torch.tensor([[1.0, 70_000.0]])
    with pytest.raises(UserError, match=r"knn\.key_dtype=float32"):
        store_of(tmp_path, keys, "float16")
    assert not list(tmp_path.iterdir())
    assert store_of(tmp_path, keys).keys.tolist() == keys.tolist()


@pytest.mark.parametrize("name", ["keys.bin", "tokens.bin", "origins.bin", "manifest.json"])
def test_a_truncated_file_is_named(tmp_path, name):
    folder = store_of(tmp_path, clustered(5, 4)).folder
    (folder / name).write_bytes((folder / name).read_bytes()[:-4])
    with pytest.raises(UserError, match=name):
        Datastore(folder)


def test_a_newer_format_is_refused(tmp_path):
    store = store_of(tmp_path, clustered(5, 4))
    write_json(store.folder / "manifest.json", store.manifest | {"format": 99})
    with pytest.raises(UserError, match="format 99"):
        Datastore(store.folder)
