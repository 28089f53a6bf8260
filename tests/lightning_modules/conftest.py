from functools import cache, partial

import pytest

from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import OptimSettings
from tests.small_models import save_small_model, small_model_settings, small_setup, train


@pytest.hookimpl(tryfirst=True)  # ahead of the choice by `-m`
def pytest_collection_modifyitems(items):
    # Each takes seconds to set up. `make test` keeps BART and T5, of which these are variants.
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        is_reference_check = "test_logits_equal" in item.name  # which mT5, a baseline of the paper, keeps
        if parameters.get("family") in ("blenderbot", "t5-unscaled") or (
            parameters.get("family") == "mt5" and not is_reference_check
        ):
            item.add_marker(pytest.mark.release)


@pytest.fixture(scope="session")
def family_settings(shared_folder):
    """From a family's name to the settings that load a small model of it."""

    @cache
    def settings(family):
        if family == "scratch":
            return small_model_settings()
        folder = shared_folder(f"family-{family}", partial(save_small_model, family))
        return small_model_settings(folder)

    return settings


@pytest.fixture(scope="session")
def family_setup(family_settings):
    """A backbone in eval mode and its two-language data. Shared, so tests must leave it unchanged."""

    @cache
    def setup(family):
        backbone, data = small_setup(family_settings(family), tasks=["en-de", "de-en"])
        return backbone.eval(), data

    return setup


@pytest.fixture(scope="session")
def half_trained():
    """Trained enough to end its replies at different lengths, and little enough to be unsure."""
    model = small_model_settings(vocabulary=1200)  # whole words, so that some replies are short
    backbone, data = small_setup(model, limit=24, tasks=["en-en", "en-de"], batch_size=16, batch_tokens=None)
    train(Seq2Seq(backbone, OptimSettings(lr=1e-2, warmup_steps=5)), data, steps=100)
    return backbone, data
