"""Runs on a cluster's storage, which may be short of space, mounted over NFS, or without flock."""

import errno
import gc
import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from lightning_modules.callbacks import BuildIndex
from retort.launch.additions import addition_job
from retort.launch.locking import claimed, locked, undo_claim
from retort.launch.planning import training_job
from retort.launch.queue import slot_environments
from retort.pipeline.stages.index import key_encoder
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort_core.errors import UserError
from retort_core.files import read_json
from retrieval.datastore import Datastore, ShardWriter
from tests.retort.real_runs import replies, run_here, small_job, train_here

pytestmark = pytest.mark.usefixtures("without_report")
on_linux = pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="it needs Linux")

FIXED_KNN = ["knn.k=2", "knn.weight=0.5", "knn.temperature=1", "knn.index=exact", "knn.key_width=4"]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("corpus")
    words = [f"{first}{second}" for first in ("ba", "ke", "lo", "mu", "si") for second in "dfgnprt"]
    for split, count in (("train", 12), ("valid", 2), ("test", 2)):
        dialogues = [[" ".join(random.choice(words, 6)) for _ in range(4)] for _ in range(count)]
        (folder / f"{split}.jsonl").write_text("".join(f"{json.dumps(turns)}\n" for turns in dialogues))
    return ["data=custom", f"data.root={folder}", "model.width=64", "trainer.max_steps=1", *FIXED_KNN]


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("retort.pipeline.stages.report.write_run_report", lambda *_: None)
        return train_here(tmp_path_factory.mktemp("finished"), *settings)


def leave_free(monkeypatch, size):
    usage = shutil.disk_usage("/")._replace(free=size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.bin"))


def build_store(run, folder, **knn):
    """Store the run's keys in another folder, under other knn settings."""
    opened = open_run(run.path)
    vars(opened.config.knn).update(knn)
    BuildIndex(folder, opened.config.knn).store_keys(key_encoder(opened))
    return Datastore(folder / "en")


def test_a_store_that_will_not_fit_is_refused_after_the_model_has_been_tested(
    settings, tmp_path, monkeypatch
):
    leave_free(monkeypatch, 1000)
    with pytest.raises(UserError, match=r"needs about .* has only 1\.0 kB free.*knn\.dialogues"):
        train_here(tmp_path, *settings)
    run = RunFolder(tmp_path)
    assert replies(run) and "perplexity model" in run.read_record()["stages"]
    assert bytes_in(run.datastores) == 0
    tested_at = run.predictions("model").stat().st_mtime_ns
    run_here(training_job({"resume": "true", "run_dir": str(tmp_path), "knn": "none"}, "", None, None))
    assert "model" in read_json(run.metrics)["systems"]
    assert run.predictions("model").stat().st_mtime_ns == tested_at


@pytest.mark.parametrize("transform", ["none", "learned"])
def test_the_disk_check_asks_for_the_real_size_of_the_store(finished, tmp_path, monkeypatch, transform):
    size = bytes_in(build_store(finished, tmp_path / "first", transform=transform).folder)
    leave_free(monkeypatch, size)
    assert bytes_in(build_store(finished, tmp_path / "fits", transform=transform).folder) == size
    leave_free(monkeypatch, size - 1)
    with pytest.raises(UserError, match="needs about"):
        build_store(finished, tmp_path / "too large", transform=transform)


@pytest.mark.parametrize("most_states", [100, 100_000], ids=["a sample", "every state"])
def test_only_transformed_keys_are_written_to_disk(finished, tmp_path, monkeypatch, most_states):
    monkeypatch.setattr("lightning_modules.knn.key_transforms._MAX_STATES", most_states)
    folder, sizes, add = tmp_path / "learned", [], ShardWriter.add

    def add_and_measure(*arguments):
        add(*arguments)
        sizes.append(bytes_in(folder))

    monkeypatch.setattr(ShardWriter, "add", add_and_measure)
    store = build_store(finished, folder)
    assert max(sizes) <= bytes_in(store.folder)
    plain = build_store(finished, tmp_path / "plain", transform="none")
    order, plain_order = (np.lexsort(one.origins.T) for one in (store, plain))
    np.testing.assert_array_equal(store.origins[order], plain.origins[plain_order])
    np.testing.assert_array_equal(store.tokens[order], plain.tokens[plain_order])
    expected = store.transformed(plain.key_tensor)[plain_order]
    np.testing.assert_allclose(store.keys[order], expected, atol=0.01 * float(expected.abs().max()))


@pytest.fixture
def deleted_while_open(monkeypatch):
    """The files that NFS would keep as .nfs files, so that their folders could not be deleted."""
    gc.collect()  # earlier runs of this process still map their stores, which a new run links to
    found, unlink = [], os.unlink

    def open_inodes():
        for descriptor in Path("/proc/self/fd").iterdir():
            with suppress(FileNotFoundError):
                yield descriptor.stat().st_dev, descriptor.stat().st_ino

    def noting_unlink(path, *, dir_fd=None):
        status = os.stat(path, dir_fd=dir_fd, follow_symlinks=False)
        if (status.st_dev, status.st_ino) in open_inodes():  # a mapped file keeps a descriptor too
            found.append(Path(path).name)
        unlink(path, dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", noting_unlink)
    return found


@on_linux
def test_adding_dialogues_deletes_no_open_file(finished, tmp_path, deleted_while_open):
    (tmp_path / "new.jsonl").write_text('["bad keg", "lot mud"]\n')
    overrides = {"run_dir": str(tmp_path / "added"), "trainer.accelerator": "cpu"}
    added = run_here(addition_job(finished.path, tmp_path / "new.jsonl", None, None, overrides))
    assert len(Datastore(added.datastore("en"))) > len(Datastore(finished.datastore("en")))
    assert deleted_while_open == []


@on_linux
def test_giving_up_a_new_folder_deletes_no_open_file(settings, tmp_path, deleted_while_open):
    job = small_job(tmp_path / "run", *settings)
    with claimed(job) as folder:
        undo_claim(job, folder)
    assert not folder.path.exists() and deleted_while_open == []


@on_linux
@pytest.mark.filterwarnings("ignore:flock")
def test_without_flock_the_error_names_the_lock_that_another_node_left(tmp_path, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_flock)
    folder = RunFolder(tmp_path)
    folder.lock.write_text("4242\nanother-node\n")
    with pytest.raises(UserError, match=re.escape(f"delete {folder.lock}")):
        locked(folder)
    folder.lock.unlink()
    with locked(folder):
        assert folder.lock.exists()


@on_linux
def test_parallel_jobs_share_the_allocated_cores_and_not_the_whole_node(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    environments = slot_environments([{"trainer": {"devices": "1", "accelerator": "cpu"}}], 2)
    assert [environment["OMP_NUM_THREADS"] for environment in environments] == ["4", "4"]
