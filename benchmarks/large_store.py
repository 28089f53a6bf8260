"""Measure the memory needed to build and search a large datastore. Linux only.

Usage: `python benchmarks/large_store.py [--keys N]`. The script measures N and N/10 synthetic keys, and
extrapolates linearly to 20 million.
"""

import json
import re
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch
import typer

from retrieval.datastore import Datastore, Provenance, ShardWriter
from retrieval.indexing import index_store, open_search
from retrieval.settings import KnnSettings
from speed.measuring import Figures, in_own_process

KEY_WIDTH, PROJECTED_KEYS = 1024, 20_000_000
# A synthetic key is a random cluster's centre, plus noise from a subspace of _NOISE_RANK dimensions.
_KEYS_PER_WRITE, _CLUSTERS, _NOISE_RANK = 4096, 5000, 32


def anonymous_memory_gb() -> float:
    """Return this process's anonymous memory. Memory-mapped keys do not count: the OS can evict them."""
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def measure(size: int) -> Figures:
    torch.manual_seed(0)
    centres, directions = (
        torch.randn(_CLUSTERS, KEY_WIDTH),
        torch.randn(_NOISE_RANK, KEY_WIDTH) / _NOISE_RANK**0.5,
    )
    peaks, stage = dict[str, float](), "store"

    def keys(count: int) -> torch.Tensor:
        return centres[torch.randint(_CLUSTERS, (count,))] + torch.randn(count, _NOISE_RANK) @ directions

    def track_peak_memory() -> None:
        while True:
            peaks[stage] = max(peaks.get(stage, 0.0), anonymous_memory_gb())
            time.sleep(0.01)

    threading.Thread(target=track_peak_memory, daemon=True).start()
    settings, cpu = KnnSettings(), torch.device("cpu")
    with tempfile.TemporaryDirectory() as scratch:
        shard = ShardWriter(Path(scratch) / "shard", settings.key_dtype)
        for start in range(0, size, _KEYS_PER_WRITE):
            count = min(_KEYS_PER_WRITE, size - start)
            shard.add(start, keys(count), torch.zeros(count), np.zeros((count, 4)))
        store = Datastore.merge(Path(scratch) / "store", [shard], Provenance("", "", "final"), "")
        stage = "index"
        index_store(store, settings, cpu, lambda: keys(256))
        stage = "search"
        search = open_search(store, settings, cpu)
        for _ in range(32):
            search(keys(128), 64)
        disk = {path.stem: path.stat().st_size / 1e9 for path in store.folder.glob("[ki]*")}
    return {
        "keys": size,
        "factory": store.manifest["index"]["factory"],
        "peak_gb": dict(peaks),
        "disk_gb": disk,
    }


def main(keys: int = 2_000_000) -> None:
    small, large = (in_own_process(measure, size) for size in (keys // 10, keys))
    extrapolation_factor = (PROJECTED_KEYS - large["keys"]) / (large["keys"] - small["keys"])
    projected = {
        kind: {
            name: value + extrapolation_factor * (value - small[kind][name])
            for name, value in large[kind].items()
        }
        for kind in ("peak_gb", "disk_gb")
    }
    print(
        json.dumps({"measured": [small, large], "projected": {"keys": PROJECTED_KEYS, **projected}}, indent=2)
    )


if __name__ == "__main__":
    typer.run(main)
