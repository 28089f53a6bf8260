import numpy as np
import torch

from retrieval.datastore import Datastore, Provenance, ShardWriter

PROVENANCE = Provenance(weights="abc", tokenizer="def", key_layer="final")
CPU = torch.device("cpu")


def store_of(folder, keys, key_dtype="float32"):
    """A store whose token for entry i is i + 1."""
    shard = ShardWriter(folder / "shard", key_dtype)
    shard.add(0, keys, torch.arange(len(keys)) + 1, np.zeros((len(keys), 4)))
    return Datastore.merge(folder / "store", [shard], PROVENANCE, "train-hash")


def clustered(count, width, seed=0):
    centres = torch.randn(30, width, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    noise = 0.3 * torch.randn(count, width, generator=generator)
    return centres[torch.randint(30, (count,), generator=generator)] + noise


def by_differences(keys, queries, k):
    squared = torch.stack([(keys.double() - query.double()).square().sum(dim=1) for query in queries])
    return squared.topk(min(k, len(keys)), largest=False)
