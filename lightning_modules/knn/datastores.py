"""Building datastores, which hold one key for each token of the training responses.

A key is the hidden state that predicts the token. A transform, such as a learned projection, may be applied
to the keys before they are stored. Each process writes its keys to a temporary shard, and the shards are then
merged. `rows` are the indices of examples in the training split.
"""

import shutil
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from rich.filesize import decimal

from datamodules.batch import Batch
from lightning_modules.knn.key_encoder import KeyEncoder
from lightning_modules.knn.key_transforms import DatastoreEntries, fit_transform, fitting_sample
from lightning_modules.training import ranks
from retort_core.errors import UserError
from retort_core.files import remove
from retrieval.datastore import Datastore, ShardWriter, Transform, entry_bytes, stored_keys
from retrieval.index_choice import EXACT


class DatastoreWriter:
    """Writes a datastore for each response language. Every process calls `store` and `extend`."""

    def __init__(self, folder: Path, encoder: KeyEncoder) -> None:
        self.folder, self.scratch, self.encoder = folder, folder / ".shards", encoder
        self.data, self.settings, self.languages = encoder.data, encoder.settings, encoder.languages
        self.examples = examples = self.data.examples["train"]
        # Per example: whether its task is in `knn.tasks`, and whether `retort add` added it after training.
        self.in_knn_tasks = np.array([task in encoder.tasks for task in examples.tasks])[examples.task]
        self.is_added = np.array([bool(dialogue.added) for dialogue in examples.dialogues])[examples.dialogue]

    def store(self) -> None:
        """Build the datastores from up to `knn.dialogues` random training dialogues.

        A smaller limit selects a subset of the dialogues that a larger limit selects.
        """
        dialogues, allowed = self.examples.dialogue, self.in_knn_tasks & ~self.is_added
        chosen = np.random.default_rng(self.data.seed).permutation(np.unique(dialogues[allowed]))
        by_language = self._by_language(allowed & np.isin(dialogues, chosen[: self.settings.dialogues]))
        self._prepare_disk(by_language, append=False)
        for language, rows in by_language.items():
            self._store_language(language, rows)
        ranks.on_first(lambda: remove(self.scratch))

    def _store_language(self, language: str, rows: np.ndarray) -> None:
        """Build one language's datastore.

        The transform is fitted on a sample in memory, so that no untransformed state is written to disk.
        """
        shard, transform = self._shard(language), None
        if self.settings.transform != "none":
            is_sampled = fitting_sample(self.examples.dialogue[rows], self.token_counts[rows], self.data.seed)
            transform = self._fit_and_write(rows[is_sampled], shard)
            rows = rows[~is_sampled]
        self._write(rows, shard, transform)
        self._merge(language, shard, transform, append=False)

    def extend(self) -> None:
        """Append the dialogues that were added after training and are not yet in the datastores."""
        manifests = [self.folder / name / "manifest.json" for name in self.languages]
        if not ranks.on_first(lambda: all(map(Path.is_file, manifests))):
            self.store()  # the run was killed while a datastore was being replaced
        last_stored_dialogue = ranks.on_first(
            lambda: {name: Datastore(self.folder / name).origins[:, 1].max() for name in self.languages}
        )
        last_of_task = np.array([last_stored_dialogue.get(task.response, 0) for task in self.examples.tasks])
        is_new = self.examples.dialogue > last_of_task[self.examples.task]
        by_language = self._by_language(self.in_knn_tasks & self.is_added & is_new)
        self._prepare_disk(by_language, append=True)
        for language, rows in by_language.items():
            shard, transform = self._shard(language), ranks.on_first(partial(self._transform_of, language))
            self._write(rows, shard, transform)
            self._merge(language, shard, transform, append=True)
        ranks.on_first(lambda: remove(self.scratch))

    def _transform_of(self, language: str) -> Transform | None:
        """Verify a datastore and return its transform.

        The datastore is not kept open, because the merge will replace its files.
        """
        store = Datastore(self.folder / language, self.encoder.provenance)
        store.verify()
        return store.transform

    @cached_property
    def token_counts(self) -> np.ndarray:
        """The number of datastore entries that each training example produces."""
        return self.data.encoded("train").lengths()[:, 1]

    def _by_language(self, is_chosen: np.ndarray) -> dict[str, np.ndarray]:
        """Group the chosen examples' rows by response language, and omit languages with none."""
        languages = np.array([task.response for task in self.examples.tasks])[self.examples.task]
        groups = {name: np.flatnonzero(is_chosen & (languages == name)) for name in self.languages}
        return {name: rows for name, rows in groups.items() if len(rows)}

    def _prepare_disk(self, by_language: dict[str, np.ndarray], append: bool) -> None:
        """Delete the shards of an interrupted build, and check that the disk has room for the new files."""
        counts = {name: int(self.token_counts[rows].sum()) for name, rows in by_language.items()}

        def prepare() -> None:
            try:
                remove(self.scratch)
                self.scratch.mkdir(parents=True)
            except OSError as error:
                raise UserError(f"Cannot write {self.scratch}: {error.strerror}.") from error
            sizes = [
                count + (len(Datastore(self.folder / name)) if append else 0)
                for name, count in counts.items()
            ]
            width = self._key_width()
            per_entry = sum(entry_bytes(width, self.settings.key_dtype))
            # A faiss index stores an 8-byte id and a quantized copy of each key. The size of that copy is an
            # estimate, since it depends on the kind of index.
            index_bytes = 0 if self.settings.index == EXACT else sum(sizes) * (8 + width // 4)
            # Merging needs room for a second copy of the shards, unless there is only one shard.
            copied_bytes = max(counts.values(), default=0) * per_entry if append or ranks.count() > 1 else 0
            needed = sum(sizes) * per_entry + max(index_bytes, copied_bytes)
            if needed > (free := shutil.disk_usage(self.scratch).free):
                raise UserError(
                    f"A datastore of {sum(sizes):,} keys needs about {decimal(needed)}, but {self.folder} "
                    f"has only {decimal(free)} free. Free some space, store fewer dialogues with "
                    "knn.dialogues, or set knn=none. Then continue the run with resume=true."
                )

        ranks.on_first(prepare)

    def _key_width(self) -> int:
        width = self.encoder.keys("train", np.arange(1)).shape[1]
        return min(width, self.settings.key_width) if self.settings.transform == "learned" else width

    def _shard(self, language: str) -> ShardWriter:
        return ShardWriter(self.scratch / f"{language}-{ranks.rank()}", self.settings.key_dtype)

    def _origins(self, batch: Batch) -> np.ndarray:
        """Return each response token's task, dialogue, turn and position, as (tokens, 4)."""
        batch_row, position = batch.forward.target.mask.cpu().numpy().nonzero()
        columns = (self.examples.task, self.examples.dialogue, self.examples.turn)
        return np.stack([*(column[batch.rows[batch_row]] for column in columns), position], axis=1)

    def _fit_and_write(self, rows: np.ndarray, shard: ShardWriter) -> Transform:
        """Fit the transform on these examples, and write their keys without running the model again."""
        local_entries, loader = list[DatastoreEntries](), self.data.batches("train", rows)
        for batch, states in self.encoder.batches_with_states(loader, "Storing keys"):
            raw_keys = stored_keys(states.keys, self.settings.key_dtype)
            local_entries.append(
                DatastoreEntries(batch.number, raw_keys, states.tokens.cpu().numpy(), self._origins(batch))
            )
        gathered = [entries for share in ranks.gather_on_first(local_entries) for entries in share]
        gathered.sort(key=lambda entries: entries.batch_number)
        transform = ranks.on_first(
            lambda: fit_transform(gathered, self.data, self.settings, self.encoder.device)
        )
        for number, keys, tokens, origins in local_entries:
            # Merging sorts the batches by `sort_key`. A negative value puts these batches before the others.
            sort_key = number - len(loader.batches)
            shard.add(sort_key, transform(torch.from_numpy(keys)), torch.from_numpy(tokens), origins)
        return transform

    def _write(self, rows: np.ndarray, shard: ShardWriter, transform: Transform | None) -> None:
        """Stream this process's share of the examples' keys to its shard."""
        if not len(rows):
            return
        on_device = transform.to(self.encoder.device) if transform else None
        for batch, states in self.encoder.batches_with_states(
            self.data.batches("train", rows), "Storing keys"
        ):
            keys = on_device(states.keys) if on_device else states.keys
            shard.add(batch.number, keys, states.tokens, self._origins(batch))

    def _merge(self, language: str, shard: ShardWriter, transform: Transform | None, append: bool) -> None:
        shards, split_hash = ranks.gather(shard), self.data.corpus.hashes["train"]

        def merge() -> None:
            Datastore.merge(
                self.folder / language, shards, self.encoder.provenance, split_hash, transform, append=append
            )

        ranks.on_first(merge)
