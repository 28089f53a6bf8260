import gc
import logging
import os
import shutil
import sys
import zlib
from functools import cache, partial
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from retort.environment import importing_libraries
from retort_core.plugins import PACKAGES

# Test workers and the processes that they start share the cores, where idle threads would spin.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"
gc.set_threshold(20_000)  # frequent collections would take 4% of the suite's time

_REPORT_WRITER = "retort.pipeline.stages.report.write_run_report"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    # The folders with the longest files go first, so that no worker is left alone with one at the end.
    order = {"retort": 0, "benchmarks": 1, "lightning_modules": 2}
    items.sort(key=lambda item: order.get(item.path.parent.name, len(order)))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing_libraries():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def _cached_entry_points():
    """Each new Trainer would otherwise read the metadata of every installed package."""
    with pytest.MonkeyPatch.context() as patch:
        if registry := sys.modules.get("lightning.fabric.utilities.registry"):
            patch.setattr(registry, "entry_points", cache(registry.entry_points))
        yield


@pytest.fixture(scope="session")
def corpora():
    """The folder of real corpora, which the repository does not ship."""
    default = Path(__file__).parents[2] / "shared" / "corpora"
    folder = Path(os.environ.get("RETORT_CORPORA", default))
    if not folder.is_dir():
        pytest.skip("the real corpora are absent; set RETORT_CORPORA to their folder")
    return folder


def _files_in(folder):
    return repr(sorted((str(path), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()))


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """`shared_folder(name, fill)` calls `fill(folder)` once for all workers. Tests must only read it."""
    root = tmp_path_factory.getbasetemp()
    root = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "shared"
    listings = {}

    def shared(name, fill):
        folder, listing = root / name, root / f"{name}.files"
        with FileLock(root / f"{name}.lock"):
            if not listing.exists():
                shutil.rmtree(folder, ignore_errors=True)  # what a failed attempt left
                folder.mkdir()
                fill(folder)
                listing.write_text(_files_in(folder))
        listings[folder] = listing
        return folder

    yield shared
    changed = [folder for folder, listing in listings.items() if listing.read_text() != _files_in(folder)]
    assert not changed, "A test wrote to a shared folder, and should take a copy."


@pytest.fixture(scope="session")
def shared_run(shared_folder):
    """`shared_run(*settings)` trains that small run once for all workers. Write only to a `copy_of`."""
    from retort.reports.html import write_run_report
    from retort.run.folder import RunFolder
    from tests.retort.real_runs import train_here

    def shared(*settings):
        def train(folder):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(_REPORT_WRITER, write_run_report)  # even if a test without reports asks first
                train_here(folder, *settings)

        return RunFolder(shared_folder(f"run-{zlib.crc32(repr(settings).encode()):08x}", train))

    return shared


@pytest.fixture(scope="session")
def small_run(shared_run):
    """Every default stage after four steps of training, with the systems `model` and `knn`."""
    return shared_run()


@pytest.fixture(scope="session")
def learned_run(shared_run):
    """Like `small_run`, but its replies depend on their contexts."""
    from tests.retort.real_runs import LEARNS

    return shared_run(*LEARNS)


@pytest.fixture(scope="session")
def causal_folders(shared_folder):
    from tests.small_models import save_small_causal_model

    return {name: shared_folder(name, partial(save_small_causal_model, name)) for name in ("gpt2", "llama")}


@pytest.fixture(params=["gpt2", "llama"])
def causal_folder(request, causal_folders):
    return causal_folders[request.param]


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache(tmp_path_factory):
    """An export leaves a note in Retort's cache, which must not be the developer's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RETORT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _default_logging():
    """A command that ran in this process sends messages to the terminal, where `caplog` would miss them."""
    yield
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)


@pytest.fixture
def without_report(monkeypatch):
    """The report takes a quarter of a small run's time, and has tests of its own."""
    monkeypatch.setattr(_REPORT_WRITER, lambda *_: None)
