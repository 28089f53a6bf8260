import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpora():
    """The folder of real corpora, which the repository does not ship."""
    default = Path(__file__).parents[2] / "shared" / "corpora"
    folder = Path(os.environ.get("RETORT_CORPORA", default))
    if not folder.is_dir():
        pytest.skip("the real corpora are absent; set RETORT_CORPORA to their folder")
    return folder
