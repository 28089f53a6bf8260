"""The datastore on disk, which maps decoder states (keys) to the tokens that followed them.

Each entry has a key, the next token, and an origin: that token's location in the training split.
"""

import mmap
import os
import shutil
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from retort_core.devices import in_float32, to_device
from retort_core.errors import UserError
from retort_core.files import atomic_path, read_versioned_json, write_json

FORMAT = 2  # format 1 had no transform
TRANSFORM_FILE = "transform.safetensors"
ORIGIN_COLUMNS = ("task", "dialogue", "turn", "position")
REBUILD = "Delete the run's datastore folder, and `retort eval` will build it again."
_FILES = ("keys.bin", "tokens.bin", "origins.bin")
# To save time, a file of at least this size has its checksum verified only if its modification time has
# changed. Any write or plain copy changes that time.
LARGE_BYTES = 1 << 30
_CHECKSUM_BLOCK = 1 << 20


@dataclass(frozen=True)
class Provenance:
    """The model that produced a datastore's keys.

    The keys are useless to a model that differs in any field.
    """

    weights: str  # a hash of the model's weights
    tokenizer: str  # a hash of the tokenizer
    key_layer: str  # the layer whose states were stored


class Transform(NamedTuple):
    """The linear map from a model's state to its key: `weight @ (state - mean)`."""

    mean: Tensor  # (width,)
    weight: Tensor  # (key width, width)

    def __call__(self, states: Tensor) -> Tensor:
        with in_float32(states.device):
            return torch.nn.functional.linear(states.float() - self.mean, self.weight)

    def to(self, device: torch.device | str) -> "Transform":
        return Transform(*(to_device(part, torch.device(device)) for part in self))


def stored_keys(keys: Tensor, key_dtype: str) -> np.ndarray:
    """Return the keys on the CPU, rounded to the datastore's dtype."""
    stored = keys.to(getattr(torch, key_dtype))
    if not stored.isfinite().all():
        if keys.isfinite().all():
            raise UserError("The model's states overflow float16. Set knn.key_dtype=float32.")
        raise UserError("The model's states contain NaN or infinity, so they cannot be stored as kNN keys.")
    return stored.cpu().numpy()


def entry_bytes(width: int, key_dtype: str) -> tuple[int, int, int]:
    """Return the size on disk of one entry's key, token and origin."""
    return width * np.dtype(key_dtype).itemsize, 4, 4 * len(ORIGIN_COLUMNS)


class ShardWriter:
    """Streams one device's entries to disk, as a shard that `Datastore.merge` later joins to the others."""

    def __init__(self, folder: Path, key_dtype: str) -> None:
        self.folder, self.key_dtype = folder, key_dtype
        self.chunks: list[tuple[int, int]] = []  # (sort_position, number of entries) for each call of `add`
        self.width = 0

    def add(self, sort_position: int, keys: Tensor, tokens: Tensor, origins: np.ndarray) -> None:
        """Store keys (entries, width), tokens (entries,) and origins (entries, len(ORIGIN_COLUMNS))."""
        arrays = (
            stored_keys(keys, self.key_dtype),
            tokens.cpu().numpy().astype("<i4"),
            origins.astype("<i4"),
        )
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for name, array in zip(_FILES, arrays, strict=True):
                with (self.folder / name).open("ab") as stream:
                    stream.write(array.tobytes())
        except OSError as error:
            raise UserError(f"Cannot write {self.folder}: {error.strerror}.") from error
        self.chunks.append((sort_position, len(keys)))
        self.width = keys.shape[1]


class Datastore:
    """One language's keys, tokens and origins, memory-mapped from a folder."""

    def __init__(self, folder: Path, expected: Provenance | None = None) -> None:
        self.folder = folder
        self.manifest = read_versioned_json(folder / "manifest.json", FORMAT)
        for name, value in (asdict(expected) if expected else {}).items():
            if self.manifest[name] != value:
                raise UserError(
                    f"The datastore in {folder} differs from this model in its {name} "
                    f"({self.manifest[name][:12]} in the store, {value[:12]} here). {REBUILD}"
                )
        entries, self.width = self.manifest["entries"], self.manifest["width"]
        self.keys = self._map("keys.bin", self.manifest["key_dtype"], (entries, self.width))
        self.tokens = self._map("tokens.bin", "<i4", (entries,))
        self.origins = self._map("origins.bin", "<i4", (entries, len(ORIGIN_COLUMNS)))
        self.key_tensor = _tensor(self.keys)
        self._device_copies: dict[tuple[str, torch.device], Any] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def _map(self, name: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        path, size = self.folder / name, int(np.prod(shape)) * np.dtype(dtype).itemsize
        if not path.is_file() or path.stat().st_size != size:
            raise UserError(
                f"{path} is missing or damaged: according to manifest.json, it should have {size:,} bytes. "
                f"{REBUILD}"
            )
        with path.open("rb") as stream:
            pages = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(pages, dtype).reshape(shape)

    def verify(self, *names: str) -> None:
        """Verify the checksums of the named files. By default, verify the keys, tokens and origins."""
        for name in names or _FILES:
            path, recorded = self.folder / name, self.manifest.get("checksums", {}).get(name)
            if not path.is_file():
                raise UserError(f"{path} is missing. {REBUILD}")
            if recorded and not is_intact(path, recorded):
                raise UserError(
                    f"{path} is damaged: its checksum differs from the one in manifest.json. {REBUILD}"
                )

    def refuse_own_split(self, split_hash: str) -> None:
        """Raise UserError if the datastore was built from the data split that has this hash."""
        if split_hash == self.manifest["split"]:
            raise UserError(
                f"The datastore in {self.folder} was built from the same dialogues that it is being tuned "
                "or tested on, so each query would find itself. Use a held-out split."
            )

    def placed(self, name: str, device: torch.device) -> Any:
        """Return the `tokens`, `origins` or `transform` on a device. Each is copied there only once."""
        if (name, device) not in self._device_copies:
            part = getattr(self, name)
            self._device_copies[name, device] = (
                part.to(device) if name == "transform" else to_device(_tensor(part), device)
            )
        return self._device_copies[name, device]

    def transformed(self, states: Tensor) -> Tensor:
        """Convert a model's states (rows, width) to keys."""
        return states if self.transform is None else self.placed("transform", states.device)(states)

    @cached_property
    def transform(self) -> Transform | None:
        if TRANSFORM_FILE not in self.manifest.get("checksums", {}):
            return None
        self.verify(TRANSFORM_FILE)
        return Transform(**safetensors.torch.load((self.folder / TRANSFORM_FILE).read_bytes()))

    @classmethod
    def merge(
        cls,
        folder: Path,
        shards: Sequence[ShardWriter],
        provenance: Provenance,
        split_hash: str,
        transform: Transform | None = None,
        *,
        append: bool = False,
    ) -> "Datastore":
        """Merge the shards into a datastore, and delete them.

        Entries are sorted by the `sort_position` given to `ShardWriter.add`. `split_hash` identifies the
        dialogues that the keys came from. `transform` has already been applied to the keys, and is saved.

        The new datastore replaces any datastore in `folder`. With `append`, it starts with the old
        datastore's entries. The old datastore must not be open, because NFS cannot delete open files.
        """
        earlier_entries = len(cls(folder)) if append else 0
        shards = [shard for shard in shards if shard.chunks]
        width, key_dtype = shards[0].width, shards[0].key_dtype
        chunks = sorted(
            (sort_position, shard_index, start, entries)
            for shard_index, shard in enumerate(shards)
            for (sort_position, entries), start in zip(
                shard.chunks, np.cumsum([0] + [entries for _, entries in shard.chunks]), strict=False
            )
        )
        with atomic_path(folder) as temporary:
            temporary.mkdir()
            for name, size in zip(_FILES, entry_bytes(width, key_dtype), strict=True):
                if append:
                    # Append to a copy, because another run may share the file.
                    shutil.copyfile(folder / name, temporary / name)
                elif len(shards) == 1 and shards[0].chunks == sorted(shards[0].chunks):
                    (shards[0].folder / name).rename(temporary / name)
                    continue
                with (temporary / name).open("ab") as merged:
                    for _, shard_index, start, entries in chunks:
                        with (shards[shard_index].folder / name).open("rb") as shard:
                            shard.seek(int(start) * size, os.SEEK_SET)
                            merged.write(shard.read(entries * size))
                for writer in shards:
                    (writer.folder / name).unlink()
            if transform is not None:
                parts = {name: part.contiguous() for name, part in transform._asdict().items()}
                (temporary / TRANSFORM_FILE).write_bytes(safetensors.torch.save(parts))
            shape = {
                "entries": earlier_entries + sum(entries for *_, entries in chunks),
                "width": width,
                "key_dtype": key_dtype,
            }
            _write_manifest(temporary, {**shape, "split": split_hash, **asdict(provenance)})
        return cls(folder)


def _tensor(array: np.ndarray) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch warns that the array is read-only
        return torch.from_numpy(array)


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    checksums = {path.name: checksum(path) for path in sorted(folder.iterdir())}
    write_json(folder / "manifest.json", {"format": FORMAT} | manifest | {"checksums": checksums})


def checksum(path: Path) -> dict[str, int]:
    """Return a file's CRC-32 for the manifest, with its modification time if the file is large."""
    status, recorded = path.stat(), {"crc32": _crc32(path)}
    if status.st_size >= LARGE_BYTES:
        recorded["modified"] = status.st_mtime_ns
    return recorded


def is_intact(path: Path, recorded: dict[str, int]) -> bool:
    return path.stat().st_mtime_ns == recorded.get("modified") or _crc32(path) == recorded["crc32"]


def _crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as stream:
        while block := stream.read(_CHECKSUM_BLOCK):
            value = zlib.crc32(block, value)
    return value
