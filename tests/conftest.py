import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

from retort.environment import importing_libraries
from retort_core.plugins import PACKAGES

# Test workers and the processes that they start share the cores, where idle threads would spin.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # ahead of the choice by `-m`
def pytest_collection_modifyitems(items):
    for item in items:
        if "corpora" in item.fixturenames or "mbart" in item.name:
            item.add_marker(pytest.mark.slow)
    # The longest files first, so that no worker is left alone with one at the end.
    longest = ("test_interruptions.py", "test_distributed.py", "test_study_interruptions.py")
    items.sort(
        key=lambda item: (
            item.path.name not in longest,
            item.path.parent.name != "retort",
            item.path.parent.name != "lightning_modules",
        )
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing_libraries():
        return (yield)


@pytest.fixture(scope="session")
def corpora():
    """The folder of real corpora, which the repository does not ship."""
    default = Path(__file__).parents[2] / "shared" / "corpora"
    folder = Path(os.environ.get("RETORT_CORPORA", default))
    if not folder.is_dir():
        pytest.skip("the real corpora are absent; set RETORT_CORPORA to their folder")
    return folder


@pytest.fixture(scope="session")
def causal_folders(tmp_path_factory):
    from tests.small_models import save_small_causal_model

    return {name: save_small_causal_model(name, tmp_path_factory.mktemp(name)) for name in ("gpt2", "llama")}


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
    """The page takes longer to draw than a small run takes, and has tests of its own."""
    monkeypatch.setattr("retort.pipeline.stages.report.write_run_report", lambda *_: None)
